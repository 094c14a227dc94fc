// Reductions among the threads of a threadgroup, always in the same order.
#pragma once

#include "core/kernel.h"

namespace ua {

struct Sum {
  template <class Value>
  static UA_INLINE Value of(Value a, Value b) { return a + b; }
};

struct Max {
  template <class Value>
  static UA_INLINE Value of(Value a, Value b) { return max(a, b); }
};

// Threads that reduce together. A threadgroup is cut into blocks of `width * depth` consecutive threads, and in each
// block the `depth` threads that are `width` apart form a team. Both are powers of two, and `width` is at most kLanes.
struct Team {
  int width;
  int depth;

  UA_INLINE int block_threads() const thread { return width * depth; }

  // Gives each member the team's result. All threads of the threadgroup must call this.
  // `partials` needs `width` values for each SIMD group, and a barrier before it is used again.
  template <class Op, class Value>
  UA_INLINE Value reduce(Value value, Thread t, threadgroup Value* partials) const thread {
    for (int distance = width; distance < min(block_threads(), int(kLanes)); distance *= 2) {
      value = Op::of(value, simd_shuffle_xor(value, ushort(distance)));
    }
    const int simdgroups = block_threads() / kLanes;
    if (simdgroups < 2) return value;

    if (t.lane < width) partials[t.simdgroup * width + t.lane] = value;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    partials += (t.simdgroup & -simdgroups) * width + (t.lane & (width - 1));
    value = partials[0];
    for (int i = 1; i < simdgroups; ++i) {
      const Value partial = partials[i * width];
      value = Op::of(value, partial);
    }
    return value;
  }
};

}  // namespace ua
