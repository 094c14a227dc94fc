// Where the kernels of this folder find their operands: in the caller's arrays if they multiply IN_TF32, and otherwise
// in what passes/to_f16x2.cu has made of those. Notes may be asked of tokens past the end of a sequence that has any.
#pragma once
#include "attention/common/f16x2.cuh"
#include "attention/decode/kv_source.cuh"

// From token number `token` of the whole array on. It is dense, so addresses within a step differ by constants.
template <int DIM> INLINE Rows<Half> rows_of_parts(const F16x2Array& array, i64 token, int count) {
  constexpr int STRIDE = 2 * part_columns(DIM);
  return {array.parts.data + token * STRIDE, STRIDE, count};
}

constexpr TokenNote UNSCALED{0x3f800000};

// A key's notes. Nothing looks at them until they are needed, so that no warp waits for their loads.
struct KeyNotes {
  TokenNote k = UNSCALED, v = UNSCALED;

  // 0 for a value that is zero, whose weight then has no say in the descale of its row. Beside such an attention sink,
  // the result is made of weights that are any number of times lighter.
  INLINE float weight_factor() const { return v.is_zero() ? 0 : v.descale(); }
};

struct Tf32Keys : GroupKvSource {
  INLINE KeyNotes notes(int) const { return {}; }
};

struct F16x2Keys : F16x2KvSource {
  INLINE auto keys(int j) const { return rows_of_parts<HEAD_DIM>(in.k, first_note + j, sequence.kv_len - j); }
  INLINE auto values(int j) const { return rows_of_parts<VALUE_DIM>(in.v, first_note + j, sequence.kv_len - j); }
  INLINE KeyNotes notes(int j) const {
    const i64 token = first_note + min(j, sequence.kv_len - 1);
    return {in.k.descales.data[token], in.v.descales.data[token]};
  }
};

INLINE auto kv_operands(const Params& p, const F16x2Inputs& in, const Sequence& sequence, int head) {
  if constexpr (IN_TF32) return Tf32Keys{{p, sequence, head}};
  else return F16x2Keys{{in, sequence, head}};
}

// q or dout.
template <int DIM> struct QueryOperands {
  const Params& p;
  const Sequence& sequence;
  QueryOperand operand;

  INLINE auto rows(int head, int i) const {
    if constexpr (IN_TF32) return query_rows(sequence, operand.own, head, i);
    else return rows_of_parts<DIM>(operand.f16x2, sequence.row_index(p, head, i), sequence.q_len - i);
  }
  INLINE TokenNote note(int head, int i) const {
    return IN_TF32 ? UNSCALED : operand.f16x2.descales.data[sequence.row_index(p, head, min(i, sequence.q_len - 1))];
  }
};
