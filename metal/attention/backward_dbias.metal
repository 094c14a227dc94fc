// dbias: the gradient of the logits, summed over the axes along which the bias is broadcast, in a fixed order.
//
// A threadgroup owns one tile of the bias, in registers, and visits each tile of scores that it was added to: `terms`
// of them, or every `slices`-th when there are too few tiles of bias to fill the GPU. Along a broadcast query or key
// axis the tile keeps its full width. fold.metal then adds up that width and the slices.
// Threadgroup memory holds a tile of k and one of v, guarded by `Tiles::load`.

#include "attention/gradients.h"

namespace ua {

// Takes the next digit, of the given base, off a number.
UA_INLINE int take_digit(thread int& number, int base) {
  const int digit = number % base;
  number /= base;
  return digit;
}

template <class Element>
UA_INLINE void store_as(device Element* p, float value) { *p = Element(value); }

UA_INLINE void attention_dbias(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Seat seat = Seat::of(t);
  const int own_key = int(t.group.x) * kTileColumns, own_query = int(t.group.y) * kTileRows;
  int slice = int(t.group.z);
  const int own_head = take_digit(slice, args.bias_heads), own_batch = take_digit(slice, args.bias_batch);

  Tiles tiles = Tiles::of(shared, t);
  Scores dbias = {};
  for (int term = slice; term < args.terms; term += args.slices) {
    int rest = term;  // along heads, queries and keys, either the own index or the summed one is 0
    const int first = own_key + take_digit(rest, args.summed_key_tiles) * kTileColumns;
    const int query = own_query + take_digit(rest, args.summed_query_tiles) * kTileRows + seat.row;
    const int head_index = own_head + take_digit(rest, args.summed_heads), kv_head = head_index / args.group;
    const int reader = own_batch * args.summed_batch + rest;  // among the sequences in the order of their entries
    const Sequence sequence = Sequence::of(args, kBiasRepeats ? int(args.readers[reader]) : reader);
    const Range keys = sequence.keys_for(query - seat.row, query - seat.row + kTileRows - 1);
    if (first >= keys.end || first + kTileColumns <= keys.begin) continue;

    const Head head = Head::of(args, sequence, head_index);
    const QueriesByKeys place = {query, first + seat.column};
    const Sight sight = head.look(args, place);
    const Rows<kHeadDim> k = sequence.key_rows<kHeadDim>(args.k, kv_head, keys.end);
    const Rows<kValueDim> v = sequence.key_rows<kValueDim>(args.v, kv_head, keys.end);
    if (!tiles.load(k.from(first), v.from(first), sight.any(), shared)) continue;
    const QueryTile rows = {sequence, keys, kv_head, head_index, query};
    const Scores scores = tiles.head.dot(rows.load<kHeadDim>(args.q, seat));
    const Scores dweights = tiles.value.dot(rows.load<kValueDim>(args.dout, seat));
    const RowTerms terms = RowTerms::load(args, head, place);
    const Scores dlogits = ScoreGradients::of(args, head, place, sight, terms, scores, dweights).dlogits;
    UA_UNROLL for (int e = 0; e < kScores; ++e) dbias.at[e] += dlogits.at[e];
  }

  const QueriesByKeys own = {own_query + seat.row, own_key + seat.column};
  if (t.simdgroup % kParts != 0 || own.row >= args.dbias_rows) return;
  const int batch = slice * args.bias_batch + own_batch;
  UA_UNROLL for (int e = 0; e < kScores; ++e) {
    if (own.key(e) < args.dbias_columns) store_as(args.dbias.at(batch, own_head, own.row, own.key(e)), dbias.at[e]);
  }
}

}  // namespace ua
