// Sums into the gradient of an array that `score_mod` reads, in less memory than captured_exact_sums.cuh takes.
//
// Any score may add to any element, so the additions are atomic. They are of integers, whose sum does not depend on the
// order. A kernel therefore runs twice: first to find how large and how many the terms are, which fixes the integers'
// unit, and then to add them.
#pragma once

struct FixedPointSums {
  FIXED_POINT_SUMS_FIELDS

  // The bits of the largest term as a double, which compare as it does, NaN last; and the number of terms.
  INLINE u64& largest() const { return totals[size]; }
  INLINE u64& terms() const { return totals[size + 1]; }

  // Terms are multiplied by two to this power. No sum of them then passes 2^62.
  INLINE int exponent() const { return min(62 + 1022 - int(largest() >> 52) - (64 - __clzll(terms())), 1000); }
};

INLINE double two_to(int exponent) { return __longlong_as_double(i64(1023 + exponent) << 52); }

// What a thread has met so far. Terms for the same element are held back, and go out as one addition.
struct Adder {
  const FixedPointSums& sums;
  bool measures;
  double factor = measures ? 0 : two_to(sums.exponent());
  int offset = 0;
  u64 held = 0, terms = 0;  // the largest term instead of the sum, if it `measures`

  INLINE void add(int to, Wide term) {
    if (term == 0) return;
    if (measures) return held = max(held, u64(__double_as_longlong(abs(double(term))))), void(++terms);
    if (to != offset) flush(), offset = to;
    held += __double2ll_rn(term * factor);
  }

  INLINE void flush() {
    if (held) atomicAdd(sums.totals + offset, held);
    held = 0;
  }

  // By the whole warp.
  INLINE void finish() {
    if (!measures) return flush();
    held = reduce_lanes(held, Max()), terms = reduce_lanes(terms, Sum());
    if (lane_index() == 0 && terms) atomicMax(&sums.largest(), held), atomicAdd(&sums.terms(), terms);
  }
};

// One term that is not finite leaves no unit for the others, and makes all of the gradient NaN.
KERNEL __launch_bounds__(THREADS) finish_gradient(const __grid_constant__ FixedPointSums sums, Wide* gradient) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  const double zero_or_nan = 0 * __longlong_as_double(sums.largest());
  if (index < sums.size) gradient[index] = i64(sums.totals[index]) * two_to(-sums.exponent()) + zero_or_nan;
}
