// Each query's `RowStatistics`, from which the other kernels rebuild its weights, their gradients and the tangents of
// both. With dp = dout·v, delta is the mean of dp less dlse, and tdelta the mean of dout·tv plus the covariance of dp
// and the logits' tangents. Neither `out` nor `tout` is needed, so their rounding reaches nothing.
//
// A threadgroup owns kTileRows queries of one KV head's group, with q, tq and dout in registers, and walks over their
// keys as the forward pass does. Threadgroup memory holds the tiles of `DualStage`.

#include "attention/common/row_tile.h"
#include "attention/tangents/gradients.h"
#include "attention/tangents/stage.h"

namespace ua {

UA_INLINE void attention_statistics(const thread Arguments& args, Thread t, threadgroup DualShared& shared) {
  const Lane lane = Lane::of(t);
  const QueryTile rows = QueryTile::of(args, Piece::entry(args, t), t);
  const TileWalk walk = rows.walk;
  const DualKvSource kv = DualKvSource::of(args, rows.head.sequence, rows.kv_head, walk.visible);
  const DualScoreFunction score_function = DualScoreFunction::of(args, rows.head);
  const Mask mask = Mask::of(args, rows.head);
  const Dropout dropout = Dropout::of(args, rows.head);
  const Dual<Operand<kHeadDim>> q = dual_query(args, rows.head, rows.query, lane);
  const Operand<kValueDim> dout = rows.load<kValueDim>(args.dout, lane);
  const Dual<float> sink = dual_sink(args, rows.head);

  DualKvStage stage = DualKvStage::of(shared, t);
  RowSoftmax softmax = RowSoftmax::of(sink.value, lane);
  RunningMean of_tlogits = {sink.tangent, 0.0f}, of_dweights = {}, of_tdweights = {};
  RunningCovariance covariance;
  for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile)) {
    const QueriesByKeys place = {rows.query, tile.first + lane.column};
    Visibility visible = mask.visibility(args, tile, place);
    const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
    if (!stage.load(kv.keys(tile), kv.values(tile), visible.any())) continue;
    const DualLogits logits = score_function.apply(args, stage.dot_first(q), inputs, kv, place, visible);
    const Dual<Fragment> dweights = dweights_of(args, stage.dot_second(dout), dropout, place, visible);
    const SoftmaxStep step = softmax.update(logits.value);
    if (kWeightsMove) {
      const Deviations tlogits = of_tlogits.update(step, Samples::of(logits));
      covariance.update(step, tlogits, of_dweights.update(step, Samples::of(dweights.value)));
    }
    if (kTv) of_tdweights.update(step, Samples::of(dweights.tangent));
  }

  const RowEnd end = softmax.finish();
  RowStatistics row = {
      {end.row_max, end.lse_above_max()}, of_tlogits.finish(end), of_dweights.finish(end), of_tdweights.finish(end)};
  row.tdelta.remainder += covariance.finish(end, row.tlse, row.delta);
  if (!rows.is_written(args) || !lane.leads_row()) return;
  const float dlse = kDlse && rows.takes_part() ? args.dlse[rows.head.row_index(args, rows.query)] : 0.0f;
  row.delta.remainder -= dlse;

  // The derivative of the loss along the tangents, dout·tout + dlse tlse, is for tslopes of 1 the gradient of a slope.
  if (kTloss) {
    const float tlse = row.tlse.rounded + row.tlse.remainder;
    *rows.row_of(args, args.tloss) = fma(dlse, tlse, row.tdelta.rounded + row.tdelta.remainder);
    return;
  }
  row.store(rows.row_of(args, args.found_statistics));
  if (!kSinks) return;
  const Dual<float> dsink = row.dlogit(row.weight(sink.value, 0.0f, {sink.tangent, 0.0f}), {0.0f, 0.0f});
  *rows.row_of(args, args.tdsinks) = rows.takes_part() && sink.value != -INFINITY ? dsink.tangent : 0.0f;
}

}  // namespace ua
