// Operands for the 16-bit tensor cores, from 16-bit elements and from float32 ones.
//
// A float32 operand is SPLIT: divided by a power of two, its `unit`, it becomes the sum of a high and a low float16
// part, and three products of parts give one product with 22 bits. A 16-bit operand has one part and a unit of 1.
#pragma once
#include "attention/blocks.cuh"
#include "attention/head_notes.cuh"
#include "core/mma.cuh"

constexpr bool SPLIT = SAME<Element, float>;
constexpr int PARTS = SPLIT ? 2 : 1;
using Half = Choose<SPLIT, f16, Element>;

// The unit that brings `largest` to between 2^14 and 2^15, near the top of float16's range. It and its inverse are
// normal.
INLINE float unit_for(float largest) { return __int_as_float(max((__float_as_int(largest) >> 23) - 14, 1) << 23); }
INLINE float inverse_of(float unit) { return __int_as_float((254 << 23) - __float_as_int(unit)); }

// The larger in magnitude, among finite numbers: an infinity or NaN then spoils only the sums that it is in.
INLINE float larger_finite(float largest, float x) { return max(largest, abs(x) < INF ? abs(x) : 0); }

// The parts of two neighbouring elements, which have been divided by their unit.
struct PairOfParts {
  u32 part[2];

  static INLINE PairOfParts of(float first, float second) {
    const u32 high = pack<Half>(first, second);
    const float2 rounded = unpack<Half>(high);
    return {high, pack<Half>(first - rounded.x, second - rounded.y)};
  }
};

// N columns of 16 rows, in registers.
template <int N> struct Operand {
  HalfSlab<N> part[PARTS];

  static INLINE Operand of(const Slab<N>& slab, float unit) { return of(slab, {unit, unit}); }

  // With a unit for each of the lane's rows.
  static INLINE Operand of(const Slab<N>& slab, const float (&units)[2]) {
    Operand operand;
    UNROLL for (int r = 0; r < N / 4; ++r) {
      const float factor = SPLIT ? inverse_of(units[slab.half_of(2 * r)]) : 1;
      const auto pair = PairOfParts::of(slab.at[2 * r] * factor, slab.at[2 * r + 1] * factor);
      UNROLL for (int n = 0; n < PARTS; ++n) operand.part[n].at[r] = pair.part[n];
    }
    return operand;
  }

  INLINE Operand<16> piece(int column) const {
    Operand<16> piece;
    UNROLL for (int n = 0; n < PARTS; ++n) piece.part[n] = piece_of(part[n], column);
    return piece;
  }
};

// A warp's share of a product's result: so many slabs, each of so many pieces.
struct ShareShape { int slabs, pieces; };

// What split.cu makes of q, k, v or dout. A row of `parts` is all high parts and then all low ones. Each token has its
// unit, which is the same throughout each SPLIT_TOKENS tokens of a sequence, but negated for a row of zeros.
constexpr int SPLIT_TOKENS = 128;
struct Input {
  Strided<Half> parts;
  Strided<float> units;

  INLINE float query_unit(const Sequence& sequence, int head, int i) const {
    return SPLIT ? abs(*sequence.query_row(units, head, i)) : 1;
  }
  INLINE float key_unit(const Sequence& sequence, int head, int j) const {
    return SPLIT ? abs(*sequence.key_row(units, head, j)) : 1;
  }
};

struct Inputs {
  Input q, k, v, dout;

  // Arrays of 16-bit elements are their own only part.
  template <class P> INLINE Inputs or_own(const P& p) const {
    if constexpr (SPLIT) return *this;
    else return {{p.q}, {p.k}, {p.v}, {p.dout}};
  }
};

// Of each part of a row, padded with zeros. Beyond 32 they fill whole panels of Hopper's tiles.
constexpr int part_columns(int dim) { return dim <= 32 ? ceil_div(dim, 8) * 8 : ceil_div(dim, 64) * 64; }
