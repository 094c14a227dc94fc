// dq = scale * dproducts k, with the weights recomputed from lse.
//
// A threadgroup owns kTileRows queries of one KV head's group, with q, dout and dq in registers, and walks over their
// keys as the forward pass does. Threadgroup memory holds a tile of k and one of v, guarded by `Tiles::load`.

#include "attention/gradients.h"

namespace ua {

UA_INLINE void attention_dq(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Seat seat = Seat::of(t);
  const QueryTile rows = QueryTile::of(args, int(t.group.x), args.tiles, t);
  const Head head = Head::of(args, rows.sequence, rows.head);
  const Operand<kHeadDim> q = rows.load<kHeadDim>(args.q, seat);
  const Operand<kValueDim> dout = rows.load<kValueDim>(args.dout, seat);
  const RowTerms terms = RowTerms::load(args, head, QueriesByKeys{rows.query, 0});
  const Rows<kHeadDim> k = rows.sequence.key_rows<kHeadDim>(args.k, rows.kv_head, rows.keys.end);
  const Rows<kValueDim> v = rows.sequence.key_rows<kValueDim>(args.v, rows.kv_head, rows.keys.end);

  Tiles tiles = Tiles::of(shared, t);
  Accumulator<kHeadDim> dq = {};
  for (int first = rows.keys.begin; first < rows.keys.end; first += kTileColumns) {
    const QueriesByKeys place = {rows.query, first + seat.column};
    const Sight sight = head.look(args, place);
    if (!tiles.load(k.from(first), v.from(first), sight.any(), shared)) continue;
    const Scores scores = tiles.head.dot(q), dweights = tiles.value.dot(dout);
    tiles.head.accumulate(dq, ScoreGradients::of(args, head, place, sight, terms, scores, dweights).dproducts);
  }

  const bool takes_part = rows.query < rows.sequence.q_len;
  if (rows.query < rows.sequence.q_rows) dq.store(rows.row_of(args.dq), takes_part ? args.scale : 0.0f, seat);
}

}  // namespace ua
