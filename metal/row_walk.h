// What softmax and cross-entropy walk along a line with; `softmax.metal` tells how. kBackward is softmax's.
#pragma once

#include "core/reduce.h"
#include "core/vector.h"

namespace ua {

// One number for each line that a thread works on.
using PerLine = conditional_t<kColumns, float4, float>;

UA_INLINE void fold_max(thread float& lines, float4 values) { lines = max(lines, max_of(values)); }
UA_INLINE void fold_max(thread float4& lines, float4 values) { lines = max(lines, values); }
UA_INLINE void fold_sum(thread float& lines, float4 values) { lines += sum_of(values); }
UA_INLINE void fold_sum(thread float4& lines, float4 values) { lines += values; }

// A sum of zero means a line of only -inf, which gives zeros.
UA_INLINE float inverse(float sum) { return sum == 0.0f ? 0.0f : precise::divide(1.0f, sum); }
UA_INLINE float4 inverse(float4 sum) { return float4(inverse(sum.x), inverse(sum.y), inverse(sum.z), inverse(sum.w)); }

struct Shared {
  PerLine maxima[kThreads / kLanes * (kColumns ? kLanes : 1)];
  PerLine sums[kThreads / kLanes * (kColumns ? kLanes : 1)];
};

// A thread's share of its lines: vector i of the chunk at `start` lies at `start + i * step` along the axis.
struct Place {
  long outer, column;
  long columns;  // from `column` to the end of the inner axis
  long end;      // of the segment; 0 for a team past the last line
  int step;

  template <class Element>
  UA_INLINE float4 load(View<const Element> array, long position, float missing) const thread {
    if (position >= end) return missing;
    return load4(array.at(outer, position, column), array.strides[kColumns ? 2 : 1], count(position), missing);
  }

  template <class Element>
  UA_INLINE void store(View<Element> array, long position, float4 values) const thread {
    if (position >= end) return;
    store4(array.at(outer, position, column), array.strides[kColumns ? 2 : 1], count(position), values);
  }

  UA_INLINE long count(long position) const thread { return kColumns ? columns : end - position; }
};

// What a thread holds in registers at a time.
struct Chunk {
  float4 x[kVectors];  // y in the backward pass
  float4 dy[kVectors];
};

struct Summary {
  PerLine row_max;  // forward only; never -inf, so that subtracting it from -inf gives no NaN
  PerLine sum;

  UA_INLINE void raise_max(PerLine new_max) thread {
    sum *= precise::exp(row_max - new_max);
    row_max = new_max;
  }

  UA_INLINE void add(const thread Chunk& chunk) thread {
    if (!kBackward) {
      PerLine new_max = row_max;
      UA_UNROLL for (int i = 0; i < kVectors; ++i) fold_max(new_max, chunk.x[i]);
      raise_max(new_max);
    }
    PerLine added = 0.0f;
    UA_UNROLL for (int i = 0; i < kVectors; ++i) {
      fold_sum(added, kBackward ? chunk.x[i] * chunk.dy[i] : precise::exp(chunk.x[i] - row_max));
    }
    sum += added;
  }

  UA_INLINE void add(Summary other) thread {
    if (!kBackward) {
      raise_max(max(row_max, other.row_max));
      other.raise_max(row_max);
    }
    sum += other.sum;
  }

  UA_INLINE void share(Team team, Thread t, threadgroup Shared& shared) thread {
    if (!kBackward) raise_max(team.reduce<Max>(row_max, t, shared.maxima));
    sum = team.reduce<Sum>(sum, t, shared.sums);
  }

  UA_INLINE float4 result(float4 x, float4 dy) const thread {
    return kBackward ? x * (dy - sum) : precise::exp(x - row_max) * inverse(sum);
  }
};

}  // namespace ua
