// The caller's mask function. The host generates its fields, which are the mask's lengths, the arrays that the
// function reads and its numbers, and its statements (mask_building/function.py).
#pragma once
#include "core/threads.cuh"
#include "masks/bounds.cuh"

// A float whose products are never fused with a sum, so that a comparison falls as it does in an array library.
struct Real {
  float value;

  INLINE Real(float x) : value(x) {}
  INLINE operator float() const { return value; }
  INLINE Real operator-() const { return -value; }
  INLINE Real operator*(Real other) const { return __fmul_rn(value, other.value); }
};

// The values that depend on only the query, or only the key, and that the rest of the function uses. A float is held as
// its bits.
template <int COUNT> struct Terms {
  int at[COUNT];

  INLINE Terms of_lane(int lane) const {
    Terms theirs;
    UNROLL for (int n = 0; n < COUNT; ++n) theirs.at[n] = __shfl_sync(ALL_LANES, at[n], lane);
    return theirs;
  }
};
using QueryTerms = Terms<QUERY_TERMS>;
using KeyTerms = Terms<KEY_TERMS>;

struct MaskFunction {
  MASK_FUNCTION_FIELDS

  INLINE QueryTerms query_terms(int b, int h, int i) const { MASK_QUERY_TERMS }
  INLINE KeyTerms key_terms(int b, int h, int j) const { MASK_KEY_TERMS }
  INLINE bool operator()(int b, int h, const int* query, const int* key) const { MASK_RESULT }

  // Of the result in a block, from those of its queries' and keys' terms.
  INLINE Bounds result_bounds(int b, int h, const Bounds* query, const Bounds* key) const {
    using namespace bounds;
    MASK_BOUNDS
  }
};
