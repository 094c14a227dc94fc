// The tangents of dv and dk: tPᵀ dout, and scale * (tdSᵀ q + dSᵀ tq).
//
// A threadgroup owns kTileRows keys of one KV head, with k, v, their tangents, tdk and tdv in registers. It walks over
// the queries that may see them, one head of the group after another, so nothing is added across threadgroups.
// Threadgroup memory holds a tile each of q, tq and dout, guarded by `DualStage::load`.

#include "attention/common/row_tile.h"
#include "attention/tangents/gradients.h"
#include "attention/tangents/stage.h"

namespace ua {

UA_INLINE void attention_tdkv(const thread Arguments& args, Thread t, threadgroup DualShared& shared) {
  const Lane lane = Lane::of(t);
  const KeyTile rows = KeyTile::of(args, Piece::entry(args, t), t);
  const DualKvSource kv = DualKvSource::of(args, rows.sequence, rows.kv_head, {0, rows.sequence.kv_len});
  const Dual<Operand<kHeadDim>> k = kv.key_at(rows.key, lane);
  const Dual<Operand<kValueDim>> v = kv.value_at(rows.key, lane);

  DualQueryStage stage = DualQueryStage::of(shared, t);
  Accumulator<kHeadDim> tdk = {};
  Accumulator<kValueDim> tdv = {};
  for (int member = 0; member < args.group; ++member) {
    const Head head = {rows.sequence, rows.kv_head * args.group + member};
    const TileWalk walk = rows.walk(args, head, t);
    const DualScoreFunction score_function = DualScoreFunction::of(args, head);
    const Mask mask = Mask::of(args, head);
    const Dropout dropout = Dropout::of(args, head);
    const Dual<Tokens<kHeadDim>> q = dual_queries(args, head, walk.end());
    const Tokens<kValueDim> dout = head.tokens<kValueDim>(args.dout, walk.end());
    for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile)) {
      const KeysByQueries place = {rows.key, tile.first + lane.column};
      Visibility visible = mask.visibility(args, tile, place);
      const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
      const Dual<Tokens<kHeadDim>> queries = {q.value.from(tile.first), q.tangent.from(tile.first)};
      if (!stage.load(queries, {dout.from(tile.first), {}}, visible.any())) continue;
      const DualLogits logits = score_function.apply(args, stage.dot_first(k), inputs, kv, place, visible);
      const Dual<Fragment> dweights = dweights_of(args, stage.dot_second(v), dropout, place, visible);
      const FragmentStatistics statistics = FragmentStatistics::load(args, head, place);
      DualGradients gradients = DualGradients::of(logits, dweights, statistics, visible);
      dropout.apply(args, gradients.tweights, place);
      if (kWeightsMove) stage.accumulate_second(tdv, gradients.tweights);
      stage.accumulate_first(tdk, gradients.dproducts);
    }
  }

  if (!rows.is_written(args)) return;
  tdk.store(rows.row_of(args, args.tdk), rows.takes_part() ? ScoreFunction::gradient_scale(args) : 0.0f, lane);
  tdv.store(rows.row_of(args, args.tdv), rows.takes_part() ? Dropout::keep_scale(args) : 0.0f, lane);
}

}  // namespace ua
