// The tile of a bias's gradient that a threadgroup owns, and the tiles of scores that are its terms.
#pragma once

#include "attention/common/row_tile.h"

namespace ua {

// Takes the index along the fastest axis, which has `size` elements, off a flat index.
UA_INLINE int unravel(thread int& flat, int size) {
  const int index = flat % size;
  flat /= size;
  return index;
}

// A tile's place in the bias, or in the scores.
struct TileIndex {
  int batch, head, first_query, first_key;

  // The tile of scores that is one term of this tile of the bias. Along an axis that is summed, its own index is 0.
  UA_INLINE TileIndex term(const thread Arguments& args, int number) const thread {
    const int key = first_key + unravel(number, args.summed_key_tiles) * kTileColumns;
    const int query = first_query + unravel(number, args.summed_query_tiles) * kTileRows;
    const int score_head = head + unravel(number, args.summed_heads);
    const int rank = batch * args.summed_batch + number;
    return {kBiasRepeats ? int(args.sequences_by_entry[rank]) : rank, score_head, query, key};
  }
};

struct BiasTile {
  TileIndex own;
  int entry;   // along the first axis of the output, where the stripes follow one another
  int stripe;  // the number of its first term

  static UA_INLINE BiasTile of(const thread Arguments& args, Thread t) {
    const int piece_heads = args.end_head - args.first_head, entry = args.first_entry + int(t.group.z) / piece_heads;
    const TileIndex own = {entry % args.bias_batch, args.first_head + int(t.group.z) % piece_heads,
                           args.first_token + int(t.group.y) * kTileRows,
                           (args.first_slot + int(t.group.x)) * kTileColumns};
    return {own, entry, entry / args.bias_batch};
  }

  template <class Element>
  UA_INLINE void store(const thread Arguments& args, View<Element> output, Fragment sums, Thread t) const thread {
    const Lane lane = Lane::of(t);
    const QueriesByKeys place = {own.first_query + lane.row, own.first_key + lane.column};
    if (t.simdgroup % kDimSlices != 0 || place.row >= args.dbias_rows) return;
    device Element* row = Piece::row_of(args, output, entry, own.head, place.row);
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      const int key = place.key(e);
      if (key < args.dbias_columns) row[key - args.first_slot * kTileColumns] = Element(sums.at[e]);
    }
  }
};

}  // namespace ua
