// What `MatrixTile` does, for head dims whose tiles would not fit in threadgroup memory. A SIMD group holds one row and
// reads the tokens from device memory, one at a time; lane n holds the score of token n.
#pragma once

#include "attention/slab.h"

namespace ua {

template <int Dim>
struct PlainTile {
  struct Memory {
    float unused;
  };

  threadgroup Memory* memory;
  Thread t;
  Rows<Dim> rows;

  UA_INLINE void load(Rows<Dim> next) thread { rows = next; }

  UA_INLINE Scores dot(const thread Operand<Dim>& operand) const thread {
    Scores scores = {};
    for (int n = 0; n < min(rows.count, int(kTileColumns)); ++n) {
      float4 products = 0.0f;
      UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) {
        products = fma(float4(operand.at[c]), quad(n, c), products);
      }
      const float score = simd_sum(sum_of(products));
      if (n == t.lane) scores.at[0] = score;
    }
    return scores;
  }

  UA_INLINE void accumulate(thread Accumulator<Dim>& total, Scores weights, float shrink = 1.0f) const thread {
    UA_UNROLL for (int c = 0; c < quads_per_lane(Dim); ++c) {
      float4 sum = 0.0f;
      for (int n = 0; n < min(rows.count, int(kTileColumns)); ++n) {
        sum = fma(float4(simd_shuffle(weights.at[0], ushort(n))), quad(n, c), sum);
      }
      total.at[c] = fma(total.at[c], float4(shrink), sum);
    }
  }

 private:
  UA_INLINE float4 quad(int row, int c) const thread { return float4(rows.quad(row, 4 * t.lane + c * kQuadStep)); }
};

}  // namespace ua
