// The `TokenTile` that lies in threadgroup memory and multiplies on simdgroup_matrix.
//
// The order of a sum's terms is free, and so is the order of a result's columns. So 16 elements of the head dim make
// two 8 x 8 matrices in whichever way lets a lane read vectors, and a tile is stored once, as it lies in device memory,
// for both products.
#pragma once

#include "attention/common/rows_as_they_are.h"
#include "attention/common/shared_tile.h"

namespace ua {

constant constexpr int kMatrices = kTileColumns / 8;  // across a tile's tokens

// a * b + c for 8 x 8 matrices, of which each lane gives and gets two elements.
template <class A, class B>
UA_INLINE float2 multiply_accumulate(A a0, A a1, B b0, B b1, float2 c) {
  simdgroup_matrix<A, 8, 8> left;
  simdgroup_matrix<B, 8, 8> right;
  simdgroup_matrix<float, 8, 8> addend, sum;
  left.thread_elements()[0] = a0;
  left.thread_elements()[1] = a1;
  right.thread_elements()[0] = b0;
  right.thread_elements()[1] = b1;
  addend.thread_elements()[0] = c.x;
  addend.thread_elements()[1] = c.y;
  simdgroup_multiply_accumulate(sum, left, right, addend);
  return float2(sum.thread_elements()[0], sum.thread_elements()[1]);
}

// Of four terms, (0 + 2) + (1 + 3). It overwrites them.
template <int Count>
UA_INLINE float2 pairwise_sum(thread float2* terms) {
  UA_UNROLL for (int distance = Count / 2; distance > 0; distance /= 2) {
    UA_UNROLL for (int i = 0; i < distance; ++i) terms[i] += terms[i + distance];
  }
  return terms[0];
}

template <int Dim>
struct TileMemory {
  Quad quads[kTileColumns * pitch_quads(Dim)];
  float2 partial_scores[kDimSlices > 1 ? kThreads * kMatrices : 1];
};

template <int Dim, class Source>
struct TokenTile {
  using Pair = vec<T, 2>;

  threadgroup TileMemory<Dim>* memory;
  Thread t;

  UA_INLINE void load(Source tokens) thread { copy_tile<Dim>(memory->quads, tokens, t); }

  // With kDimSlices > 1 all threads must call it, once for each `load`.
  //
  // Its bits depend neither on the tiling nor on which factor is the row: the head dim is dealt to four sums, 16
  // elements at a time, and those are added by `pairwise_sum`. So every kernel finds the logits that lse was made of,
  // and dout·v - dout·out is exactly 0 where out is v.
  UA_INLINE Fragment dot(const thread Operand<Dim>& operand) const thread {
    constexpr int kChains = 4 / kDimSlices;
    const Lane lane = Lane::of(t);
    const int first_pair = t.simdgroup % kDimSlices * 8 + lane.row % 8;
    const threadgroup Pair* first = (const threadgroup Pair*)quad(lane.column, 0) + first_pair;
    float2 sums[kMatrices];
    UA_UNROLL for (int n = 0; n < kMatrices; ++n) {
      float2 chains[kChains] = {};
      UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) {
        if (c % 4 == 0) pace_loads();
        const Quad own = operand.at[c];
        const Pair even = first[2 * offset(8 * n, c * kQuadStep)], odd = first[2 * offset(8 * n + 1, c * kQuadStep)];
        const float2 sum = multiply_accumulate<T, T>(own[0], own[2], even[0], odd[0], chains[c % kChains]);
        chains[c % kChains] = multiply_accumulate<T, T>(own[1], own[3], even[1], odd[1], sum);
      }
      sums[n] = pairwise_sum<kChains>(chains);
    }
    if (kDimSlices > 1) add_slices(sums);
    Fragment scores;
    UA_UNROLL for (int e = 0; e < kScores; ++e) scores.at[e] = sums[e / 2][e % 2];
    return scores;
  }

  // In float32 a tile is summed apart and then added, which keeps the rounding error of a long row within tolerance.
  UA_INLINE void accumulate(thread Accumulator<Dim>& total, Fragment weights, float rescale = 1.0f) const thread {
    constexpr bool kApart = sizeof(T) == 4;
    const Lane lane = Lane::of(t);
    const threadgroup Quad* first = quad(lane.row % 8, lane.dim);
    UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) {
      pace_loads();
      const float4 start = kApart ? float4(0.0f) : total.at[c] * rescale;
      float2 low = start.xy, high = start.zw;
      UA_UNROLL for (int n = 0; n < kMatrices; ++n) {
        const Quad values = first[offset(8 * n, c * kQuadStep)];
        low = multiply_accumulate<float, T>(weights.at[2 * n], weights.at[2 * n + 1], values[0], values[1], low);
        high = multiply_accumulate<float, T>(weights.at[2 * n], weights.at[2 * n + 1], values[2], values[3], high);
      }
      total.at[c] = kApart ? fma(total.at[c], float4(rescale), float4(low, high)) : float4(low, high);
    }
  }

 private:
  static UA_INLINE int offset(int row, int dim) { return tile_offset<Dim>(row, dim); }
  UA_INLINE threadgroup Quad* quad(int row, int dim) const thread { return memory->quads + offset(row, dim); }

  // Each SIMD group that has a slice of these rows adds all slices in the same order, so all go on with the same bits.
  UA_INLINE void add_slices(thread float2* sums) const thread {
    UA_UNROLL for (int n = 0; n < kMatrices; ++n) memory->partial_scores[n * kThreads + t.index] = sums[n];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const threadgroup float2* slices = memory->partial_scores + t.simdgroup / kDimSlices * kDimSlices * kLanes + t.lane;
    UA_UNROLL for (int n = 0; n < kMatrices; ++n) {
      float2 terms[kDimSlices];
      UA_UNROLL for (int slice = 0; slice < kDimSlices; ++slice) terms[slice] = slices[n * kThreads + slice * kLanes];
      sums[n] = pairwise_sum<kDimSlices>(terms);
    }
  }
};

}  // namespace ua
