// Where there is room, the output passes through shared memory, 64 columns at a time. That takes fewer instructions
// than the shuffles of store.cuh, and a warp then writes whole cache lines.
#pragma once
#include "attention/common/store.cuh"
#include "core/tma.cuh"

// From an `if`, the compiler would make a branch for each, with the load from shared memory inside it.
INLINE void store_if(bool exists, void* to, uint4 x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5}; }"
               ::"r"(u32(exists)), "l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

// One warp's.
struct OutputStage {
  Panels<16, 64> panel;

  // As `store_rows`, from column FIRST on.
  template <int FIRST = 0, int N>
  INLINE void store(Rows<Element> to, int columns, const Fragment<N>& out, const float (&factors)[2]) {
    if constexpr (N - FIRST >= 64) {
      HalfFragment<64> rounded;
      UNROLL for (int r = 0; r < rounded.SIZE; ++r) {
        const float *pair = out.at + FIRST / 2 + 2 * r, factor = factors[r % 2];
        rounded.at[r] = factor == 0 ? 0 : pack<Element>(pair[0] * factor, pair[1] * factor);
      }
      __syncwarp();
      panel.store(0, rounded);
      __syncwarp();
      const int top = lane_index() / 8, column = lane_index() % 8 * 8;
      const Rows<Element> own = to.from_row(top).from_column(FIRST + column);
      UNROLL for (int row = 0; row < 16; row += 4)
        store_if(row < own.count & FIRST + column < columns, own[row], panel.vector(top + row, column));
      store<FIRST + 64>(to, columns, out, factors);
    } else if constexpr (FIRST < N) {
      store_rows<16, FIRST>(to, columns, out, factors);
    }
  }
};

template <int WARPS> struct OutputStages {
  OutputStage stages[WARPS];

  INLINE void store(int warp, const Params& p, const OutputRows& to, const auto& out) {
    stages[warp].store(to.rows(p), p.value_dim, out, to.factors);
  }
};

struct NoStages {
  INLINE void store(int, const Params& p, const OutputRows& to, const auto& out) { to.store<16>(p, out, p.value_dim); }
};
