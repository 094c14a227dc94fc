// The gradients of attention without tensor cores: any dtype and head dim, on any GPU.
//
// dq, dk and dv have tiles of their own, so that a block's registers hold one result and no two blocks add to the same
// one. A block owns ROWS queries or keys and walks the other side, 64 at a time. Shared memory and its barriers are
// those of `SimtProducts`.
#include "attention/common/tile_walk.cuh"
#include "attention/common/transposed_walk.cuh"
#include "attention/simt/fallback.cuh"
#include "attention/simt/gradients.cuh"

using Gradients = SimtGradients<ROWS>;
using Walk = InterleavedTileWalk<SIMT_COLUMNS, ROWS>;
__shared__ SimtProducts<ROWS> products;

INLINE void find_dq(const Params& p, const Block& block) {
  const Head head{p, block.sequence, block.head};
  if (is_done(p, block.sequence, head.kv_index())) return;
  const KvSource kv{p, block.sequence, head.kv_index()};
  SimtResult<ROWS, HEAD_DIM> dq;
  for (const auto tile : TileWalk<SIMT_COLUMNS>::of(head, block.first, ROWS)) {
    const auto gradients = Gradients::of<false>(products, head, tile, block.first, tile.first);
    products.add_weighted(dq, gradients.dscores, kv.keys(tile.first));
  }
  dq.write(query_results(block.sequence, p.dq, head.index, block.first), p.scale);
}

// dK = scale * dSᵀ·Q, or dV = Pᵀ·dO.
template <bool OF_KEYS> INLINE void find_dk_or_dv(const Params& p, const Block& block) {
  if (is_done(p, block.sequence, block.head)) return;
  const Range queries = Walk::queries_for(block);
  SimtResult<ROWS, OF_KEYS ? HEAD_DIM : VALUE_DIM> sums;
  for (Walk tile = Walk::before(queries); tile.advance(p, block, queries.end);) {
    const Head head{p, block.sequence, tile.head(p, block)};
    const auto gradients = Gradients::of<true, OF_KEYS>(products, head, tile, tile.first, block.first);
    products.add_weighted(sums, OF_KEYS ? gradients.dscores : gradients.weights,
                          query_rows(block.sequence, OF_KEYS ? p.q : p.dout, head.index, tile.first));
  }
  sums.write(key_results(block.sequence, OF_KEYS ? p.dk : p.dv, block.head, block.first),
             OF_KEYS ? p.scale : ScoreFunction::weight_factor(p));
}

KERNEL __launch_bounds__(SIMT_THREADS)
simt_backward(const __grid_constant__ Params p, BlockOrder key_order, BlockOrder query_order) {
  const int of_keys = key_order.tiles * key_order.heads;
  for_each_tile(p, 2 * of_keys + query_order.tiles * query_order.heads, [&](int number) {
    if (number < of_keys) find_dk_or_dv<true>(p, key_block<ROWS>(p, key_order, number));
    else if (number < 2 * of_keys) find_dk_or_dv<false>(p, key_block<ROWS>(p, key_order, number - of_keys));
    else find_dq(p, query_block<ROWS>(p, query_order, number - 2 * of_keys));
  });
}
