// How the warps' terms of a step's scores come together, and how the weights get back to every warp.
//
// Between two barriers each thread takes a *pair* of neighbouring scores, or with 64 rows two pairs. It adds up their
// terms, works on them, and leaves the result in the place of the first warp's terms. Eight neighbouring lanes share a
// row. A third barrier must come between the last `weights` and the next `put_terms`.
#pragma once
#include "attention/panels/panel.cuh"

constexpr int ROW_LANES = STEP / 2, PAIRS = OWN_ROWS * ROW_LANES, TURNS = ceil_div(PAIRS, THREADS);

// Pairs are numbered in the order in which the lanes of a warp store them, 16 bytes each.
struct Pair {
  u32 number;

  static INLINE bool exists() { return PAIRS >= THREADS || threadIdx.x < PAIRS; }  // the same for a whole warp
  static INLINE Pair of(int turn) { return {threadIdx.x + turn * THREADS}; }
  INLINE int row() const { return number / ROW_LANES; }
  INLINE int column(int e) const { return (number & 6) + (number & 1) * 8 + e; }
  INLINE bool leads_row() const { return number % ROW_LANES == 0; }
};

// The lane's row `half` of a fragment, among the block's own.
INLINE int own_row(int fragment, int half) { return 16 * fragment + 8 * half + lane_row_offset(); }

struct alignas(128) Exchange {
  using WeightTile = SharedTile<OWN_ROWS, 32>;  // a row has both parts of a Square, where the row's first terms were
  float4 terms[WARPS][2 * FRAGMENTS][32];  // by warp, 8 rows and lane
  float descales[OWN_ROWS];

  INLINE void put_terms(int fragment, const Fragment<16>& sum) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float* x = sum.at + 2 * half;
      terms[threadIdx.x / 32][2 * fragment + half][lane_index()] = {x[0], x[1], x[4], x[5]};
    }
  }

  INLINE void add_terms(Pair pair, float (&sums)[2]) const {
    float2 x[WARPS];
    UNROLL for (int warp = 0; warp < WARPS; ++warp) x[warp] = reinterpret_cast<const float2*>(terms[warp])[pair.number];
    UNROLL for (int warp = 1; warp < WARPS; ++warp) x[0].x += x[warp].x, x[0].y += x[warp].y;  // as in patch_scores.cu
    sums[0] = x[0].x, sums[1] = x[0].y;
  }

  // The whole warp calls it. The weights have been multiplied by the descales of the tokens that they will weigh.
  INLINE void put_weights(Pair pair, const float (&x)[2]) {
    PairOfParts words{__float_as_uint(x[0]), __float_as_uint(x[1])};
    if constexpr (!IN_TF32) {
      const float descale = descale_for(reduce_lanes<ROW_LANES>(max(abs(x[0]), abs(x[1])), Max()));
      words = PairOfParts::of(x[0] * inverse_of(descale), x[1] * inverse_of(descale));
      if (pair.leads_row()) descales[pair.row()] = descale;
    }
    __syncwarp();  // the row's other lanes have read their terms
    UNROLL for (int n = 0; n < 2; ++n) {
      const int later = pair.column(0) / 8, vector = IN_TF32 ? 2 * later + n : 2 * n + later;  // see `narrowed_piece`
      reinterpret_cast<u32*>(terms)[4 * WeightTile::index(pair.row(), vector) + pair.column(0) % 8 / 2] = words.part[n];
    }
  }

  INLINE Weights weights() const {
    const auto& tile = *reinterpret_cast<const WeightTile*>(terms);
    Weights all;
    UNROLL for (int s = 0; s < FRAGMENTS; ++s) {
      all.squares[s] = {tile.piece(16 * s, 0), tile.piece(16 * s, 16)};
      UNROLL for (int half = 0; half < 2; ++half) all.descales[s][half] = IN_TF32 ? 1 : descales[own_row(s, half)];
    }
    return all;
  }
};
