// dbias: dS, summed over the axes along which the bias is broadcast, in a fixed order.
//
// A threadgroup owns one tile of dbias, in registers. Its terms are the tiles of scores that this tile of the bias was
// added to. When there are too few tiles of bias to fill the GPU, `stripes` threadgroups take the terms in turn. Along
// a broadcast query or key axis the tile keeps its full width. passes/dbias_sum.metal adds up that width and the
// stripes. Threadgroup memory holds a tile of k and one of v, guarded by `Stage::load`.

#include "attention/common/gradients.h"
#include "attention/common/row_tile.h"
#include "attention/common/stage.h"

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

template <class Element>
UA_INLINE void store_as(device Element* p, float value) { *p = Element(value); }

UA_INLINE void attention_dbias(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Lane lane = Lane::of(t);
  const int piece_heads = args.end_head - args.first_head, entry = args.first_entry + int(t.group.z) / piece_heads;
  const int stripe = entry / args.bias_batch;
  const TileIndex own = {entry % args.bias_batch, args.first_head + int(t.group.z) % piece_heads,
                         args.first_token + int(t.group.y) * kTileRows,
                         (args.first_slot + int(t.group.x)) * kTileColumns};

  KvStage stage = KvStage::of(shared, t);
  Fragment dbias = {};
  for (int number = stripe; number < args.terms; number += args.stripes) {
    const TileIndex term = own.term(args, number);
    const Head head = {Sequence::of(args, term.batch), term.head};
    const TileWalk walk = TileWalk::over_keys(args, head, 1, term.first_query, term.first_query + kTileRows - 1, t);
    const ColumnTile tile = walk.tile_at(term.first_key);
    if (!walk.contains(tile)) continue;

    const QueryTile rows = {head, term.first_query + lane.row, term.head / args.group, walk};
    const KvSource kv = KvSource::of(args, head.sequence, rows.kv_head, walk.visible);
    const ScoreFunction score_function = ScoreFunction::of(args, head);
    const QueriesByKeys place = {rows.query, tile.first + lane.column};
    Visibility visible = Mask::of(args, head).visibility(args, tile, place);
    const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
    if (!stage.load(kv.keys(tile), kv.values(tile), visible.any())) continue;
    const Fragment products = stage.first.dot(rows.load<kHeadDim>(args.q, lane));
    Fragment dweights = stage.second.dot(rows.load<kValueDim>(args.dout, lane));
    const Logits logits = score_function.apply(args, products, inputs, kv, place, visible);
    Dropout::of(args, head).apply(args, dweights, place);
    const RowTerms terms = RowTerms::load(args, head, place);
    const Fragment dscores = ScoreGradients::of(args, logits, dweights, terms, visible).dscores;
    UA_UNROLL for (int e = 0; e < kScores; ++e) dbias.at[e] += dscores.at[e];
  }

  const QueriesByKeys place = {own.first_query + lane.row, own.first_key + lane.column};
  if (t.simdgroup % kDimSlices != 0 || place.row >= args.dbias_rows) return;
  const auto row = Piece::row_of(args, args.dbias, entry, own.head, place.row);
  UA_UNROLL for (int e = 0; e < kScores; ++e) {
    const int key = place.key(e);
    if (key < args.dbias_columns) store_as(row + (key - args.first_slot * kTileColumns), dbias.at[e]);
  }
}

}  // namespace ua
