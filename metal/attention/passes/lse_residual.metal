// lse_residual: what rounding to float32 took from a large lse. Under a bias of -1e9 at every key that is all of
// log(row_sum), and without it each key would get weight 1 in the backward pass.
//
// A threadgroup owns kTileRows queries of one KV head's group. If any has a large lse, it walks over their keys as the
// forward pass does, for the rows' maximum and sum. Threadgroup memory holds a tile of k, guarded by
// `Stage::load_first`.

#include "attention/common/row_tile.h"
#include "attention/common/softmax.h"
#include "attention/common/stage.h"

namespace ua {

// Up to here its rounding moves a weight by less than 1e-6, or 1e-4.
constant constexpr float kLargeLse = sizeof(T) == 4 ? 32.0f : 1024.0f;
constant constexpr float kRoundoff = 1.0f / 16777216.0f;
constant constexpr float kRoundingsOfSum = 16.0f;  // the forward pass may have added the row in another order

// A tile that only rows without `is_wanted` see is skipped.
UA_INLINE RowEnd recompute_row(const thread Arguments& args, QueryTile rows, bool is_wanted, Lane lane,
                               thread KvStage& stage) {
  const TileWalk walk = rows.walk;
  const KvSource kv = KvSource::of(args, rows.head.sequence, rows.kv_head, walk.visible);
  const ScoreFunction score_function = ScoreFunction::of(args, rows.head);
  const Mask mask = Mask::of(args, rows.head);
  const Operand<kHeadDim> q = rows.load<kHeadDim>(args.q, lane);
  OnlineSoftmax softmax;
  for (ColumnTile tile = walk.first(); walk.contains(tile); tile = walk.next(tile)) {
    const QueriesByKeys place = {rows.query, tile.first + lane.column};
    Visibility visible = mask.visibility(args, tile, place);
    const ScoreFunction::Inputs inputs = score_function.fetch(args, place, visible);
    if (!stage.load_first(kv.keys(tile), is_wanted && visible.any())) continue;
    Fragment weights;
    softmax.update(score_function.apply(args, stage.first.dot(q), inputs, kv, place, visible), weights);
  }
  return softmax.finish(rows.head.sink(args));
}

UA_INLINE void attention_lse_residual(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Lane lane = Lane::of(t);
  const QueryTile rows = QueryTile::of(args, Piece::entry(args, t), t);
  const float lse = rows.takes_part() ? args.lse[rows.head.row_index(args, rows.query)] : 0.0f;
  const bool is_large = abs(lse) > kLargeLse && lse != -INFINITY;

  KvStage stage = KvStage::of(shared, t);
  float residual = 0.0f;
  if (stage.vote(simd_any(is_large))) {
    const RowEnd end = recompute_row(args, rows, is_large, lane, stage);
    const float missing = (end.row_max - lse) + end.lse_above_max();
    // More than rounding can explain means that lse also counts keys that are not in this call.
    if (is_large && abs(missing) < kRoundoff * (abs(lse) + kRoundingsOfSum)) residual = missing;
  }
  if (rows.is_written(args) && lane.leads_row()) *rows.row_of(args, args.lse_residual) = residual;
}

}  // namespace ua
