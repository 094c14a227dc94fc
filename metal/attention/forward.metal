// The forward pass: out = softmax(logits) v, and lse.
//
// A threadgroup owns kTileRows queries of one KV head's group, with q and out in registers (common/fragment.h), and
// walks over the keys that they may see. Threadgroup memory holds a tile of k and one of v, between the two barriers of
// `Stage::load`. With kSplitKv a threadgroup takes one split of those keys, and leaves the rest to passes/merge.metal.
// With kOnlySplit that split is all of them, and the kernel does the rest itself.

#include "attention/common/dropout.h"
#include "attention/common/row_tile.h"
#include "attention/common/softmax.h"
#include "attention/common/stage.h"
#include "attention/decode/split_kv.h"

namespace ua {

UA_INLINE void attention_forward(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const int entry = Piece::entry(args, t), split = kSplitKv ? entry / args.batch : 0, first_batch = split * args.batch;
  const Lane lane = Lane::of(t);
  const QueryTile rows = QueryTile::of(args, entry - first_batch, t);
  TileWalk walk = rows.walk;
  if (kSplitKv) walk = split_kv(args, walk, split);
  const KvSource kv = KvSource::of(args, rows.head.sequence, rows.kv_head, walk.visible);
  const ScoreFunction score_function = ScoreFunction::of(args, rows.head);
  const Mask mask = Mask::of(args, rows.head);
  const Dropout dropout = Dropout::of(args, rows.head);
  const Operand<kHeadDim> q = rows.load<kHeadDim>(args.q, lane);

  KvStage stage = KvStage::of(shared, t);
  OnlineSoftmax softmax;
  Accumulator<kValueDim> out = {};
  for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile)) {
    const QueriesByKeys place = {rows.query, tile.first + lane.column};
    Visibility visible = mask.visibility(args, tile, place);
    const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
    if (!stage.load(kv.keys(tile), kv.values(tile), visible.any())) continue;
    const Logits logits = score_function.apply(args, stage.first.dot(q), inputs, kv, place, visible);
    Fragment weights;
    const float rescale = softmax.update(logits, weights);
    dropout.apply(args, weights, place);
    stage.second.accumulate(out, weights, rescale);
  }
  end_products(out, lane);

  // Splits follow one another along the batch axis. They leave row_max and row_sum in place of lse, in which a huge
  // bias would absorb the sum.
  RowEnd end = softmax.finish(kSplitKv || kOnlySplit ? -INFINITY : rows.head.sink(args));
  if (!rows.is_written(args)) return;
  end.factor *= Dropout::keep_scale(args);
  if (kOnlySplit) {
    out.scale(end.factor);
    end = merge_only_split(end, rows.head.sink(args));
  }
  out.store(rows.row_of(args, args.out, first_batch), end.factor, lane);
  if (!lane.leads_row()) return;
  *rows.row_of(args, args.lse, first_batch) = kSplitKv ? end.row_max : end.lse();
  if (kSplitKv) *rows.row_of(args, args.row_sum, first_batch) = end.sum_with_remainder();
}

}  // namespace ua
