// The forward pass for 16-bit heads wider than 256, whose sums one warp cannot hold, for any number of queries.
//
// A block takes ROWS rows of a KV head's group (group_rows.cuh) and one KV split. COLUMN_WARPS warps share each 16
// rows. The first KEY_WARPS of them each find the logits of WARP_KEYS keys, and put them in shared memory. Then all
// weigh all of the step's logits, with the same result, and each sums its own SHARE of the values' columns.
//
// Shared memory also has the queries and one tile each of keys and values. As in sm80/forward.cu, values arrive during
// the product with the keys, and the next keys during the product with the values. The second barrier of a step also
// hands over the logits.
#include "attention/decode/group_rows.cuh"

constexpr int THREADS = 32 * ROW_WARPS * COLUMN_WARPS;
static_assert(KEY_WARPS <= COLUMN_WARPS);

struct Shared {
  SharedMatrix<Element, ROWS, HEAD_DIM> q;
  SharedMatrix<Element, KEYS, HEAD_DIM> k;
  SharedMatrix<Element, KEYS, SHARE> v[COLUMN_WARPS];
  float4 logits[ROW_WARPS][KEYS / 8][32];  // by 8 keys and by lane
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must mirror Shared");
extern __shared__ Shared shared_memory[];

KERNEL __launch_bounds__(THREADS, 1)
wide_forward(const __grid_constant__ Params p, const KvSplits splits, const Divisor row_tiles, const Divisor kv_heads) {
  if constexpr (SPLIT_KV) let_next_grid_start();
  Shared& shared = *shared_memory;
  const auto rows = GroupRows::numbered(p, row_tiles, kv_heads, blockIdx.x);
  const int split_count = rows.count_splits(splits);
  if (rows.is_spare() || blockIdx.y >= split_count) return;
  const Walk walk = SPLIT_KV ? rows.walk.splits(blockIdx.y, blockIdx.y + 1, split_count) : rows.walk;

  const GroupKvSource kv{p, rows.sequence, rows.kv_head};
  auto fetch_keys = [&](const KeyTile<KEYS>& tile) {
    fetch_rows<THREADS>(shared.k, kv.keys(tile.first).only(tile.keys_left()), p.head_dim, threadIdx.x);
  };
  auto fetch_values = [&](const KeyTile<KEYS>& tile) {
    const auto values = kv.values(tile.first).only(tile.keys_left());
    UNROLL for (int n = 0; n < COLUMN_WARPS; ++n)
      fetch_rows<THREADS>(shared.v[n], values.from_column(n * SHARE), p.value_dim - n * SHARE, threadIdx.x);
  };
  if (!walk.is_empty()) rows.fetch_queries<THREADS>(p, shared.q, threadIdx.x), fetch_keys(walk.begin());

  const int row_warp = warp_index() % ROW_WARPS, share = warp_index() / ROW_WARPS;
  auto own = LaneRows<SHARE>::of(p, rows, 16 * row_warp);
  for (const auto tile : walk) {
    wait_for_all_copies();
    fetch_values(tile);
    if (share < KEY_WARPS) {
      auto scores = row_products<WARP_KEYS>(shared.q, 16 * row_warp, shared.k, share * WARP_KEYS);
      own.to_logits(scores, tile.part<WARP_KEYS>(share));
      UNROLL for (int n = 0; n < WARP_KEYS / 8; ++n)
        shared.logits[row_warp][share * WARP_KEYS / 8 + n][lane_index()] = scores.four(n);
    }

    wait_for_all_copies();
    if (!tile.is_last()) fetch_keys(tile.next());
    Fragment<KEYS> logits;
    UNROLL for (int n = 0; n < KEYS / 8; ++n) logits.set_four(n, shared.logits[row_warp][n][lane_index()]);
    own.add_values(p, logits, tile.first, shared.v[share], 0);
  }
  own.store(p, splits, own.result(), share * SHARE, split_count == 1);
}
