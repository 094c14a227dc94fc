// Which lane holds what, in the kernels that walk over tiles of scores.
//
// A threadgroup owns kTileRows rows of the score matrix (queries, or keys in the dK/dV kernel) and visits its columns
// kTileColumns at a time. A SIMD group holds 16 of those rows on the tensor path, 8 on the matrix path and 1 on the
// plain path. Each lane works on a single row. It holds some of the row's scores, and some quads: groups of four
// elements along the head dim.
// Where the rows would not fit in one SIMD group's registers, kDimSlices SIMD groups each take a slice of the head dim.
#pragma once

#include "core/vector.h"

namespace ua {

using Quad = vec<T, 4>;

constant constexpr int kSimdgroupRows = kTensors ? 16 : kMatrix ? 8 : 1;
constant constexpr int kRowLanes = kLanes / kSimdgroupRows;
constant constexpr int kSimdgroups = kTileRows / kSimdgroupRows * kDimSlices;
constant constexpr int kThreads = kSimdgroups * kLanes;
constant constexpr int kScores = kTileColumns / kRowLanes;      // of a lane, in one tile
constant constexpr int kQuadStep = 4 * kRowLanes * kDimSlices;  // from one of a lane's quads to its next
constant constexpr int kQuadsAtOnce = kTensors ? 4 : 1;         // that a product fills

constexpr int quads_per_lane(int dim) { return ((dim - 1) / (kQuadsAtOnce * kQuadStep) + 1) * kQuadsAtOnce; }

// A lane's coordinates in its threadgroup's tile.
struct Lane {
  int row;
  int column;  // of its first score
  int dim;     // where its first quad starts

  // Lane bits 1, 2 and 4 give the row of a lane's two elements in an 8 x 8 matrix, and bits 0 and 3 their columns.
  // Metal leaves that unspecified; MLX's kernels rely on the same order. On the tensor path bit 3 is the row's too.
  static UA_INLINE Lane of(Thread t) {
    if (!kMatrix) return {t.simdgroup, t.lane, 4 * t.lane};
    const int row = ((t.lane >> 1) & 3) | ((t.lane >> 2) & 4);
    if (kTensors) return {t.simdgroup * kSimdgroupRows + row + (t.lane & 8), 4 * (t.lane & 1), 4 * (t.lane & 1)};
    const int column = ((t.lane & 1) << 1) | ((t.lane >> 1) & 4);
    return {t.simdgroup / kDimSlices * kSimdgroupRows + row, column, t.simdgroup % kDimSlices * 16 + 2 * column};
  }

  // True in one lane of each row.
  UA_INLINE bool leads_row() const thread { return dim == 0; }
};

template <class Value>
UA_INLINE Value max_over_row(Value x) {
  if (!kMatrix) return simd_max(x);
  x = max(x, simd_shuffle_xor(x, ushort(1)));
  return kTensors ? x : max(x, simd_shuffle_xor(x, ushort(8)));
}

UA_INLINE float sum_over_row(float x) {
  if (!kMatrix) return simd_sum(x);
  x += simd_shuffle_xor(x, ushort(1));
  return kTensors ? x : x + simd_shuffle_xor(x, ushort(8));
}

// The `x` of another lane of the row. As `other` runs up to kRowLanes, it is that of each in turn.
template <class Value>
UA_INLINE Value from_lane_of_row(Value x, int other) {
  return simd_shuffle_xor(x, ushort(kMatrix ? (other & 1) | (other & 2) << 2 : other));
}

// Keeps the compiler from starting all the loads of an unrolled loop at once, which would spill registers.
UA_INLINE void pace_loads() { simdgroup_barrier(mem_flags::mem_none); }

// A lane's share of a tile of scores, or of anything else that has a value for each score.
struct Fragment {
  float at[kScores];

  // Counted from the lane's first score.
  static UA_INLINE int column_of(int e) { return kTensors ? e / 4 * 8 + e % 4 : e / 2 * 8 + e % 2; }
};

// Where a fragment lies in a head's score matrix.
template <bool kKeysOnRows>
struct Place {
  int row, column;

  UA_INLINE int query(int e) const thread { return kKeysOnRows ? column + Fragment::column_of(e) : row; }
  UA_INLINE int key(int e) const thread { return kKeysOnRows ? row : column + Fragment::column_of(e); }
};
using QueriesByKeys = Place<false>;
using KeysByQueries = Place<true>;

// A lane's share of a row of q, k, v or dout, which stays in registers.
template <int Dim>
struct Operand {
  Quad at[quads_per_lane(Dim)];

  // From a `Token`, or from one that a `KvSource` gives.
  template <class Source>
  static UA_INLINE Operand load(Source token, Lane lane) {
    Operand operand;
    UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) operand.at[c] = token.quad(lane.dim + c * kQuadStep);
    return operand;
  }
};

// A lane's share of a row of out, dq, dk or dv.
template <int Dim>
struct Accumulator {
  float4 at[quads_per_lane(Dim)];

  // An `Operand` or another accumulator.
  template <class Row>
  UA_INLINE void add(Row row, float factor) thread {
    UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) at[c] = fma(float4(row.at[c]), float4(factor), at[c]);
  }

  UA_INLINE void scale(float factor) thread {
    UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) at[c] = scaled(c, factor);
  }

  template <class Element>
  UA_INLINE void store(device Element* row, float factor, Lane lane) const thread {
    UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) {
      const int dim = lane.dim + c * kQuadStep;
      store4(row + dim, 1, Dim - dim, scaled(c, factor));
    }
  }

  // A factor of 0 gives zeros, even where a weight of 0 has met a NaN. Adding 0 clears the sign of a zero, which
  // hidden values can choose.
  UA_INLINE float4 scaled(int c, float factor) const thread {
    return factor == 0.0f ? float4(0.0f) : fma(at[c], float4(factor), float4(0.0f));
  }
};

}  // namespace ua
