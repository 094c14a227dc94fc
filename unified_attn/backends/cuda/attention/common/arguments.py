"""The structs that attention's kernels take. Their fields in C++ are generated from this file."""

import functools

from ...divisor import DIVISOR
from ...structs import Array, Struct, strided

SIZES = ("batch", "heads", "kv_heads", "group", "q_len", "kv_len", "head_dim", "value_dim")
_REPEAT = Struct("Repeat", times="u32", step="u32")

BLOCK_MASK = Struct(
    "BlockMask",
    entries="const int*",  # [batch, heads, rows, columns]
    bits="const u16*",  # [bit_blocks, 64, 4], or null
    table="Run*",  # [batch, heads, query_cells, key_cells]
    table_by_keys="Run*",  # its transpose, in a backward pass
    **dict.fromkeys(("visits", "visits_by_keys"), "int*"),  # for each row of those, the cells that are not hidden
    **dict.fromkeys(("block_queries", "block_keys"), DIVISOR),
    **dict.fromkeys(("batch", "heads", "rows", "columns", "bit_blocks", "query_cells", "key_cells"), "int"),
)

_STORED_ARRAY = Struct(
    "StoredArray",
    data=strided("const StoredUnit"),
    **dict.fromkeys(("scales", "biases"), strided("const ScaleElement")),
    group_shift="int",  # from a column to its group
)
KV_CACHE = Struct(
    "KvCache",
    k=_STORED_ARRAY,
    v=_STORED_ARRAY,
    table="const int*",  # [B, table_columns]
    page_size=DIVISOR,
    table_columns="int",
    pages="int",
)
GATHERING = Struct(
    "Gathering",
    **dict.fromkeys(("k", "v"), strided("Element")),
    lengths="const int*",  # or null
    starts="int*",  # [batch + 1], for packed sequences in pages; or null
    **dict.fromkeys(("batch", "heads", "capacity", "head_dim", "value_dim"), "int"),
)


@functools.cache
def params_struct(wide: str, repeats: int, score_mod: Struct, *present: bool) -> Struct:
    """The first argument of every kernel. `wide` is "float" or "double".

    `present` says whether it has a block mask, a score function and a cache. An array of none takes no room.
    """
    optional = zip(("block_mask", "score_mod", "cache"), (BLOCK_MASK, score_mod, KV_CACHE), present, strict=True)
    return Struct(
        "Params",
        repeats=Array(_REPEAT, repeats),  # the mask's and then the bias's, outermost first
        **dict.fromkeys(("q", "k", "v", "out", "dout", "dq", "dk", "dv"), strided("Element")),
        mask=strided("const u8"),
        bias=strided("const BiasElement"),
        dbias=strided("BiasElement"),
        **dict.fromkeys(("lse", "dlse", "delta"), "Wide*"),  # [B, H, Tq]; lse (forward) and dlse may be null
        lse_residuals="Wide*",  # like lse, in a backward pass with a bias
        alibi_slopes="const Wide*",
        sinks="const Wide*",
        mask_spans="KeySpan*",
        **dict.fromkeys(("q_lengths", "kv_lengths", "q_offsets", "cu_seqlens_q", "cu_seqlens_k"), "const int*"),
        device_seed="const u64*",  # if null, `seed` holds it
        tile_counters="u32*",  # TILE_COUNTERS zeros, one for each persistent kernel; or null
        head_notes="struct HeadNotes*",  # null unless float32 runs as f16x2
        seed="u64",
        span_batch_stride="i64",
        span_head_stride="i64",
        **dict.fromkeys(SIZES, "int"),
        slope_batch_stride="int",
        q_offset="int",  # if OFFSET and q_offsets is null
        window_left="int",
        window_right="int",
        drop_below="u32",
        **dict.fromkeys(("scale", "scale_log2", "softcap", "scale_over_softcap", "keep_scale"), wide),
        **{name: Array(kind, count) for name, kind, count in optional},
    )


BLOCK_ORDER = Struct("BlockOrder", tiles="int", heads="int", together="int")

SCHEDULE = Struct(
    "Schedule",
    long_works="struct LongWorks*",  # or null
    works="u32",  # one for each split of each tile
    early_heads="u32",  # the heads of the batch, or of all packed sequences together, are these and then the tail
    tail_heads=DIVISOR,  # whose tiles go out together, longest first
    heads=DIVISOR,  # of one sequence
    tiles=DIVISOR,  # of one head
    splits=DIVISOR,  # with SPLIT_KV, where tiles are too few for the SMs
    counter="int",  # which of the tile counters numbers this kernel's work. Without them, blocks take it in turn
)

KV_SPLITS = Struct(
    "KvSplits",
    outs="float*",  # [B, H, Tq, blocks, Dv]
    totals="RowTotal*",  # [B, H, Tq, blocks]
    most="int",  # splits of a sequence
    per_block="int",  # 1, SPLIT_GROUP or `most`
    blocks="int",  # for `most` splits
    eagerness="int",  # the splits of the first group are begun so many times as often
    in_strands="int",  # whether the merge shares the results of a row among the lanes of a warp
)
# Each is `count` dense arrays of a gradient's shape, which lie the last of its strides apart.
GRADIENT_PARTS = Struct("GradientParts", of_ds=strided("float"), of_p=strided("float"), count="int")
DQ_SPLITS = Struct("DqSplits", dqs="float*", count="int")  # dqs: [B, H, Tq, count, D]

DQ_ACCUMULATOR = Struct("DqAccumulator", data="float*")
DQ_SEMAPHORES = Struct("DqSemaphores", counters="int*")  # zeros: the blocks that have started, then each block's mark
# [heads of the batch, tiles of queries, 2] each. The counts start as zeros.
DQ_SUMS = Struct("DqSums", parts="struct DqPart*", counts="int*", tiles="int")

# `descales` is dense, and laid out alike for k and v.
_F16X2_ARRAY = Struct("F16x2Array", parts=strided("Half"), descales=strided("TokenNote"))
F16X2_INPUTS = Struct("F16x2Inputs", **dict.fromkeys(("q", "k", "v", "dout"), _F16X2_ARRAY))

_TILES = Struct("Tiles", batch="int", heads="int", queries="int", keys="int")
SHARES = Struct(
    "Shares",
    owned=_TILES,
    summed=_TILES,  # one of the two is 1 along each axis, except along the batch if the bias has repeats
    count="int",
    queries="int",  # this and the next are of the bias
    keys="int",
    partial="Wide*",  # [count, *dbias], if there are several
)

FIXED_POINT_SUMS = Struct("FixedPointSums", totals="u64*", size="i64")  # totals: zeros, [size + 2]

# Every module is given all of them, and defines those that it needs.
AFTER_PARAMS = (
    *(BLOCK_ORDER, SCHEDULE, KV_SPLITS, DQ_SPLITS, DQ_ACCUMULATOR, DQ_SEMAPHORES, DQ_SUMS),
    *(GRADIENT_PARTS, F16X2_INPUTS, SHARES, FIXED_POINT_SUMS),
)
