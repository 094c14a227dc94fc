// dsinks: over a head's rows, the sum of -delta times the sink's weight.
//
// A threadgroup owns a head, and its threads take the rows in turn. Threadgroup memory holds the SIMD groups' sums,
// behind the barrier of `Team::reduce`.

#include "core/reduce.h"

namespace ua {

struct Shared {
  float sums[kThreads / kLanes];
};

UA_INLINE void attention_dsinks(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const int head = int(t.group.y);
  const float sink = args.sinks[head];
  float sum = 0.0f;
  for (long row = t.index; row < args.rows && sink != -INFINITY; row += kThreads) {
    const long batch = row / args.q_len, token = row % args.q_len;
    const float delta = *args.delta.at(batch, head, token) + *args.delta_error.at(batch, head, token);
    const float lse_residual = kLseResidual ? *args.lse_residual.at(batch, head, token) : 0.0f;
    if (delta != 0.0f) sum -= delta * precise::exp((sink - *args.lse.at(batch, head, token)) - lse_residual);
  }
  sum = Team{1, kThreads}.reduce<Sum>(sum, t, shared.sums);
  if (t.index == 0) *args.dsinks.at(head) = sum;
}

}  // namespace ua
