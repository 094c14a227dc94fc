// Attention without tensor cores: any dtype and head dim, on any GPU.
//
// A block owns ROWS queries of one head and walks their keys, 64 at a time. Sixteen neighbouring lanes share a row.
// Shared memory and its barriers are those of `SimtProducts`.
#include "attention/common/blocks.cuh"
#include "attention/common/kv_source.cuh"
#include "attention/simt/fallback.cuh"
#include "attention/simt/softmax.cuh"

using Tile = SimtTile<ROWS>;
__shared__ SimtProducts<ROWS> products;

INLINE void attend(const Params& p, const Block& block) {
  const Sequence& sequence = block.sequence;
  const Head head{p, sequence, block.head};
  if (is_done(p, sequence, head.kv_index())) return;
  const auto score_function = ScoreFunction::of(head);
  const KvSource kv{p, sequence, head.kv_index()};

  SimtResult<ROWS, VALUE_DIM> out;
  SimtSoftmax<ROWS> softmax;
  for (const auto tile : TileWalk<SIMT_COLUMNS>::of(head, block.first, ROWS)) {
    Tile scores = products.scores<HEAD_DIM>(query_rows(sequence, p.q, head.index, block.first), kv.keys(tile.first));
    softmax.update(score_function, scores, block.first, tile, [&](int r, Wide rescale) { out.scale_row(r, rescale); });
    products.add_weighted(out, scores, kv.values(tile.first));
  }

  UNROLL for (int r = 0; r < Tile::OWN_ROWS; ++r) {
    const int query = block.first + Tile::row(r);
    const RowEnd end = softmax.finish(head, r);
    out.scale_row(r, end.factor);
    if (p.lse && query < sequence.q_rows && threadIdx.x % 16 == 0)
      p.lse[sequence.row_index(p, head.index, query)] = end.lse;
  }
  out.write(query_results(sequence, p.out, head.index, block.first));
}

KERNEL __launch_bounds__(SIMT_THREADS) simt_forward(const __grid_constant__ Params p, BlockOrder order) {
  for_each_tile(p, order.tiles * order.heads, [&](int number) { attend(p, query_block<ROWS>(p, order, number)); });
}
