// An operand or a tangent, once passes/to_f16x2.cu has converted it. Each has descales of its own, so a tangent may be
// of any size beside its value.
#pragma once
#include "attention/common/f16x2.cuh"

// Of one head, from some token on. Both arrays are dense.
template <int DIM> struct F16x2Rows {
  static constexpr int WIDTH = PARTS * part_columns(DIM);
  Rows<Half> parts;
  const TokenNote* notes;

  static INLINE F16x2Rows of(Half* parts, const TokenNote* notes, i64 first, int count) {
    return {{parts + first * WIDTH, WIDTH, count}, notes + first};
  }
};
