// Reads the tokens of a strided [B, H, T, D] array. Whatever lies past the last token or the head dim reads as zero.
#pragma once

#include "attention/common/fragment.h"

namespace ua {

UA_INLINE float4 load_quad(const device float* p) { return load4(p); }
UA_INLINE half4 load_quad(const device half* p) { return half4(*(const device packed_half4*)p); }
UA_INLINE bfloat4 load_quad(const device bfloat* p) { return bfloat4(*(const device packed_bfloat4*)p); }

template <int Dim>
struct Token {
  const device T* data;
  long stride;
  bool exists;

  UA_INLINE Quad quad(int dim) const thread {
    const device T* p = data + dim * stride;
    if (exists && dim + 4 <= Dim && stride == 1) return load_quad(p);
    Quad values;
    UA_UNROLL for (int i = 0; i < 4; ++i) values[i] = exists && dim + i < Dim ? p[i * stride] : T(0.0f);
    return values;
  }

  // Whether `load_quad`, which checks nothing, may be used for every quad below Dim.
  UA_INLINE bool is_contiguous() const thread { return Dim % 4 == 0 && stride == 1 && exists; }
};

// A quantized token also gives several quads at once, which share the reads of its words and scales.
constant constexpr int kRunElements = 16;

struct Run {
  Quad at[kRunElements / 4];
};

// Consecutive tokens of one head.
template <int Dim>
struct Tokens {
  using Item = Token<Dim>;

  const device T* data;
  TokenOffset pitch;  // 32 bits where the host knows that a head's tokens lie that close together
  long stride;
  int count;

  static UA_INLINE Tokens of(View<const T> x, int batch, int head, int first, int count) {
    return {x.at(batch, head, first), TokenOffset(x.strides[2]), kUnitStrides ? 1 : x.strides[3], count};
  }

  UA_INLINE Tokens from(int first) const thread { return {data + first * pitch, pitch, stride, count - first}; }
  UA_INLINE Item token(int index) const thread { return {data + index * pitch, stride, index < count}; }
};

}  // namespace ua
