// The tangent of dbias, summed as backward_dbias.metal sums dbias.
//
// A threadgroup owns one tile of it, in registers. Threadgroup memory holds the tiles of `DualStage`.

#include "attention/common/bias_tile.h"
#include "attention/tangents/gradients.h"
#include "attention/tangents/stage.h"

namespace ua {

UA_INLINE void attention_tdbias(const thread Arguments& args, Thread t, threadgroup DualShared& shared) {
  const Lane lane = Lane::of(t);
  const BiasTile sum = BiasTile::of(args, t);

  DualKvStage stage = DualKvStage::of(shared, t);
  Fragment tdbias = {};
  for (int number = sum.stripe; number < args.terms; number += args.stripes) {
    const TileIndex term = sum.own.term(args, number);
    const Head head = {Sequence::of(args, term.batch), term.head};
    const TileWalk walk = TileWalk::over_keys(args, head, 1, term.first_query, term.first_query + kTileRows - 1, t);
    const ColumnTile tile = walk.tile_at(term.first_key);
    if (!walk.contains(tile)) continue;

    const QueryTile rows = {head, term.first_query + lane.row, term.head / args.group, walk};
    const DualKvSource kv = DualKvSource::of(args, head.sequence, rows.kv_head, walk.visible);
    const DualScoreFunction score_function = DualScoreFunction::of(args, head);
    const QueriesByKeys place = {rows.query, tile.first + lane.column};
    Visibility visible = Mask::of(args, head).visibility(args, tile, place);
    const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
    if (!stage.load(kv.keys(tile), kv.values(tile), visible.any())) continue;
    const Dual<Fragment> products = stage.dot_first(dual_query(args, head, rows.query, lane));
    const DualLogits logits = score_function.apply(args, products, inputs, kv, place, visible);
    const Dual<Fragment> with_dout = stage.dot_second(rows.load<kValueDim>(args.dout, lane));
    const Dual<Fragment> dweights = dweights_of(args, with_dout, Dropout::of(args, head), place, visible);
    const FragmentStatistics statistics = FragmentStatistics::load(args, head, place);
    const Fragment tdscores = DualGradients::of(logits, dweights, statistics, visible).tdscores;
    UA_UNROLL for (int e = 0; e < kScores; ++e) tdbias.at[e] += tdscores.at[e];
  }
  sum.store(args, args.dbias, tdbias, t);
}

}  // namespace ua
