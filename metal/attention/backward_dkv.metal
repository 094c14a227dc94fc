// dv = weightsᵀ dout and dk = scale * dproductsᵀ q, with the weights recomputed from lse.
//
// A threadgroup owns kTileRows keys of one KV head, with k, v, dk and dv in registers. It walks over the queries that
// may see them, one head of the group after another, so nothing is added across threadgroups and no atomics are needed.
// Threadgroup memory holds a tile of q and one of dout, guarded by `Tiles::load`.

#include "attention/gradients.h"

namespace ua {

UA_INLINE void attention_dkv(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Seat seat = Seat::of(t);
  const TilePlace tile = locate_tile(args, args.cu_seqlens_k, 1, int(t.group.x), t);
  const Sequence sequence = Sequence::of(args, tile.sequence);
  const Range queries = sequence.queries_for(tile.first_row, tile.first_row + kTileRows - 1);
  const int kv_head = int(t.group.y), key = tile.first_row + seat.row;
  const auto k = Operand<kHeadDim>::load(sequence.key_rows<kHeadDim>(args.k, kv_head, sequence.kv_len), key, seat);
  const auto v = Operand<kValueDim>::load(sequence.key_rows<kValueDim>(args.v, kv_head, sequence.kv_len), key, seat);

  Tiles tiles = Tiles::of(shared, t);
  Accumulator<kHeadDim> dk = {};
  Accumulator<kValueDim> dv = {};
  for (int member = 0; member < args.group; ++member) {
    const Head head = Head::of(args, sequence, kv_head * args.group + member);
    const Rows<kHeadDim> q = sequence.query_rows<kHeadDim>(args.q, head.index, queries.end);
    const Rows<kValueDim> dout = sequence.query_rows<kValueDim>(args.dout, head.index, queries.end);
    for (int first = queries.begin; first < queries.end; first += kTileColumns) {
      const KeysByQueries place = {key, first + seat.column};
      const Sight sight = head.look(args, place);
      if (!tiles.load(q.from(first), dout.from(first), sight.any(), shared)) continue;
      const Scores scores = tiles.head.dot(k), dweights = tiles.value.dot(v);
      const RowTerms terms = RowTerms::load(args, head, place);
      const ScoreGradients gradients = ScoreGradients::of(args, head, place, sight, terms, scores, dweights);
      tiles.value.accumulate(dv, gradients.weights);
      tiles.head.accumulate(dk, gradients.dproducts);
    }
  }

  if (key >= sequence.kv_rows) return;
  const bool takes_part = key < sequence.kv_len;
  dk.store(args.dk.at(sequence.batch(), kv_head, sequence.k_start + key), takes_part ? args.scale : 0.0f, seat);
  dv.store(args.dv.at(sequence.batch(), kv_head, sequence.k_start + key), takes_part ? args.keep_scale : 0.0f, seat);
}

}  // namespace ua
