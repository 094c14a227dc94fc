// Adds up what backward_dbias.metal left apart: the stripes, and a tile's rows or columns where the bias has only one.
//
// A SIMD group, which is the whole threadgroup, owns one element of dbias. Its lanes take the terms in turn.
// There is no threadgroup memory and no barrier.

#include "core/kernel.h"

namespace ua {

UA_INLINE void attention_sum_dbias(const thread Arguments& args, Thread t) {
  const int key = int(t.group.x), query = int(t.group.y);
  const int head = int(t.group.z) % args.bias_heads, batch = int(t.group.z) / args.bias_heads;
  const int per_stripe = args.summed_rows * args.summed_columns;
  float sum = 0.0f;
  for (int term = t.lane; term < args.stripes * per_stripe; term += kLanes) {
    const int row = query + term % per_stripe / args.summed_columns, column = key + term % args.summed_columns;
    sum += *args.partials.at(term / per_stripe * args.bias_batch + batch, head, row, column);
  }
  sum = simd_sum(sum);
  if (t.lane == 0) *args.dbias.at(batch, head, query, key) = sum;
}

}  // namespace ua
