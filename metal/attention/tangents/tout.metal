// The tangent of the forward pass: tlse = Σ p tz, and tout = Σ p (tz - tlse) v + p tv, where tz is a logit's tangent.
//
// A threadgroup owns kTileRows queries of one KV head's group, with q, tq, out and tout in registers, and walks over
// their keys as the forward pass does. tout is summed about the running centre of tz, and out moves it when that moves.
// Threadgroup memory holds a tile of k, one of tk, and one of v and then tv, guarded by `DualStage`.

#include "attention/common/dropout.h"
#include "attention/common/row_tile.h"
#include "attention/tangents/means.h"
#include "attention/tangents/stage.h"

namespace ua {

UA_INLINE void attention_tout(const thread Arguments& args, Thread t, threadgroup DualShared& shared) {
  const Lane lane = Lane::of(t);
  const QueryTile rows = QueryTile::of(args, Piece::entry(args, t), t);
  const TileWalk walk = rows.walk;
  const DualKvSource kv = DualKvSource::of(args, rows.head.sequence, rows.kv_head, walk.visible);
  const DualScoreFunction score_function = DualScoreFunction::of(args, rows.head);
  const Mask mask = Mask::of(args, rows.head);
  const Dropout dropout = Dropout::of(args, rows.head);
  const Dual<Operand<kHeadDim>> q = dual_query(args, rows.head, rows.query, lane);
  const Dual<float> sink = dual_sink(args, rows.head);

  DualKvStage stage = DualKvStage::of(shared, t);
  RowSoftmax softmax = RowSoftmax::of(sink.value, lane);
  RunningMean mean = {sink.tangent, 0.0f};
  Accumulator<kValueDim> out = {}, tout = {};
  for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile)) {
    const QueriesByKeys place = {rows.query, tile.first + lane.column};
    Visibility visible = mask.visibility(args, tile, place);
    const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
    if (!stage.load(kv.keys(tile), kv.values(tile), visible.any())) continue;
    const DualLogits logits = score_function.apply(args, stage.dot_first(q), inputs, kv, place, visible);
    const SoftmaxStep step = softmax.update(logits.value);
    Fragment weights = step.weights;
    dropout.apply(args, weights, place);
    if (kWeightsMove) {
      const Deviations tlogits = mean.update(step, Samples::of(logits));
      Fragment tweights;
      UA_UNROLL for (int e = 0; e < kScores; ++e) tweights.at[e] = weights.at[e] * tlogits.of_tile.at[e];
      tout.add(out, tlogits.shift);
      stage.accumulate_second(tout, tweights, step.rescale);
      stage.accumulate_second(out, weights, step.rescale);
    }
    stage.turn_to_tv();
    if (kTv) stage.accumulate_second(tout, weights, kWeightsMove ? 1.0f : step.rescale);
  }

  const RowEnd end = softmax.finish();
  const TwoFloats tlse = mean.finish(end);
  if (!rows.is_written(args)) return;
  tout.add(out, -tlse.remainder);
  tout.store(rows.row_of(args, args.tout), rows.takes_part() ? end.factor * Dropout::keep_scale(args) : 0.0f, lane);
  if (lane.leads_row()) *rows.row_of(args, args.tlse) = tlse.rounded + tlse.remainder;
}

}  // namespace ua
