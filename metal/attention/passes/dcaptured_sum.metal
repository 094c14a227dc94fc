// Finishes the exact sums of backward_dcaptured.metal: adds those of two pieces, or rounds those of one array.
//
// A thread owns one element. There is no threadgroup memory and no barrier.

#include "core/exact_sum.h"

namespace ua {

template <class Args>
UA_INLINE void add_exact_sums(const thread Args& args, Thread t) {
  const long element = long(t.group.y) * kThreads + t.index;
  if (element < args.count) ExactSum::add_sums(args.earlier.at(element), args.sums.at(element), args.total.at(element));
}

template <class Args>
UA_INLINE void round_exact_sums(const thread Args& args, Thread t) {
  const long element = long(t.group.y) * kThreads + t.index;
  if (element < args.count) *args.gradient.at(element) = ExactSum::rounded(args.sums.at(args.first + element));
}

}  // namespace ua
