// The gradients of attention without tensor cores: any dtype and head dim, on any GPU.
//
// dq, dk and dv have tiles of their own, so that a block's registers hold one result and no two blocks add to the same one.
// A block owns ROWS queries or keys and walks the other side, 64 at a time. Shared memory and its barriers are those of
// `PlainProducts`.
#include "attention/plain_tiles.cuh"

using Gradients = PlainGradients<ROWS>;
__shared__ PlainProducts<ROWS> products;

INLINE void find_dq(const Params& p, const Block& block) {
  const Head head = Head::of(p, block.sequence, block.head);
  if (is_done(p, block.sequence, head.kv_index())) return;
  const KeySpan span = head.keys_for(block.first, ROWS);
  PlainResult<ROWS, HEAD_DIM> dq;
  for (int j = span.begin / PLAIN_COLUMNS * PLAIN_COLUMNS; overlaps(span, j, PLAIN_COLUMNS); j += PLAIN_COLUMNS)
    products.add_weighted(dq, Gradients::of<false>(products, head, block.first, j).dscores,
                          key_rows(block.sequence, p.k, head.kv_index(), j));
  dq.write(query_results(block.sequence, p.dq, head.index, block.first), p.scale);
}

// Calls `visit(head, i)` for each tile of queries, in all heads of the group, that may see one of the block's keys.
template <class Visit> INLINE void for_queries_of(const Params& p, const Block& block, Visit visit) {
  const Range queries = block.sequence.queries_for(block.first, ROWS);
  for (int member = 0; member < p.group; ++member) {
    const Head head = Head::of(p, block.sequence, block.head * p.group + member);
    for (int i = queries.begin / PLAIN_COLUMNS * PLAIN_COLUMNS; i < queries.end; i += PLAIN_COLUMNS)
      if (overlaps(head.keys_for(i, PLAIN_COLUMNS), block.first, ROWS)) visit(head, i);
  }
}

INLINE void find_dk(const Params& p, const Block& block) {
  if (is_done(p, block.sequence, block.head)) return;
  PlainResult<ROWS, HEAD_DIM> dk;
  for_queries_of(p, block, [&](const Head& head, int i) {
    products.add_weighted(dk, Gradients::of<true>(products, head, i, block.first).dscores,
                          query_rows(block.sequence, p.q, head.index, i));
  });
  dk.write(key_results(block.sequence, p.dk, block.head, block.first), p.scale);
}

INLINE void find_dv(const Params& p, const Block& block) {
  if (is_done(p, block.sequence, block.head)) return;
  PlainResult<ROWS, VALUE_DIM> dv;
  for_queries_of(p, block, [&](const Head& head, int i) {
    const Gradients gradients = Gradients::of<true, false>(products, head, i, block.first);
    products.add_weighted(dv, gradients.weights, query_rows(block.sequence, p.dout, head.index, i));
  });
  dv.write(key_results(block.sequence, p.dv, block.head, block.first), p.keep_scale);
}

KERNEL __launch_bounds__(PLAIN_THREADS)
plain_backward(const __grid_constant__ Params p, BlockOrder key_order, BlockOrder query_order) {
  const int of_keys = key_order.tiles * key_order.heads;
  for_each_tile(p, 2 * of_keys + query_order.tiles * query_order.heads, [&](int number) {
    if (number < of_keys) find_dk(p, key_block<ROWS>(p, key_order, number));
    else if (number < 2 * of_keys) find_dv(p, key_block<ROWS>(p, key_order, number - of_keys));
    else find_dq(p, query_block<ROWS>(p, query_order, number - 2 * of_keys));
  });
}
