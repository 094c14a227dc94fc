// For kernels that pass once over the rows of a [B, H, T, D] array: kTeamLanes neighbouring lanes own a row and take
// its quads in turn. The grid is (tokens, heads, batch).
#pragma once

#include "core/vector.h"

namespace ua {

struct RowTeam {
  int batch, head, token;  // the token may lie past the array's end
  int member;

  static UA_INLINE RowTeam of(Thread t) {
    const int token = int(t.group.x) * (kThreads / kTeamLanes) + t.index / kTeamLanes;
    return {int(t.group.z), int(t.group.y), token, t.index % kTeamLanes};
  }

  // In a dense [B, H, T] array.
  UA_INLINE long index(int heads, int tokens) const thread { return (long(batch) * heads + head) * tokens + token; }

  UA_INLINE RowTeam in_batch(int other) const thread { return {other, head, token, member}; }

  template <class Element>
  UA_INLINE float4 load(View<const Element> x, int dim, int width) const thread {
    return load4(x.at(batch, head, token, dim), x.strides[3], width - dim, 0.0f);
  }

  template <class Element>
  UA_INLINE void store(View<Element> x, int dim, int width, float4 values) const thread {
    store4(x.at(batch, head, token, dim), 1, width - dim, values);
  }

  // This member's share of the product of its row of `x` with the row of `y` in batch element `y_batch`.
  template <class Element>
  UA_INLINE float dot(View<const Element> x, View<const Element> y, int y_batch, int width) const thread {
    float4 products = 0.0f;
    for (int dim = 4 * member; dim < width; dim += 4 * kTeamLanes) {
      products = fma(load(x, dim, width), in_batch(y_batch).load(y, dim, width), products);
    }
    return sum_of(products);
  }

  static UA_INLINE float sum(float share) {
    UA_UNROLL for (int distance = 1; distance < kTeamLanes; distance *= 2) {
      share += simd_shuffle_xor(share, ushort(distance));
    }
    return share;
  }
};

}  // namespace ua
