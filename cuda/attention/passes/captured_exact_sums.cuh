// Sums into the float32 gradient of an array that `score_mod` reads, in one walk over the scores.
//
// Any score may add to any element, so the additions are atomic. They are exact, so their order does not matter: an
// element's sum is a fixed-point number over the whole range of float32, in limbs of 24 bits. A term falls into two
// neighbouring limbs. Each is kept in 64 bits, so no carry is needed before 2^39 additions.
#pragma once
#include "core/threads.cuh"

struct ExactSums {
  static constexpr int LIMB_BITS = 24, LIMBS = 12, GROUP = 16;  // a group's elements lie side by side in each limb

  u64* words;  // zeros: [GROUP] of which the first tells of a term that is not finite, then [groups, LIMBS, GROUP]

  INLINE u64& limb(u32 offset, u32 n) const { return words[(1 + offset / GROUP * LIMBS + n) * GROUP + offset % GROUP]; }

  // A term is `mantissa` times 2^(exponent - 150).
  INLINE void add(int offset, float term) const {
    const u32 bits = __float_as_uint(term), field = bits >> 23 & 0xff, exponent = max(field, 1u);
    const int magnitude = (bits & 0x7fffff) | (field ? 0x800000 : 0), mantissa = term < 0 ? -magnitude : magnitude;
    const u32 shift = exponent % LIMB_BITS;
    u64* low = &limb(offset, exponent / LIMB_BITS);
    add_to(low, u32(mantissa) << shift & (1 << LIMB_BITS) - 1);
    add_to(low + GROUP, mantissa >> LIMB_BITS - shift);
    if (field == 0xff) words[0] = 1;
  }

  // One term that is not finite makes all of the gradient NaN.
  INLINE float total(int offset) const {
    double sum = 0, unit = 0x1p-150;
    UNROLL for (int n = 0; n < LIMBS; ++n, unit *= 1 << LIMB_BITS) sum += i64(limb(offset, n)) * unit;
    return words[0] ? INF - INF : sum;
  }

 private:
  static INLINE void add_to(u64* limb, i64 x) {
    asm volatile("red.global.add.u64 [%0], %1;" ::"l"(__cvta_generic_to_global(limb)), "l"(x));
  }
};

// A thread's latest terms for one element, which are held back and go out as one addition.
struct HeldTerms {
  int offset = 0;
  float sum = 0;
};

struct ExactAdder {
  ExactSums sums;
  HeldTerms& held;

  INLINE void add(int to, float term) const {
    if (term == 0) return;
    if (to != held.offset) flush(), held.offset = to;
    held.sum += term;
  }

  INLINE void flush() const {
    if (held.sum != 0) sums.add(held.offset, held.sum);
    held.sum = 0;
  }

  // By the whole warp, whose lanes often end on the same element.
  INLINE void finish() const {
    const bool joins = held.offset == reduce_lanes(held.offset, Max());
    const float together = reduce_lanes(joins ? held.sum : 0, Sum());
    const int first = __ffs(__ballot_sync(ALL_LANES, joins)) - 1;
    if (joins) held.sum = lane_index() == first ? together : 0;
    flush();
  }
};

KERNEL __launch_bounds__(256) round_exact_sums(u64* words, int size, float* gradient) {
  const int offset = blockIdx.x * 256 + threadIdx.x;
  if (offset < size) gradient[offset] = ExactSums{words}.total(offset);
}
