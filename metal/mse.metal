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
  float2 sums[kThreads / kLanes];
};

// A sum can overflow where the mean does not. So each sum has a second beside it, of errors multiplied by this.
constant constexpr float kShrink = 1.0f / 4294967296.0f;

// Sums the squared errors, or without kHasTarget the pairs of sums that an earlier launch left in `pred`.
template <class Args>
UA_INLINE void mse_sum(const thread Args& args, Thread t, threadgroup Shared& shared) {
  float4 sums = 0.0f, shrunk_sums = 0.0f;
  for (int vector = 0; vector < kVectors && start_of(t, vector) < args.count; ++vector) {
    const long start = start_of(t, vector);
    const float4 pred = load_at(args.pred, start, args.count);
    if (kHasTarget) {
      const float4 error = pred - load_at(args.target, start, args.count), shrunk = error * kShrink;
      sums += error * error;
      shrunk_sums += shrunk * shrunk;
    } else {
      sums += pred;
      shrunk_sums += load_at(args.shrunk_sums, start, args.count);
    }
  }
  const Team everyone = {1, kThreads};
  const float2 total = everyone.reduce<Sum>(float2(sum_of(sums), sum_of(shrunk_sums)), t, shared.sums);
  if (t.index != 0) return;
  const float regrown = precise::divide(total.y, args.divisor) * (1.0f / (kShrink * kShrink));
  *args.result.at(t.group.y) = isinf(total.x) ? regrown : precise::divide(total.x, args.divisor);
  if (!kIsLastLevel) *args.shrunk_result.at(t.group.y) = total.y;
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
