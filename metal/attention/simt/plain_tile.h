// The `TokenTile` of head dims whose tiles would not fit in threadgroup memory. A SIMD group holds one row and reads
// the tokens from device memory, one at a time; lane n holds the score of token n.
#pragma once

#include "attention/common/rows_as_they_are.h"

namespace ua {

// A plain tree would round a large term again at each of its seven levels, which float32 logits cannot afford. So each
// term is cut at a common bit: the upper parts add up exactly, and the lower ones are too small to matter.
UA_INLINE float sum_over_lanes(float4 terms) {
  if (sizeof(T) < 4) return simd_sum(sum_of(terms));
  const float cut = simd_max(max_of(abs(terms))) * (16 * kLanes);
  if (!(cut < FLT_MAX / 2)) return simd_sum(sum_of(terms));
  const float4 upper = (terms + cut) - cut;
  return simd_sum(sum_of(upper)) + simd_sum(sum_of(terms - upper));
}

template <int Dim>
struct TileMemory {
  float unused;
};

template <int Dim, class Source>
struct TokenTile {
  threadgroup TileMemory<Dim>* memory;
  Thread t;
  Source tokens;

  UA_INLINE void load(Source next) thread { tokens = next; }

  UA_INLINE Fragment dot(const thread Operand<Dim>& operand) const thread {
    Fragment scores = {};
    for (int n = 0; n < min(tokens.count, int(kTileColumns)); ++n) {
      float4 products = 0.0f;
      UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) {
        products = fma(float4(operand.at[c]), quad(n, c), products);
      }
      const float score = sum_over_lanes(products);
      if (n == t.lane) scores.at[0] = score;
    }
    return scores;
  }

  UA_INLINE void accumulate(thread Accumulator<Dim>& total, Fragment weights, float rescale = 1.0f) const thread {
    UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) {
      float4 sum = 0.0f;
      for (int n = 0; n < min(tokens.count, int(kTileColumns)); ++n) {
        sum = fma(float4(simd_shuffle(weights.at[0], ushort(n))), quad(n, c), sum);
      }
      total.at[c] = fma(total.at[c], float4(rescale), sum);
    }
  }

 private:
  UA_INLINE float4 quad(int n, int c) const thread { return float4(tokens.token(n).quad(4 * t.lane + c * kQuadStep)); }
};

}  // namespace ua
