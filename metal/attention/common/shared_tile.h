// A tile of kTileColumns tokens in threadgroup memory, laid out as in device memory and padded with zeros.
#pragma once

#include "attention/common/tokens.h"

namespace ua {

constant constexpr int kTokenThreads = kThreads / kTileColumns;  // that copy one token

constexpr int row_quads(int dim) { return quads_per_lane(dim) * kQuadStep / 4; }

// 16 bytes between rows spread the eight rows that a SIMD group reads together over the memory's banks.
constexpr int pitch_quads(int dim) { return row_quads(dim) + 16 / int(sizeof(Quad)); }

// In quads. A lane finds one address and adds constant offsets to it: addresses worked out apart each keep a register.
template <int Dim>
UA_INLINE int tile_offset(int token, int dim) {
  return token * pitch_quads(Dim) + (dim >> 2);
}

template <int Dim>
UA_INLINE void copy_token(threadgroup Quad* row, Token<Dim> token, int member) {
  constexpr int kWidth = 4 * row_quads(Dim), kStep = 4 * kTokenThreads;
  const int first = 4 * member;
  const device T* source = token.data + first * token.stride;  // one address serves both loops
  threadgroup Quad* target = row + member;
  if (token.is_contiguous()) {
    UA_UNROLL for (int step = 0; step < kWidth; step += kStep) {
      if (step + kStep <= Dim || first + step < Dim) target[step / 4] = load_quad(source + step);
      else if (first + step < kWidth) target[step / 4] = Quad(T(0.0f));
    }
  } else {
    UA_ROLLED for (int n = 0; n < (kWidth + kStep - 1) / kStep * 4; ++n) {
      const int step = n / 4 * kStep + n % 4;
      const T value = token.exists && first + step < Dim ? source[step * token.stride] : T(0.0f);
      if (first + step < kWidth) ((threadgroup T*)target)[step] = value;
    }
  }
}

template <int Dim, class Quantized>
UA_INLINE void copy_token(threadgroup Quad* row, Quantized token, int member) {
  for (int dim = member * kRunElements; dim < 4 * row_quads(Dim); dim += kTokenThreads * kRunElements) {
    const Run values = token.run(dim);
    UA_UNROLL for (int i = 0; i < kRunElements / 4; ++i) row[dim / 4 + i] = values.at[i];
  }
}

// All threads copy, each within one token so that it keeps one address. The caller puts a barrier on either side.
template <int Dim, class Source>
UA_INLINE void copy_tile(threadgroup Quad* quads, Source tokens, Thread t) {
  const int row = t.index / kTokenThreads;
  copy_token<Dim>(quads + tile_offset<Dim>(row, 0), tokens.token(row), t.index % kTokenThreads);
}

}  // namespace ua
