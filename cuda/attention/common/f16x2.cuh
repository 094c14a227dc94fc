// Operands for the 16-bit tensor cores, from 16-bit elements and from float32 ones.
//
// float32 runs as f16x2: divided by a power of two, its `descale`, a number becomes the sum of a high and a low float16
// part, and three products of parts give one product with 22 bits. A 16-bit operand has one part and a descale of 1.
#pragma once
#include "attention/common/head_notes.cuh"
#include "attention/common/kv_source.cuh"
#include "core/mma.cuh"
#include "core/threads.cuh"

constexpr bool F16X2 = SAME<Element, float>;
constexpr int PARTS = F16X2 ? 2 : 1;
using Half = Choose<sizeof(Element) == 2, Element, f16>;

// The descale that brings `largest` to between 2^14 and 2^15, near the top of float16's range. It and its inverse are
// normal.
INLINE float descale_for(float largest) { return __int_as_float(max((__float_as_int(largest) >> 23) - 14, 1) << 23); }
INLINE float inverse_of(float descale) { return __int_as_float((254 << 23) - __float_as_int(descale)); }

// The larger in magnitude, among finite numbers: an infinity or NaN then spoils only the sums that it is in.
INLINE float larger_finite(float largest, float x) { return max(largest, abs(x) < INF ? abs(x) : 0); }

// The parts of two neighbouring elements, which have been divided by their descale.
struct PairOfParts {
  u32 part[2];

  static INLINE PairOfParts of(float first, float second) {
    const u32 high = pack<Half>(first, second);
    const float2 rounded = unpack<Half>(high);
    return {high, pack<Half>(first - rounded.x, second - rounded.y)};
  }
};

// One for each of the lane's two rows.
template <int N> INLINE void find_row_descales(float (&descales)[2], const Fragment<N>& fragment) {
  descales[0] = descales[1] = 0;
  UNROLL for (int e = 0; e < fragment.SIZE; ++e)
    descales[fragment.half_of(e)] = max(descales[fragment.half_of(e)], abs(fragment.at[e]));
  UNROLL for (float& largest : descales) largest = descale_for(reduce_lanes<4>(largest, Max()));
}

// N columns of 16 rows, in registers.
template <int N> struct Operand {
  HalfFragment<N> part[PARTS];

  static INLINE Operand of(const Fragment<N>& fragment, float descale) { return of(fragment, {descale, descale}); }

  // With a descale for each of the lane's rows.
  static INLINE Operand of(const Fragment<N>& fragment, const float (&descales)[2]) {
    Operand operand;
    UNROLL for (int r = 0; r < N / 4; ++r) {
      const float factor = F16X2 ? inverse_of(descales[fragment.half_of(2 * r)]) : 1;
      const auto pair = PairOfParts::of(fragment.at[2 * r] * factor, fragment.at[2 * r + 1] * factor);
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

// A warp's share of a product's result: so many fragments, each of so many pieces.
struct ShareShape { int fragments, pieces; };

// A token's descale, which is the same throughout each SCALE_TOKENS tokens of a sequence. As it is a positive power of
// two, its sign can say that the token's row is all zeros, and its last bit that one of those tokens' is.
constexpr int SCALE_TOKENS = 128;
struct TokenNote {
  u32 bits;

  static INLINE TokenNote of(float descale, bool is_zero, bool is_near_zeros) {
    return {__float_as_uint(descale) | u32(is_zero) << 31 | is_near_zeros};
  }
  INLINE float descale() const { return __uint_as_float(bits & 0x7f800000); }
  INLINE bool is_zero() const { return bits >> 31; }
  INLINE bool is_near_zeros() const { return bits & 1; }
};

// What passes/to_f16x2.cu makes of q, k, v or dout. A row of `parts` is all high parts and then all low ones.
struct F16x2Array { F16X2_ARRAY_FIELDS };
struct F16x2Inputs { F16X2_INPUTS_FIELDS };

struct F16x2KvSource {
  const F16x2Inputs& in;
  const Sequence& sequence;
  int head;
  i64 first_note = sequence.key_row(in.k.descales, head, 0) - in.k.descales.data;

  INLINE Rows<Half> keys(int j) const { return key_rows(sequence, in.k.parts, head, j); }
  INLINE Rows<Half> values(int j) const { return key_rows(sequence, in.v.parts, head, j); }
  INLINE float key_descale(int j) const { return in.k.descales.data[first_note + j].descale(); }
  INLINE float value_descale(int j) const { return value_note(j).descale(); }
  INLINE TokenNote value_note(int j) const { return in.v.descales.data[first_note + j]; }
};

// The KV source of a kernel that takes 16-bit elements and float32 alike.
template <class Inputs>
INLINE auto operand_source(const Params& p, const Inputs& in, const Sequence& sequence, int head) {
  if constexpr (F16X2) return F16x2KvSource{in, sequence, head};
  else return KvSource{p, sequence, head};
}

// q or dout for such a kernel: the caller's array, or what the pass made of it.
struct QueryOperand {
  const Strided<Element>& own;
  const F16x2Array& f16x2;

  INLINE Rows<Half> rows(const Sequence& sequence, int head, int i) const {
    return query_rows(sequence, F16X2 ? f16x2.parts : reinterpret_cast<const Strided<Half>&>(own), head, i);
  }
  INLINE float descale(const Sequence& sequence, int head, int i) const {
    return F16X2 ? sequence.query_row(f16x2.descales, head, i)->descale() : 1;
  }
};

// Of each part of a row, padded with zeros. Beyond 32 they fill whole panels of Hopper's tiles.
constexpr int part_columns(int dim) { return dim <= 32 ? ceil_div(dim, 8) * 8 : ceil_div(dim, 64) * 64; }
