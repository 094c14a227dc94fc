// The forward pass where a KV head has few queries: decoding, short sequences, cross-attention (sm_80 and later).
//
// The queries of all GROUP heads that share a KV head are the rows of one matrix, token after token, so keys and values
// are read once. A team takes ROWS rows. Each of its warps owns 16 rows and WARP_KEYS keys of every tile; at the end of
// a KV split the warps merge their results, so that each has a share of the columns over all keys.
//
// The keys that the rows see are cut into splits by their own number alone, and results are always merged in one order:
// warps into a split, and splits as split_kv.cuh says. A team takes one split, or in a large batch a group of them or
// the whole sequence; a second kernel merges what several teams have left. So a sequence's batch and its arrays'
// capacity decide where an addition takes place, and never a bit of the result.
//
// Shared memory holds the queries and a ring of STAGES tiles of keys and values. One barrier says that a tile has
// landed, a second that its stage may be filled again. The warps' merge goes through that stage, between two more.
#include "attention/common/kv_source.cuh"
#include "attention/common/split_kv.cuh"
#include "attention/common/tile_walk.cuh"
#include "attention/decode/team.cuh"
#include "core/divisor.cuh"
#include "core/matrix.cuh"

constexpr bool SPLIT_KV = SPLIT_KEYS > 0;  // another split is begun for every so many keys, up to `KvSplits::most`
using Warps = Team<ROW_WARPS * KEY_WARPS>;
using Softmax = OnlineSoftmax<0>;
constexpr int ROWS = 16 * ROW_WARPS, KEYS = WARP_KEYS * KEY_WARPS;
constexpr int SHARES = even_shares(VALUE_DIM, KEY_WARPS), SHARE = VALUE_DIM / SHARES;
using Walk = TileWalk<KEYS>;
using Share = PartialOutput<Softmax, SHARE>;

// ROWS rows of one KV head.
struct PackedRows {
  Sequence sequence;
  int kv_head, first;
  Walk walk;

  static INLINE PackedRows of(const Params& p, const Sequence& sequence, int kv_head, int first) {
    PackedRows rows{sequence, kv_head, first};
    const int queries = rows.query(ROWS - 1) - rows.query(0) + 1;
    rows.walk = Walk::of_group<1>({p, sequence, kv_head * GROUP}, GROUP, rows.query(0), queries);
    return rows;
  }

  INLINE int head(int row) const { return kv_head * GROUP + u32(first + row) % GROUP; }
  INLINE int query(int row) const { return u32(first + row) / GROUP; }

  INLINE int count_splits(const KvSplits& splits) const {
    return SPLIT_KV ? clamp<int>(ceil_div<u32>(walk.keys(), SPLIT_KV ? SPLIT_KEYS : 1), 1, splits.most) : 1;
  }
};

union Stage {
  struct {
    SharedMatrix<Element, KEYS, HEAD_DIM> k;
    SharedMatrix<Element, KEYS, VALUE_DIM> v;
  } tile;
  float4 outs[KEY_WARPS > 1 ? KEY_WARPS * ROW_WARPS * VALUE_DIM / 8 : 1][32];  // by warp, 8 columns and lane
};

struct NoTotals {};
struct Totals { RowTotal totals[KEY_WARPS * ROWS]; };  // by warp and row

struct Shared : Choose<(KEY_WARPS > 1), Totals, NoTotals> {
  SharedMatrix<Element, ROWS, HEAD_DIM> q;
  Stage stages[STAGES];
};

// From all columns over the warp's own keys to the warp's share of the columns over all keys.
INLINE Share merge_warps(const Params& p, const auto& own, auto& shared, Stage& stage) {
  if constexpr (KEY_WARPS == 1) {
    return own;
  } else {
    constexpr int VECTORS = VALUE_DIM / 8;
    const int warp = Warps::warp(), share = warp / ROW_WARPS;
    Warps::barrier();
    UNROLL for (int n = 0; n < VECTORS; ++n) stage.outs[warp * VECTORS + n][lane_index()] = own.out.four(n);
    if (lane_index() % 4 == 0)
      UNROLL for (int half = 0; half < 2; ++half)
        shared.totals[16 * warp + 8 * half + lane_row_offset()] = own.totals[half];
    Warps::barrier();
    Share all;
    if (share >= SHARES) return all;
    UNROLL for (int key_warp = 0; key_warp < KEY_WARPS; ++key_warp) {
      const int other = key_warp * ROW_WARPS + warp % ROW_WARPS;
      Share more;
      UNROLL for (int half = 0; half < 2; ++half)
        more.totals[half] = shared.totals[16 * other + 8 * half + lane_row_offset()];
      UNROLL for (int n = 0; n < SHARE / 8; ++n)
        more.out.set_four(n, stage.outs[other * VECTORS + share * (SHARE / 8) + n][lane_index()]);
      if (key_warp == 0) all = more;
      else all.merge(p, more);
    }
    return all;
  }
}

// A lane's two rows, which may be of different heads, and their result over the warp's keys since the last merge.
struct LaneRows {
  int queries[2];
  ScoreFunction score_functions[2];
  Softmax softmax;
  Fragment<VALUE_DIM> out = {};

  static INLINE LaneRows of(const Params& p, const PackedRows& rows, int warp_row) {
    const int row = warp_row + lane_row_offset();
    auto score_function = [&](int row) { return ScoreFunction::of({p, rows.sequence, rows.head(row)}); };
    return {{rows.query(row), rows.query(row + 8)}, {score_function(row), score_function(row + 8)}};
  }

  INLINE const Head& head(int half) const { return score_functions[half].head; }

  // `tile` is the warp's keys, which start at row `key_row` of the stage.
  INLINE void attend(const Params& p, const Shared& shared, int warp_row, const Stage& stage, int key_row,
                     const IntervalTile<WARP_KEYS>& tile) {
    auto scores = row_products<WARP_KEYS>(shared.q, warp_row, stage.tile.k, key_row);
    auto map_scores = [&](auto function) {
      UNROLL for (int e = 0; e < scores.SIZE; ++e) {
        const int half = scores.half_of(e), key = tile.first + lane_column_offset() + scores.column_of(e);
        scores.at[e] = function(scores.at[e], score_functions[half], queries[half], key);
      }
    };
    map_scores([](float x, const ScoreFunction& f, int i, int j) { return f.logit(x, i, j); });
    if (tile.is_partial())
      map_scores([&](float x, const ScoreFunction& f, int i, int j) { return tile.shows(f.head, i, j) ? x : -INF; });
    float rescale[2];
    if (softmax.update(p, scores, rescale) && STAGES > 1) out.scale_rows(rescale);
    map_scores([](float x, const ScoreFunction& f, int i, int j) { return f.final_weight(x, i, j); });
    add_weighted_rows(out, scores, stage.tile.v, key_row);
  }

  INLINE auto result() const { return PartialOutput<Softmax, VALUE_DIM>::of(softmax, out); }

  // The warp's share starts at `column`. Unless it is `complete`, it goes to the workspace.
  INLINE void store(const Params& p, const KvSplits& splits, const Share& share, int column, bool complete) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Head& own = head(half);
      const int i = queries[half];
      const bool exists = i < p.q_len;
      const i64 row = own.sequence.row_index(p, own.index, i);
      if (complete) {
        const RowEnd end = share.finish(own, half, i);
        Element* to = own.sequence.query_row(p.out, own.index, i) + column;
        store_row(to, exists, p.value_dim - column, share.out, half, end.factor);
        if (exists && column + lane_column_offset() == 0 && p.lse) p.lse[row] = end.lse;
      } else {
        share.store(p, splits, blockIdx.y, half, row, exists, column);
      }
    }
  }
};

KERNEL __launch_bounds__(TEAMS * Warps::THREADS, BLOCKS)
decode_forward(const __grid_constant__ Params p, const KvSplits splits, const Divisor row_tiles,
               const Divisor kv_heads) {
  if constexpr (SPLIT_KV) let_next_grid_start();
  const u32 kv_head = row_tiles.quotient(Warps::index()), batch = kv_heads.quotient(kv_head);
  if (TEAMS > 1 && batch >= p.batch) return;
  const int first_row = row_tiles.remainder(Warps::index()) * ROWS;
  const auto rows = PackedRows::of(p, Sequence::of(p, batch), kv_heads.remainder(kv_head), first_row);
  const Sequence& sequence = rows.sequence;
  const int split_count = rows.count_splits(splits), first_split = SPLIT_KV ? blockIdx.y * splits.per_block : 0;
  if (first_split >= split_count) return;
  const int end_split = min(first_split + splits.per_block, split_count);
  const Walk walk = SPLIT_KV ? rows.walk.splits(first_split, end_split, split_count) : rows.walk;

  Shared& shared = Warps::shared<Shared>();
  const KvSource kv{p, sequence, rows.kv_head};
  auto fetch = [&](Stage& stage, const KeyTile<KEYS>& tile) {
    stage.tile.k.fetch<Warps::THREADS>(kv.keys(tile.first).only(tile.keys_left()), p.head_dim, Warps::thread());
    stage.tile.v.fetch<Warps::THREADS>(kv.values(tile.first).only(tile.keys_left()), p.value_dim, Warps::thread());
  };
  shared.q.fetch<Warps::THREADS>([&](int row) { return sequence.query_row(p.q, rows.head(row), rows.query(row)); },
                                 sequence.q_len * GROUP - rows.first, p.head_dim, Warps::thread());
  NO_UNROLL for (int n = 0; n < STAGES; ++n) {
    if (const auto tile = walk.begin().next(n); tile.exists()) fetch(shared.stages[n], tile);
    commit_copies();
  }

  const int warp_row = Warps::warp() % ROW_WARPS * 16, key_warp = KEY_WARPS > 1 ? Warps::warp() / ROW_WARPS : 0;
  const int warp_end = walk.end_for(sequence, rows.query(warp_row), rows.query(warp_row + 15));
  LaneRows own = LaneRows::of(p, rows, warp_row);
  const bool takes_all = SPLIT_KV && splits.per_block > SPLIT_GROUP;
  Share share, earlier_groups;
  int split = first_split, split_end = rows.walk.start_of_split(split + 1, split_count), n = 0;
  auto to_next_split = [&] {
    split_end = rows.walk.start_of_split(++split + 1, split_count);
    if (takes_all && split % SPLIT_GROUP == 0) earlier_groups.merge(p, share), share = {};
  };
  for (const auto tile : walk) {
    while (SPLIT_KV && WALKS_HAVE_HOLES && tile.first >= split_end) to_next_split();
    Stage& stage = shared.stages[n];
    wait_for_copies<STAGES - 1>();
    Warps::barrier();
    if (const auto part = tile.part<WARP_KEYS>(key_warp); part.first < warp_end)
      own.attend(p, shared, warp_row, stage, key_warp * WARP_KEYS, part);
    if (SPLIT_KV && tile.next().first >= split_end) {
      share.merge(p, merge_warps(p, own.result(), shared, stage));
      own.softmax = {}, own.out = {};
      to_next_split();
    }
    if constexpr (STAGES == 1) break;  // the host knows that there is one tile
    if (tile.next(STAGES).exists()) {
      Warps::barrier();
      fetch(stage, tile.next(STAGES));
    }
    commit_copies();
    n = n == STAGES - 1 ? 0 : n + 1;
  }
  wait_for_copies();  // the queries, if there were no keys
  if (!SPLIT_KV) share = merge_warps(p, own.result(), shared, shared.stages[0]);
  if (takes_all) earlier_groups.merge(p, share), share = earlier_groups;
  if (key_warp < SHARES) own.store(p, splits, share, key_warp * SHARE, !SPLIT_KV || split_count <= splits.per_block);
}

template <int PER_BLOCK> INLINE void merge_blocks(const Params& p, const KvSplits& splits) {
  merge_splits<Softmax, VALUE_DIM, PER_BLOCK>(p, splits, [&](const Head& head, int i) {
    const int row = i * GROUP + u32(head.index) % GROUP;
    const auto rows = PackedRows::of(p, head.sequence, u32(head.index) / GROUP, row / ROWS * ROWS);
    return ceil_div<u32>(rows.count_splits(splits), PER_BLOCK);
  });
}

KERNEL __launch_bounds__(MERGE_THREADS) merge_single_splits(const __grid_constant__ Params p, const KvSplits splits) {
  if constexpr (SPLIT_KV) merge_blocks<1>(p, splits);
}
KERNEL __launch_bounds__(MERGE_THREADS) merge_split_groups(const __grid_constant__ Params p, const KvSplits splits) {
  if constexpr (SPLIT_KV) merge_blocks<SPLIT_GROUP>(p, splits);
}
