// Attention without tensor cores: any dtype and head dim, on any GPU.
//
// A block owns ROWS queries of one head and walks their keys, 64 at a time. Sixteen neighbouring lanes share a row.
// Shared memory and its barriers are those of `PlainProducts`.
#include "attention/plain_tiles.cuh"

using Tile = PlainTile<ROWS>;
__shared__ PlainProducts<ROWS> products;

INLINE void attend(const Params& p, const Block& block) {
  const Sequence& sequence = block.sequence;
  const Head head = Head::of(p, sequence, block.head);
  if (is_done(p, sequence, head.kv_index())) return;
  const KeySpan span = head.keys_for(block.first, ROWS);

  PlainResult<ROWS, VALUE_DIM> out;
  PlainSoftmax<ROWS> softmax;
  for (int j = span.begin / PLAIN_COLUMNS * PLAIN_COLUMNS; overlaps(span, j, PLAIN_COLUMNS); j += PLAIN_COLUMNS) {
    Tile scores = products.scores<HEAD_DIM>(query_rows(sequence, p.q, head.index, block.first),
                                            key_rows(sequence, p.k, head.kv_index(), j));
    softmax.update(head, scores, block.first, j, [&](int r, Wide shrink) { out.scale_row(r, shrink); });
    products.add_weighted(out, scores, key_rows(sequence, p.v, head.kv_index(), j));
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

KERNEL __launch_bounds__(PLAIN_THREADS) plain_forward(const __grid_constant__ Params p, BlockOrder order) {
  for_each_tile(p, order.tiles * order.heads, [&](int number) { attend(p, query_block<ROWS>(p, order, number)); });
}
