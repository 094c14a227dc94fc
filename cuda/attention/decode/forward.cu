// The forward pass where a KV head has few queries: decoding, short sequences, cross-attention.
//
// A team takes ROWS rows of a KV head's group (group_rows.cuh). Each of its warps owns 16 rows and WARP_KEYS keys of
// every tile; at the end of a KV split the warps merge their results, so that each has a share of the columns over all
// keys.
//
// The keys that the rows see are cut into splits by their own number alone, and results are always merged in one order:
// warps into a split, and splits as split_kv.cuh says. A team takes one split, or in a large batch a group of them or
// the whole sequence; a second kernel merges what several teams have left. So a sequence's batch and its arrays'
// capacity decide where an addition takes place, and never a bit of the result.
//
// Shared memory holds the queries and the stages of a feed (tile_feed.cuh). The warps' merge goes through the stage
// that they have just used, between two barriers.
#include "attention/decode/team.cuh"
#include "attention/decode/tile_feed.cuh"

using Warps = Team<ROW_WARPS * KEY_WARPS>;
constexpr int SHARES = even_shares(IN_CODES ? VALUE_DIM * 16 / CODES_IN_VECTOR : VALUE_DIM, KEY_WARPS);
constexpr int SHARE = VALUE_DIM / SHARES;
using Share = PartialOutput<Softmax, SHARE>;

// IN_CODES, a quantized cache is dequantized by the products. Otherwise that is done on the way to shared memory.
template <int COLUMNS, int GROUP_SIZE>
using KvMatrix = Choose<IN_CODES, CodeMatrix<KEYS, COLUMNS, GROUP_SIZE>, SharedMatrix<Element, KEYS, COLUMNS>>;
using Keys = KvMatrix<HEAD_DIM, KEY_GROUP_SIZE>;
using Values = KvMatrix<VALUE_DIM, VALUE_GROUP_SIZE>;
using Fetcher = Choose<IN_CODES, CodeFetcher<Warps, Keys, Values>,
                       Choose<PAGED && !QUANTIZED_BITS, CacheFetcher<Warps>, RowFetcher<Warps>>>;

union Stage {
  struct {
    Keys k;
    Values v;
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

KERNEL __launch_bounds__(TEAMS * Warps::THREADS, BLOCKS)
decode_forward(const __grid_constant__ Params p, const KvSplits splits, const Divisor row_tiles,
               const Divisor kv_heads) {
  wait_for_earlier_grid();
  if constexpr (SPLIT_KV) let_next_grid_start();
  if (TEAMS > 1 && !GroupRows::exists(p, row_tiles, kv_heads, Warps::index())) return;
  const auto rows = GroupRows::numbered(p, row_tiles, kv_heads, Warps::index());
  if (rows.is_spare()) return;
  const Sequence& sequence = rows.sequence;
  const int split_count = rows.count_splits(splits), first_split = SPLIT_KV ? blockIdx.y * splits.per_block : 0;
  if (first_split >= split_count) return;
  const int end_split = min(first_split + splits.per_block, split_count);
  const Walk walk = SPLIT_KV ? rows.walk.splits(first_split, end_split, split_count) : rows.walk;

  const GroupKvSource kv{p, sequence, rows.kv_head};
  Shared& shared = Warps::shared<Shared>();
  TileFeed<Warps, Stage, Fetcher> feed{shared.stages, {kv}};
  if (!IN_CODES) rows.fetch_queries<Warps::THREADS>(p, shared.q, Warps::thread());
  feed.start(walk);
  if constexpr (IN_CODES)
    load_in_code_order<Warps::THREADS>(shared.q, rows.query_rows(p), rows.live(), Warps::thread());

  const int warp_row = Warps::warp() % ROW_WARPS * 16, key_warp = KEY_WARPS > 1 ? Warps::warp() / ROW_WARPS : 0;
  const int warp_end = walk.end_for(sequence, rows.query(warp_row), rows.query(warp_row + 15));
  auto own = LaneRows<VALUE_DIM>::of(p, rows, warp_row);
  const bool takes_all = SPLIT_KV && splits.per_block > SPLIT_GROUP;
  Share share, earlier_groups;
  int split = first_split, split_end = rows.walk.start_of_split(split + 1, split_count);
  auto to_next_split = [&] {
    split_end = rows.walk.start_of_split(++split + 1, split_count);
    if (takes_all && split % SPLIT_GROUP == 0) earlier_groups.merge(p, share), share = {};
  };
  for (const auto tile : walk) {
    while (SPLIT_KV && WALKS_HAVE_HOLES && tile.first >= split_end) to_next_split();
    Stage& stage = feed.take(tile);
    if (const auto part = tile.part<WARP_KEYS>(key_warp); part.first < warp_end) {
      auto scores = row_products<WARP_KEYS>(shared.q, warp_row, stage.tile.k, key_warp * WARP_KEYS);
      own.to_logits(scores, part);
      own.add_values<!ONE_TILE>(p, scores, part.first, stage.tile.v, key_warp * WARP_KEYS);
    }
    const bool ends_split = SPLIT_KV && tile.next().first >= split_end;
    if (ends_split) {
      share.merge(p, merge_warps(p, own.result(), shared, stage));
      own.softmax = {}, own.out = {};
      to_next_split();
    }
    if constexpr (ONE_TILE) break;
    feed.release(tile);
  }
  wait_for_copies();  // the queries, if there were no keys
  if (!SPLIT_KV) share = merge_warps(p, own.result(), shared, shared.stages[0]);
  if (takes_all) earlier_groups.merge(p, share), share = earlier_groups;
  if (key_warp >= SHARES) return;
  if constexpr (IN_CODES) share.out = in_column_order(share.out);
  own.store(p, splits, share, key_warp * SHARE, !SPLIT_KV || split_count <= splits.per_block);
}
