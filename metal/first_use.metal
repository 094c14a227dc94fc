// Tries what attention's kernels assume and Metal leaves unspecified. Each thread writes whether it holds for its lane.
//
// One threadgroup, with no threadgroup memory and no barrier. All numbers are small integers, which every type holds
// exactly. `args.one` keeps the compiler from working the answers out.

#include "attention/simdgroup/matrix_tile.h"

namespace ua {

// A SIMD group is 32 consecutive threads, in order.
UA_INLINE bool lanes_are_in_order(Thread t, int one) {
  const int sum = simd_sum(t.lane * one), neighbour = simd_shuffle_xor(t.index * one, ushort(9));
  return t.lane == t.index % kLanes && t.simdgroup == t.index / kLanes && sum == kLanes * (kLanes - 1) / 2 &&
         neighbour == (t.index ^ 9);
}

// Three matrices, each of 64 different elements.
UA_INLINE float element(int matrix, int row, int column) {
  return float(((8 * row + column) * (6 * matrix + 5) & 63) - 32);
}

// Whether a lane gives and gets the elements that `Lane` says.
template <class A, class B>
UA_INLINE bool multiplies(Lane lane, int one) {
  const int row = lane.row % 8 * one, left = lane.column, right = left + 1;
  float2 expected = float2(element(2, row, left), element(2, row, right));
  const float2 found = multiply_accumulate<A, B>(A(element(0, row, left)), A(element(0, row, right)),
                                                 B(element(1, row, left)), B(element(1, row, right)), expected);
  for (int k = 0; k < 8; ++k) expected += element(0, row, k) * float2(element(1, k, left), element(1, k, right));
  return found.x == expected.x && found.y == expected.y;
}

template <class Args>
UA_INLINE void check_lanes(const thread Args& args, Thread t) {
  *args.holds.at(t.index) = int(lanes_are_in_order(t, args.one));
}

// With each pair of types that the kernels multiply. No lane may skip a product, so none is behind a `&&`.
template <class Args>
UA_INLINE void check_matrices(const thread Args& args, Thread t) {
  const Lane lane = Lane::of(t);
  int holds = int(lanes_are_in_order(t, args.one));
  holds &= int(multiplies<float, float>(lane, args.one));
  holds &= int(multiplies<half, half>(lane, args.one));
  holds &= int(multiplies<float, half>(lane, args.one));
  holds &= int(multiplies<bfloat, bfloat>(lane, args.one));
  holds &= int(multiplies<float, bfloat>(lane, args.one));
  *args.holds.at(t.index) = holds;
}

}  // namespace ua
