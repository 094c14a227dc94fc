// dv = Pᵀ dout and dk = scale * dSᵀ q, with the weights P recomputed from lse.
//
// A threadgroup owns kTileRows keys of one KV head, with k, v, dk and dv in registers. It walks over the queries that
// may see them, one head of the group after another, so nothing is added across threadgroups and no atomics are needed.
// Threadgroup memory holds a tile of q and one of dout, guarded by `Stage::load`.

#include "attention/common/gradients.h"
#include "attention/common/row_tile.h"
#include "attention/common/stage.h"

namespace ua {

UA_INLINE void attention_dkv(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Lane lane = Lane::of(t);
  const KeyTile rows = KeyTile::of(args, Piece::entry(args, t), t);
  const KvSource kv = KvSource::of(args, rows.sequence, rows.kv_head, {0, rows.sequence.kv_len});
  const Operand<kHeadDim> k = for_products(kv.key(rows.key, lane), lane);
  const Operand<kValueDim> v = for_products(kv.value(rows.key, lane), lane);

  QueryStage stage = QueryStage::of(shared, t);
  Accumulator<kHeadDim> dk = {};
  Accumulator<kValueDim> dv = {};
  for (int member = 0; member < args.group; ++member) {
    const Head head = {rows.sequence, rows.kv_head * args.group + member};
    const TileWalk walk = rows.walk(args, head, t);
    const ScoreFunction score_function = ScoreFunction::of(args, head);
    const Mask mask = Mask::of(args, head);
    const Dropout dropout = Dropout::of(args, head);
    const Tokens<kHeadDim> q = head.tokens<kHeadDim>(args.q, walk.end());
    const Tokens<kValueDim> dout = head.tokens<kValueDim>(args.dout, walk.end());
    for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile)) {
      const KeysByQueries place = {rows.key, tile.first + lane.column};
      Visibility visible = mask.visibility(args, tile, place);
      const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
      if (!stage.load(q.from(tile.first), dout.from(tile.first), visible.any())) continue;
      const Logits logits = score_function.apply(args, stage.first.dot(k), inputs, kv, place, visible);
      Fragment dweights = stage.second.dot(v);
      dropout.apply(args, dweights, place);
      const RowTerms terms = RowTerms::load(args, head, place);
      ScoreGradients gradients = ScoreGradients::of(args, logits, dweights, terms, visible);
      dropout.apply(args, gradients.weights, place);
      stage.second.accumulate(dv, gradients.weights);
      stage.first.accumulate(dk, gradients.dproducts);
    }
  }
  end_products(dk, lane);
  end_products(dv, lane);

  if (!rows.is_written(args)) return;
  dk.store(rows.row_of(args, args.dk), rows.takes_part() ? ScoreFunction::gradient_scale(args) : 0.0f, lane);
  dv.store(rows.row_of(args, args.dv), rows.takes_part() ? Dropout::keep_scale(args) : 0.0f, lane);
}

}  // namespace ua
