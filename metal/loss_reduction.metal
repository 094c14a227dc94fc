// One threadgroup writes the sum or the mean of the rows' losses, or without kHasLosses the divisor of a mean.
// Threadgroup memory holds the SIMD groups' sums and counts, each written once before its barrier.

#include "core/reduce.h"

namespace ua {

constant constexpr int kChain = 64;  // additions in a row: short chains keep float32's accuracy

struct Shared {
  float sums[kThreads / kLanes];
  float counts[kThreads / kLanes];
};

UA_INLINE void reduce_rows(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  float sum = 0.0f, count = 0.0f;
  for (long start = t.index; start < args.rows; start += kChain * kThreads) {
    float chain = 0.0f;
    for (long row = start; row < min(start + kChain * kThreads, args.rows); row += kThreads) {
      if (kHasLosses) chain += args.losses[row];
      if (args.target[row] != args.ignore_index) count += 1.0f;
    }
    sum += chain;
  }
  const Team team = {1, kThreads};
  sum = team.reduce<Sum>(sum, t, shared.sums);
  count = team.reduce<Sum>(count, t, shared.counts);
  const float divisor = args.is_mean ? max(count, 1.0f) : 1.0f;
  if (t.index == 0) *args.reduced.at(0) = kHasLosses ? precise::divide(sum, divisor) : divisor;
}

}  // namespace ua
