// Mean squared error: a reduced loss, an elementwise loss, and the gradient of either.
//
// A threadgroup owns kThreads * kVectors consecutive vectors, which its threads take in turn. `mse_sum` leaves one sum
// for each threadgroup, and is launched again on those until one is left: a tree in a fixed order, without atomics.
// Threadgroup memory holds the SIMD groups' sums, behind one barrier.

#include "core/reduce.h"
#include "core/vector.h"

namespace ua {

UA_INLINE long start_of(Thread t, int vector) {
  return ((long(t.group.y) * kVectors + vector) * kThreads + t.index) * 4;
}

template <class Element>
UA_INLINE float4 load_at(View<const Element> array, long start, long count) {
  return load4(array.at(start), array.strides[0], count - start, 0.0f);
}

struct Shared {
  float sums[kThreads / kLanes];
};

// Sums the squared errors, or without kHasTarget the sums that an earlier launch left in `pred`.
template <class Args>
UA_INLINE void mse_sum(const thread Args& args, Thread t, threadgroup Shared& shared) {
  float4 sums = 0.0f;
  for (int vector = 0; vector < kVectors && start_of(t, vector) < args.count; ++vector) {
    const float4 pred = load_at(args.pred, start_of(t, vector), args.count);
    if (kHasTarget) {
      const float4 error = pred - load_at(args.target, start_of(t, vector), args.count);
      sums += error * error;
    } else {
      sums += pred;
    }
  }
  const Team everyone = {1, kThreads};
  const float sum = everyone.reduce<Sum>(sum_of(sums), t, shared.sums);
  if (t.index == 0) *args.result.at(t.group.y) = precise::divide(sum, args.divisor);
}

// Writes the squared errors, or with kBackward their gradient. A reduced loss has just one `dloss`.
template <class Args>
UA_INLINE void mse_elementwise(const thread Args& args, Thread t) {
  for (int vector = 0; vector < kVectors && start_of(t, vector) < args.count; ++vector) {
    const long start = start_of(t, vector);
    const float4 error = load_at(args.pred, start, args.count) - load_at(args.target, start, args.count);
    float4 result = error * error;
    if (kBackward) {
      const float4 dloss = args.is_reduced ? float4(float(*args.dloss.data)) : load_at(args.dloss, start, args.count);
      result = error * args.scale * dloss * 2.0f;  // in this order, a huge or tiny dloss stays in range
    }
    store4(args.result.at(start), args.result.strides[0], args.count - start, result);
  }
}

}  // namespace ua
