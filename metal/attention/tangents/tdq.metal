// The tangent of dq, scale * (tdS k + dS tk), and each row's share of the tangent of the slopes' gradient.
//
// A threadgroup owns kTileRows queries of one KV head's group, with q, tq, dout and tdq in registers, and walks over
// their keys as the forward pass does. Threadgroup memory holds the tiles of `DualStage`.

#include "attention/common/row_tile.h"
#include "attention/tangents/gradients.h"
#include "attention/tangents/stage.h"

namespace ua {

UA_INLINE void attention_tdq(const thread Arguments& args, Thread t, threadgroup DualShared& shared) {
  const Lane lane = Lane::of(t);
  const QueryTile rows = QueryTile::of(args, Piece::entry(args, t), t);
  const TileWalk walk = rows.walk;
  const DualKvSource kv = DualKvSource::of(args, rows.head.sequence, rows.kv_head, walk.visible);
  const DualScoreFunction score_function = DualScoreFunction::of(args, rows.head);
  const Mask mask = Mask::of(args, rows.head);
  const Dropout dropout = Dropout::of(args, rows.head);
  const Dual<Operand<kHeadDim>> q = dual_query(args, rows.head, rows.query, lane);
  const Operand<kValueDim> dout = rows.load<kValueDim>(args.dout, lane);
  const FragmentStatistics statistics = FragmentStatistics::load(args, rows.head, QueriesByKeys{rows.query, 0});

  DualKvStage stage = DualKvStage::of(shared, t);
  Accumulator<kHeadDim> tdq = {};
  float tdslope = 0.0f;
  for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile)) {
    const QueriesByKeys place = {rows.query, tile.first + lane.column};
    Visibility visible = mask.visibility(args, tile, place);
    const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
    if (!stage.load(kv.keys(tile), kv.values(tile), visible.any())) continue;
    const DualLogits logits = score_function.apply(args, stage.dot_first(q), inputs, kv, place, visible);
    const Dual<Fragment> dweights = dweights_of(args, stage.dot_second(dout), dropout, place, visible);
    const DualGradients gradients = DualGradients::of(logits, dweights, statistics, visible);
    stage.accumulate_first(tdq, gradients.dproducts);
    if (kTdslopes) tdslope += score_function.slope_gradient(gradients.tdscores, place);
  }

  if (kTdslopes) tdslope = sum_over_row(tdslope);
  if (!rows.is_written(args)) return;
  if (kTdslopes && lane.leads_row()) *rows.row_of(args, args.tdslopes) = tdslope;
  tdq.store(rows.row_of(args, args.tdq), rows.takes_part() ? ScoreFunction::gradient_scale(args) : 0.0f, lane);
}

}  // namespace ua
