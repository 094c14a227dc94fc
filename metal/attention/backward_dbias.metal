// dbias: dS, summed over the axes along which the bias is broadcast, in a fixed order.
//
// A threadgroup owns one tile of dbias, in registers. Its terms are the tiles of scores that this tile of the bias was
// added to. When there are too few tiles of bias to fill the GPU, `stripes` threadgroups take the terms in turn. Along
// a broadcast query or key axis the tile keeps its full width. passes/dbias_sum.metal adds up that width and the
// stripes. Threadgroup memory holds a tile of k and one of v, guarded by `Stage::load`.

#include "attention/common/bias_tile.h"
#include "attention/common/gradients.h"
#include "attention/common/stage.h"

namespace ua {

UA_INLINE void attention_dbias(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Lane lane = Lane::of(t);
  const BiasTile sum = BiasTile::of(args, t);

  KvStage stage = KvStage::of(shared, t);
  Fragment dbias = {};
  for (int number = sum.stripe; number < args.terms; number += args.stripes) {
    const TileIndex term = sum.own.term(args, number);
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
  sum.store(args, args.dbias, dbias, t);
}

}  // namespace ua
