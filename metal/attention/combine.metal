// Decoding's second launch: finishes the rows whose segments forward.metal left as (top, sum, unscaled out).
//
// A thread owns four elements of one row and adds the segments in order. An empty segment adds an exact zero, so their
// number does not show in the result. There is no threadgroup memory and no barrier.

#include "attention/row_end.h"
#include "core/vector.h"

// Has the loads of several segments in flight at once: the launch is too small for other threads to hide their latency.
#define UA_OVERLAP_LOADS _Pragma("clang loop unroll_count(8)")

namespace ua {

UA_INLINE void attention_combine(const thread Arguments& args, Thread t) {
  const int dim = 4 * (int(t.group.x) * kLanes + t.lane), row = int(t.group.y), batch = int(t.group.z);
  const int head = row / args.q_len, query = row % args.q_len;
  if (dim >= args.value_dim) return;

  float top = -INFINITY;
  UA_OVERLAP_LOADS for (int segment = 0; segment < args.segments; ++segment) {
    top = max(top, *args.summaries.at(batch, row, segment, 0));
  }
  float sum = 0.0f;
  float4 out = 0.0f;
  UA_OVERLAP_LOADS for (int segment = 0; segment < args.segments; ++segment) {
    const float shrink = precise::exp(*args.summaries.at(batch, row, segment, 0) - base_of(top));
    sum = fma(*args.summaries.at(batch, row, segment, 1), shrink, sum);
    out = fma(load4(args.partials.at(batch, row, segment, dim), 1, args.value_dim - dim, 0.0f), float4(shrink), out);
  }

  const RowEnd end = finish_row(top, sum, kSinks ? args.sinks[head] : -INFINITY);
  store4(args.out.at(batch, head, query, dim), 1, args.value_dim - dim, out * end.factor);
  if (dim == 0) *args.lse.at(batch, head, query) = end.lse();
}

}  // namespace ua
