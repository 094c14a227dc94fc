// The `TokenTile` that lies in threadgroup memory and multiplies with Metal 4's tensor operations, which reach the
// neural accelerators of M5.
//
// A product takes 16 x 16 blocks. A lane holds four columns of two rows of a block, eight rows apart. Everywhere else
// it works on a single row, of which it holds two quads of a block. So it trades a quad with the lane that has the
// other row: scores on their way out of a product and weights on their way in, but operands and accumulators only once.
#pragma once

#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

#include "attention/common/shared_tile.h"

namespace ua {

// A lane's share of a 16 x 16 block: a quad of an upper row, and one of the row eight below.
template <class Element>
struct Block {
  vec<Element, 4> upper, lower;
};

// Where those quads lie. Metal leaves that unspecified; MLX's kernels for M5 rely on the same order.
struct BlockPlace {
  int row, column;

  static UA_INLINE BlockPlace of(Thread t) { return {Lane::of(t).row % 8, 4 * (t.lane & 1) + (t.lane & 8)}; }
};

// Adds `left` times two blocks to two blocks of sums. With kTransposed, it is the transpose of each that multiplies.
template <bool kTransposed, class A, class B>
UA_INLINE void multiply_blocks(Block<A> left, Block<B> first, Block<B> second, thread float4* sums) {
  using Descriptor = mpp::tensor_ops::matmul2d_descriptor;
  constexpr auto kProduct = Descriptor(16, 32, 16, false, kTransposed, true, Descriptor::mode::multiply_accumulate);
  mpp::tensor_ops::matmul2d<kProduct, execution_simdgroup> product;
  auto a = product.template get_left_input_cooperative_tensor<A, B, float>();
  auto b = product.template get_right_input_cooperative_tensor<A, B, float>();
  using Left = remove_addrspace_t<decltype(a)>;
  using Right = remove_addrspace_t<decltype(b)>;
  auto c = product.template get_destination_cooperative_tensor<Left, Right, float>();
  UA_UNROLL for (short i = 0; i < 4; ++i) {
    a[i] = left.upper[i];
    a[4 + i] = left.lower[i];
    b[i] = first.upper[i];
    b[4 + i] = first.lower[i];
    b[8 + i] = second.upper[i];
    b[12 + i] = second.lower[i];
  }
  UA_UNROLL for (short i = 0; i < 16; ++i) c[i] = sums[i / 4][i % 4];
  product.run(a, b, c);
  UA_UNROLL for (short i = 0; i < 16; ++i) sums[i / 4][i % 4] = c[i];
}

UA_INLINE float4 from_other_row(float4 x) { return simd_shuffle_xor(x, ushort(8)); }
UA_INLINE half4 from_other_row(half4 x) { return simd_shuffle_xor(x, ushort(8)); }
UA_INLINE bfloat4 from_other_row(bfloat4 x) { return as_type<bfloat4>(simd_shuffle_xor(as_type<uint2>(x), ushort(8))); }

// Turns each two quads of the lane's own row into its share of their block, or back. All lanes must call it.
template <int Count, class Four>
UA_INLINE void trade(thread Four* quads, Lane lane) {
  const bool is_lower = (lane.row & 8) != 0;
  UA_UNROLL for (int c = 0; c < Count; c += 2) {
    const Four left = quads[c], right = quads[c + 1];
    const Four received = from_other_row(is_lower ? left : right);
    quads[c] = is_lower ? received : left;
    quads[c + 1] = is_lower ? right : received;
  }
}

template <int Dim>
UA_INLINE Operand<Dim> for_products(Operand<Dim> operand, Lane lane) {
  trade<quads_per_lane(Dim)>(operand.at, lane);
  return operand;
}

template <int Dim>
UA_INLINE void end_products(thread Accumulator<Dim>& total, Lane lane) {
  trade<quads_per_lane(Dim)>(total.at, lane);
}

// A product keeps 11 significant bits of a float, and may cut the others off, which would make every sum too small.
// So this rounds them away first. A NaN whose bits are all set would carry into its sign.
UA_INLINE float as_multiplied(float x) {
  return isnan(x) ? x : as_type<float>((as_type<uint>(x) + 0x1000u) & ~0x1fffu);
}

template <int Dim>
struct TileMemory {
  Quad quads[kTileColumns * pitch_quads(Dim)];
};

template <int Dim, class Source>
struct TokenTile {
  threadgroup TileMemory<Dim>* memory;
  Thread t;

  UA_INLINE void load(Source tokens) thread { copy_tile<Dim>(memory->quads, tokens, t); }

  // The head dim is added in order, so every kernel finds the same bits, whichever factor is the row.
  UA_INLINE Fragment dot(const thread Operand<Dim>& operand) const thread {
    float4 sums[4] = {};
    UA_UNROLL for (int dim = 0; dim < Dim; dim += 16) {
      if (dim % 64 == 0) pace_loads();
      const Block<T> rows = {operand.at[dim / 8], operand.at[dim / 8 + 1]};
      multiply_blocks<true>(rows, block(0, dim), block(16, dim), sums);
    }
    trade<4>(sums, Lane::of(t));
    Fragment scores;
    UA_UNROLL for (int e = 0; e < kScores; ++e) scores.at[e] = sums[e / 4][e % 4];
    return scores;
  }

  UA_INLINE void accumulate(thread Accumulator<Dim>& total, Fragment weights) const thread {
    float4 factors[4];
    UA_UNROLL for (int e = 0; e < kScores; ++e) factors[e / 4][e % 4] = as_multiplied(weights.at[e]);
    trade<4>(factors, Lane::of(t));
    UA_UNROLL for (int dim = 0; dim < Dim; dim += 32) {
      pace_loads();
      UA_UNROLL for (int token = 0; token < kTileColumns; token += 16) {
        const Block<float> rows = {factors[token / 8], factors[token / 8 + 1]};
        multiply_blocks<false>(rows, block(token, dim), block(token, dim + 16), total.at + dim / 8);
      }
    }
  }

  UA_INLINE void accumulate(thread Accumulator<Dim>& total, Fragment weights, float rescale) const thread {
    const float upper = simd_shuffle(rescale, ushort(t.lane & ~8)), lower = simd_shuffle(rescale, ushort(t.lane | 8));
    UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) total.at[c] *= c % 2 == 0 ? upper : lower;
    accumulate(total, weights);
  }

 private:
  UA_INLINE Block<T> block(int token, int dim) const thread {
    const BlockPlace place = BlockPlace::of(t);
    const threadgroup Quad* own = memory->quads + tile_offset<Dim>(place.row, place.column);
    return {own[tile_offset<Dim>(token, dim)], own[tile_offset<Dim>(token + 8, dim)]};
  }
};

// A second product adds what the rounding took.
template <class Tile, int Dim>
UA_INLINE void accumulate_unrounded(const thread Tile& tile, thread Accumulator<Dim>& total, Fragment weights) {
  tile.accumulate(total, weights);
  UA_UNROLL for (int e = 0; e < kScores; ++e) weights.at[e] -= as_multiplied(weights.at[e]);
  tile.accumulate(total, weights);
}

}  // namespace ua
