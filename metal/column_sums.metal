// The sum of each column of [rows, columns], in a fixed order.
//
// A threadgroup owns kColumns neighbouring columns, and its threads take turns down the rows. Threadgroup memory holds
// the SIMD groups' sums, behind one barrier.

#include "core/reduce.h"
#include "core/vector.h"

namespace ua {

struct Shared {
  float partials[kThreads / kLanes * kColumns];
};

UA_INLINE void column_sums(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Team team = {kColumns, kThreads / kColumns};
  const int column = int(t.group.x) * kColumns + t.index % kColumns;
  float sum = 0.0f;
  if (column < args.columns) {
    for (long row = t.index / kColumns; row < args.rows; row += team.depth) sum += args.x[row * args.columns + column];
  }
  sum = team.reduce<Sum>(sum, t, shared.partials);
  if (t.index < kColumns && column < args.columns) store4(args.sums.at(column), 1, 1, float4(sum));
}

}  // namespace ua
