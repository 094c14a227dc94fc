// lse_residual: what rounding to float32 took from a large lse. Under a bias of -1e9 at every key that is all of
// log(sum), and without it each key would get weight 1 in the backward pass.
//
// A threadgroup owns kTileRows queries of one KV head's group. If any has a large lse, it walks over their keys as the
// forward pass does, for the rows' maximum and sum. Threadgroup memory holds a tile of k, guarded by `Tiles::load`.

#include "attention/options.h"
#include "attention/softmax.h"
#include "attention/tiles.h"

namespace ua {

constant constexpr float kLargeLse = 1024.0f;
constant constexpr float kRoundoff = 1.0f / 16777216.0f;

UA_INLINE void attention_lse_residual(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Seat seat = Seat::of(t);
  const QueryTile rows = QueryTile::of(args, int(t.group.x), args.tiles, t);
  const long row = (long(rows.sequence.batch()) * args.heads + rows.head) * args.q_len + rows.sequence.q_start;
  const float lse = rows.query < rows.sequence.q_len ? args.lse[row + rows.query] : 0.0f;
  const bool is_large = abs(lse) > kLargeLse && lse != -INFINITY;

  Tiles tiles = Tiles::of(shared, t);
  float residual = 0.0f;
  if (tiles.vote(simd_any(is_large), shared)) {
    const Head head = Head::of(args, rows.sequence, rows.head);
    const Operand<kHeadDim> q = rows.load<kHeadDim>(args.q, seat);
    const Rows<kHeadDim> k = rows.sequence.key_rows<kHeadDim>(args.k, rows.kv_head, rows.keys.end);
    const Rows<kValueDim> no_values = rows.sequence.key_rows<kValueDim>(args.v, rows.kv_head, 0);
    OnlineSoftmax softmax;
    for (int first = rows.keys.begin; first < rows.keys.end; first += kTileColumns) {
      const QueriesByKeys place = {rows.query, first + seat.column};
      const Sight sight = head.look(args, place);
      if (!tiles.load(k.from(first), no_values, is_large && sight.any(), shared)) continue;
      Scores scores = tiles.head.dot(q);
      head.to_logits(args, scores, sight, place);
      sight.hide(scores, -INFINITY);
      softmax.update(scores);
    }
    const RowEnd end = finish_row(softmax.top, row_sum(softmax.sum), kSinks ? args.sinks[rows.head] : -INFINITY);
    const float missing = (end.top - lse) + end.log_sum;
    // More than rounding can explain means that lse also counts keys that are not in this call.
    if (is_large && abs(missing) < kRoundoff * abs(lse)) residual = missing;
  }
  if (seat.leads_row() && rows.query < rows.sequence.q_rows) *rows.row_of(args.lse_residual) = residual;
}

}  // namespace ua
