// The forward pass: out = softmax(logits) v, and lse.
//
// A threadgroup owns kTileRows queries of one KV head's group, with q and out in registers (slab.h), and walks over the
// keys that they may see. Threadgroup memory holds a tile of k and one of v, between the two barriers of `Tiles::load`.
// For decoding (kSplit) a threadgroup takes only one segment of those keys and leaves its rows unfinished, for
// combine.metal.

#include "attention/options.h"
#include "attention/softmax.h"
#include "attention/tiles.h"

namespace ua {

// The cuts depend on the sequence's own keys alone, so neither the batch nor a cache's padding changes a bit.
UA_INLINE Range segment_of(const thread Arguments& args, Range keys, int segment) {
  const int count = max(keys.end, keys.begin) - keys.begin, round = args.max_segments * kTileColumns;
  const int length = max(args.min_segment_keys, (count + round - 1) / round * kTileColumns);
  return {keys.begin + min(segment * length, count), keys.begin + min((segment + 1) * length, count)};
}

UA_INLINE void attention_forward(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const int segments = kSplit ? args.segments : 1, segment = int(t.group.x) % segments;
  const Seat seat = Seat::of(t);
  const QueryTile rows = QueryTile::of(args, int(t.group.x) / segments, args.tiles, t);
  Range keys = rows.keys;
  if (kSplit) keys = segment_of(args, keys, segment);
  const Head head = Head::of(args, rows.sequence, rows.head);
  const Operand<kHeadDim> q = rows.load<kHeadDim>(args.q, seat);
  const Rows<kHeadDim> k = rows.sequence.key_rows<kHeadDim>(args.k, rows.kv_head, keys.end);
  const Rows<kValueDim> v = rows.sequence.key_rows<kValueDim>(args.v, rows.kv_head, keys.end);

  Tiles tiles = Tiles::of(shared, t);
  OnlineSoftmax softmax;
  Accumulator<kValueDim> out = {};
  for (int first = keys.begin; first < keys.end; first += kTileColumns) {
    const QueriesByKeys place = {rows.query, first + seat.column};
    const Sight sight = head.look(args, place);
    if (!tiles.load(k.from(first), v.from(first), sight.any(), shared)) continue;
    Scores scores = tiles.head.dot(q);
    head.to_logits(args, scores, sight, place);
    sight.hide(scores, -INFINITY);
    const float shrink = softmax.update(scores);
    head.drop(args, scores, place);
    tiles.value.accumulate(out, scores, shrink);
  }

  const float sum = row_sum(softmax.sum);
  if (rows.query >= rows.sequence.q_rows) return;
  if (kSplit) {
    const int batch = rows.sequence.index, row = rows.head * args.q_len + rows.query;
    out.store(args.out.at(batch, row, segment), sum == 0.0f ? 0.0f : args.keep_scale, seat);
    if (seat.leads_row()) {
      *args.summaries.at(batch, row, segment, 0) = softmax.top;
      *args.summaries.at(batch, row, segment, 1) = sum;
    }
  } else {
    const bool has_sink = kSinks && rows.sequence.index < args.batch;  // tokens past the last sequence have none
    const RowEnd end = finish_row(softmax.top, sum, has_sink ? args.sinks[rows.head] : -INFINITY);
    out.store(rows.row_of(args.out), end.factor * args.keep_scale, seat);
    if (seat.leads_row()) *rows.row_of(args.lse) = end.lse();
  }
}

}  // namespace ua
