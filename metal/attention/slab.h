// Who holds what in the kernels that walk over tiles of scores.
//
// A threadgroup owns kTileRows rows (queries, or keys in the dK/dV kernel) and meets the other side kTileColumns at a
// time. A SIMD group holds a slab of the rows: 8 on the matrix path, 1 on the plain one. Each lane works on a single
// row, of which it holds some scores and some quads: runs of four elements along the head dim.
// When a slab's rows would not fit in one SIMD group's registers, kParts SIMD groups share their head dim.
#pragma once

#include "core/vector.h"

namespace ua {

using Quad = vec<T, 4>;

constant constexpr int kSlabRows = kMatrix ? 8 : 1;
constant constexpr int kRowLanes = kLanes / kSlabRows;
constant constexpr int kSimdgroups = kTileRows / kSlabRows * kParts;
constant constexpr int kThreads = kSimdgroups * kLanes;
constant constexpr int kScores = kTileColumns / kRowLanes;  // of a lane, in one tile
constant constexpr int kQuadStep = 4 * kRowLanes * kParts;  // from one of a lane's quads to its next

constexpr int quads_per_lane(int dim) { return (dim + kQuadStep - 1) / kQuadStep; }

// A lane's place in its threadgroup's tile.
struct Seat {
  int row;
  int column;  // of its first score
  int dim;     // where its first quad starts

  // Lane bits 1, 2 and 4 give the row of a lane's two elements in an 8 x 8 matrix, and bits 0 and 3 their columns.
  // Metal leaves that unspecified; MLX's kernels rely on the same order.
  static UA_INLINE Seat of(Thread t) {
    if (!kMatrix) return {t.simdgroup, t.lane, 4 * t.lane};
    const int row = ((t.lane >> 1) & 3) | ((t.lane >> 2) & 4);
    const int column = ((t.lane & 1) << 1) | ((t.lane >> 1) & 4);
    return {t.simdgroup / kParts * kSlabRows + row, column, t.simdgroup % kParts * 16 + 2 * column};
  }

  // One lane of each row does.
  UA_INLINE bool leads_row() const thread { return dim == 0; }
};

UA_INLINE float row_max(float x) {
  if (!kMatrix) return simd_max(x);
  x = max(x, simd_shuffle_xor(x, ushort(1)));
  return max(x, simd_shuffle_xor(x, ushort(8)));
}

UA_INLINE float row_sum(float x) {
  if (!kMatrix) return simd_sum(x);
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
}

struct Scores {
  float at[kScores];

  // Counted from the lane's first score.
  static UA_INLINE int column_of(int e) { return e / 2 * 8 + e % 2; }
};

UA_INLINE float4 load_quad(const device float* p) { return load4(p); }
UA_INLINE half4 load_quad(const device half* p) { return half4(*(const device packed_half4*)p); }
UA_INLINE bfloat4 load_quad(const device bfloat* p) { return bfloat4(*(const device packed_bfloat4*)p); }

// Consecutive tokens of one head, in device memory. Whatever lies past `count` rows or Dim elements reads as zero.
template <int Dim>
struct Rows {
  const device T* data;
  long pitch, stride;
  int count;

  static UA_INLINE Rows of(View<const T> x, int batch, int head, int first, int count) {
    return {x.at(batch, head, first), x.strides[2], x.strides[3], count};
  }

  UA_INLINE Rows from(int row) const thread { return {data + row * pitch, pitch, stride, count - row}; }

  UA_INLINE Quad quad(int row, int dim) const thread {
    const device T* p = data + row * pitch + dim * stride;
    if (row < count && dim + 4 <= Dim && stride == 1) return load_quad(p);
    Quad values;
    UA_UNROLL for (int i = 0; i < 4; ++i) values[i] = row < count && dim + i < Dim ? p[i * stride] : T(0.0f);
    return values;
  }
};

// A lane's share of a row of q, k, v or dout, which stays in registers.
template <int Dim>
struct Operand {
  Quad at[quads_per_lane(Dim)];

  static UA_INLINE Operand load(Rows<Dim> rows, int row, Seat seat) {
    Operand operand;
    UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) operand.at[c] = rows.quad(row, seat.dim + c * kQuadStep);
    return operand;
  }
};

// A lane's share of a row of out, dq, dk or dv.
template <int Dim>
struct Accumulator {
  float4 at[quads_per_lane(Dim)];

  // A factor of 0 gives zeros, even where a weight of 0 has met a NaN.
  template <class Element>
  UA_INLINE void store(device Element* row, float factor, Seat seat) const thread {
    UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) {
      const int dim = seat.dim + c * kQuadStep;
      store4(row + dim, 1, Dim - dim, factor == 0.0f ? float4(0.0f) : at[c] * factor);
    }
  }
};

}  // namespace ua
