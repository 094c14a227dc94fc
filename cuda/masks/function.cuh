// The caller's mask function. The host generates its fields, which are the function's numbers and the arrays that it
// reads, and its statements (mask_building/function.py). Each method has all statements, and the compiler drops those
// that it does not need.
#pragma once
#include "masks/bounds.cuh"

// A float whose products are never fused with a sum, so that a comparison falls as it does in an array library.
struct Real {
  float value;

  INLINE Real(float x) : value(x) {}
  INLINE operator float() const { return value; }
  INLINE Real operator-() const { return -value; }
  INLINE Real operator*(Real other) const { return __fmul_rn(value, other.value); }
};

// The values that depend on only the query, or only the key, and that the rest of the function uses.
template <int COUNT> struct Terms { int at[COUNT]; };

struct MaskFunction {
  MASK_FUNCTION_FIELDS

  INLINE bool operator()(int b, int h, int i, int j) const {
    MASK_STATEMENTS
    return MASK_RESULT;
  }

  template <bool OF_KEY> INLINE auto terms(int b, int h, int token) const {
    const int i = token, j = token;
    MASK_STATEMENTS
    if constexpr (OF_KEY) return Terms<KEY_TERMS>{MASK_KEY_TERMS};
    else return Terms<QUERY_TERMS>{MASK_QUERY_TERMS};
  }

  // Of the result in a block, from those of its queries' and keys' terms.
  INLINE Bounds result_bounds(int b, int h, const Bounds* of_queries, const Bounds* of_keys) const {
    using namespace bounds;
    const int i = 0, j = 0;
    MASK_STATEMENTS
    MASK_BOUNDS
  }
};
