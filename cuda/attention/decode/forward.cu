// The forward pass where a KV head has few queries: decoding, short sequences, cross-attention.
//
// A team takes ROWS rows of a KV head's group (group_rows.cuh). Each of its warps owns 16 rows and WARP_KEYS keys of
// every tile; at the end of a KV split the warps merge their results, so that each has a share of the columns over all
// keys.
//
// The keys that the rows see are cut into splits by their own number alone, and results are always merged in one order:
// warps into a split, and splits as split_kv.cuh says. A team takes one split, or in a large batch a group of them or
// the whole sequence; a second kernel, or their cluster, merges what several teams have left. So a sequence's batch
// and its arrays' capacity decide where an addition takes place, and never a bit of the result.
//
// Shared memory holds the queries and the stages of a feed (tile_feed.cuh). The warps' merge goes through the stage that
// they have just used, between two barriers.
#include "attention/decode/cluster_merge.cuh"
#include "attention/decode/team.cuh"
#include "attention/decode/tile_feed.cuh"

using Warps = Team<ROW_WARPS * KEY_WARPS>;
constexpr int SHARES = even_shares(VALUE_DIM, KEY_WARPS), SHARE = VALUE_DIM / SHARES;
using Share = PartialOutput<Softmax, SHARE>;

union Stage {
  struct {
    SharedMatrix<Element, KEYS, HEAD_DIM> k;
    SharedMatrix<Element, KEYS, VALUE_DIM> v;
  } tile;
  float4 outs[KEY_WARPS > 1 ? KEY_WARPS * ROW_WARPS * VALUE_DIM / 8 : 1][32];  // by warp, 8 columns and lane
};

using Feed = TileFeed<Warps, Stage>;

struct NoTotals {};
struct Totals { RowTotal totals[KEY_WARPS * ROWS]; };  // by warp and row

struct Shared : Choose<(KEY_WARPS > 1), Totals, NoTotals>, Choose<(CLUSTER > 1), ClusterMerge, NoClusterMerge> {
  SharedMatrix<Element, ROWS, HEAD_DIM> q;
  Stage stages[Feed::BUFFERS];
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

// These two are for more than one split.
INLINE void open_merge(auto& shared, const GroupRows& rows, int split_count) {
  if constexpr (CLUSTER > 1) shared.open(rows, split_count);
}
INLINE void merge_in_cluster(const Params& p, auto& shared, const GroupRows& rows, int split_count, const Share& share) {
  if constexpr (CLUSTER > 1) {
    wait_for_open_cluster();
    if (blockIdx.y < split_count && Warps::warp() < SHARES) shared.hand_over(rows, share, Warps::warp() * SHARE);
    shared.finish(p, rows, split_count, KEY_WARPS);
  }
}

KERNEL __launch_bounds__(TEAMS * Warps::THREADS, BLOCKS) CLUSTER_DIMS
decode_forward(const __grid_constant__ Params p, const KvSplits splits, const Divisor row_tiles,
               const Divisor kv_heads) {
  wait_for_earlier_grid();
  if constexpr (SPLIT_KV) let_next_grid_start();
  if (TEAMS > 1 && !GroupRows::exists(p, row_tiles, kv_heads, Warps::index())) return;
  const auto rows = GroupRows::numbered(p, row_tiles, kv_heads, Warps::index());
  if (rows.is_spare()) return;
  const Sequence& sequence = rows.sequence;
  const int split_count = rows.count_splits(splits), first_split = SPLIT_KV ? blockIdx.y * splits.per_block : 0;
  Shared& shared = Warps::shared<Shared>();
  const bool in_cluster = CLUSTER > 1 && split_count > 1;
  if (in_cluster) open_merge(shared, rows, split_count);
  if (first_split >= split_count) return in_cluster ? merge_in_cluster(p, shared, rows, split_count, {}) : void();
  const int end_split = min(first_split + splits.per_block, split_count);
  const Walk walk = SPLIT_KV ? rows.walk.splits(first_split, end_split, split_count) : rows.walk;

  const GroupKvSource kv{p, sequence, rows.kv_head};
  Feed feed{kv, shared.stages};
  rows.fetch_queries<Warps::THREADS>(p, shared.q, Warps::thread());
  feed.start(walk);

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
      own.add_values<(STAGES > 1)>(p, scores, part.first, stage.tile.v, key_warp * WARP_KEYS);
    }
    const bool ends_split = SPLIT_KV && tile.next().first >= split_end;
    if (ends_split) {
      share.merge(p, merge_warps(p, own.result(), shared, stage));
      own.softmax = {}, own.out = {};
      to_next_split();
    }
    if constexpr (STAGES == 1) break;  // the host knows that there is one tile
    feed.release(tile, ends_split);
  }
  wait_for_copies();  // the queries, if there were no keys
  if (!SPLIT_KV) share = merge_warps(p, own.result(), shared, shared.stages[0]);
  if (takes_all) earlier_groups.merge(p, share), share = earlier_groups;
  if (in_cluster) return merge_in_cluster(p, shared, rows, split_count, share);
  const bool is_complete = !SPLIT_KV || CLUSTER > 1 || split_count <= splits.per_block;
  if (key_warp < SHARES) own.store(p, splits, share, key_warp * SHARE, is_complete);
}
