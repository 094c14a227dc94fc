// A wide float32 head is cut into WARPS panels of columns. A warp fetches its own panel of every operand and is the
// only one to read it, so copies need no barrier of the block, and no element is loaded into registers by two warps.
//
// Products are in 3xTF32 if IN_TF32, and otherwise in f16x2.
#pragma once
#include "attention/common/store.cuh"
#include "attention/panels/kv_source.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int STEP = 16;  // tokens that pass a block at a time
constexpr int FRAGMENTS = OWN_ROWS / 16;

// 16 x 16 elements of an operand: their high and low parts in f16x2, and in 3xTF32 their first and last 8 terms.
struct Square { Piece part[2]; };

// left * transpose(right). The tensor cores round towards zero, so no longer sum is left to them. With the factors
// SWAPPED, the result is the transpose, bit for bit.
template <bool SWAPPED = false> INLINE Fragment<16> product_of(const Square& left, const Square& right) {
  Fragment<16> product{};
  if constexpr (IN_TF32) {
    UNROLL for (int n = 0; n < 2; ++n) multiply_add_3xtf32<SWAPPED>(product, 0, left.part[n], right.part[n]);
  } else {
    multiply_add<f16>(product, 0, left.part[!SWAPPED], right.part[SWAPPED]);
    multiply_add<f16>(product, 0, left.part[SWAPPED], right.part[!SWAPPED]);
    multiply_add<f16>(product, 0, left.part[0], right.part[0]);
  }
  return product;
}

// Until the warp's copies have landed, all but the newest PENDING groups.
template <int PENDING> INLINE void wait_for_panel() {
  wait_for_copies<PENDING>();
  __syncwarp();
}

// One warp's columns of 16 tokens that have DIM, in shared memory.
template <int DIM> struct Panel {
  static constexpr int SQUARES = ceil_div(DIM, 16 * WARPS), WIDTH = 16 * SQUARES, MATRICES = IN_TF32 ? 1 : 2;
  SharedMatrix<Choose<IN_TF32, float, f16>, 16, WIDTH> matrices[MATRICES];

  static INLINE int first_column() { return threadIdx.x / 32 * WIDTH; }

  // Both start a copy, once the warp has done with what is there. The caller commits it.
  INLINE void fetch(const auto& rows) {
    for_each_matrix([&](auto& to, int column, int columns, int lane) {
      if constexpr (IN_TF32) fetch_rows<32>(to, rows.from_column(column), columns, lane);
      else to.tile.template fetch<32>(rows.first + column, rows.stride, rows.count, columns, lane);
    });
  }
  INLINE void fetch(auto row_at, int rows) {
    for_each_matrix([&](auto& to, int column, int columns, int lane) {
      to.template fetch<32>([&](int row) { return row_at(row) + column; }, rows, columns, lane);
    });
  }

  template <bool RIGHT = false> INLINE Square square(int n) const {
    const auto& last = matrices[MATRICES - 1];
    return {matrices[0].template piece<RIGHT>(0, 16 * n), last.template piece<RIGHT>(0, 16 * n + 8 * IN_TF32)};
  }

  // As the right factor of a product that sums over the tokens.
  INLINE Square transposed(int n) const {
    const auto& last = matrices[MATRICES - 1];
    return {matrices[0].template transposed_piece<true>(0, 16 * n),
            last.template transposed_piece<true>(8 * IN_TF32, 16 * n)};
  }

 private:
  INLINE void for_each_matrix(auto visit) {
    int thread = threadIdx.x;
    asm volatile("" : "+r"(thread));  // or the addresses are computed once, and take registers throughout the main loop
    const int column = u32(thread) / 32 * WIDTH;
    __syncwarp();
    UNROLL for (int n = 0; n < MATRICES; ++n)
      visit(matrices[n], n * part_columns(DIM) + column, DIM - column, u32(thread) % 32);
  }
};

// A panel's transpose in registers, which lets the next one be fetched before this one is used.
template <int DIM> struct HeldPanel {
  Square squares[Panel<DIM>::SQUARES];

  INLINE void read(const Panel<DIM>& panel) {
    UNROLL for (int n = 0; n < panel.SQUARES; ++n) squares[n] = panel.transposed(n);
  }
  INLINE Square transposed(int n) const { return squares[n]; }
};

// One warp's shared memory for the operands with DIM columns. The block's own rows are here unless OWN_IN_REGISTERS.
template <int DIM> struct WarpPanels {
  Panel<DIM> panels[1 + (OWN_IN_REGISTERS ? 0 : FRAGMENTS)];

  INLINE Panel<DIM>& passing() { return panels[0]; }
  INLINE Panel<DIM>& own(int fragment) { return panels[OWN_IN_REGISTERS ? 0 : 1 + fragment]; }
};

// The warp's columns of the OWN_ROWS tokens that stay with the block.
template <int DIM> struct OwnPanel {
  static constexpr int SQUARES = Panel<DIM>::SQUARES;
  WarpPanels<DIM>& shared;
  Square held[FRAGMENTS][SQUARES];

  // `fetch(panel, row)` starts the copy of 16 rows. Unless they go to registers, they join the next group of copies.
  INLINE void load(auto fetch) {
    UNROLL for (int s = 0; s < FRAGMENTS; ++s) {
      fetch(shared.own(s), 16 * s);
      if constexpr (OWN_IN_REGISTERS) {
        commit_copies();
        wait_for_panel<0>();
        UNROLL for (int n = 0; n < SQUARES; ++n) held[s][n] = shared.own(s).square(n);
      }
    }
  }

  INLINE Square square(int s, int n) const {
    if constexpr (!OWN_IN_REGISTERS) return shared.own(s).square(n);
    Square square = held[s][n];
    if constexpr (IN_TF32)  // or it is split once, and both parts take registers throughout the main loop
      UNROLL for (Piece& piece : square.part)
        UNROLL for (u32& word : piece.at) asm volatile("" : "+r"(word));
    return square;
  }

  // Gives `exchange` these columns' terms of the products of the own tokens with the passing ones. It calls `release`
  // once it has read the passing panel.
  template <bool SWAPPED = false> INLINE void multiply_passing(auto& exchange, auto release) const {
    Square passing[SQUARES];
    auto read = [&](int n) { passing[n] = shared.passing().template square<true>(n); };
    auto add = [&](Fragment<16>& sum, int s, int n) {
      const auto more = product_of<SWAPPED>(square(s, n), passing[n]);
      UNROLL for (int e = 0; e < sum.SIZE; ++e) sum.at[e] = n == 0 ? more.at[e] : sum.at[e] + more.at[e];
    };
    if constexpr (FRAGMENTS > 2) {  // unrolled, so many products would be under way that the block's sums would spill
      UNROLL for (int n = 0; n < SQUARES; ++n) read(n);
      release();
      NO_UNROLL for (int s = 0; s < FRAGMENTS; ++s) {
        Fragment<16> sum;
        UNROLL for (int n = 0; n < SQUARES; ++n) add(sum, s, n);
        exchange.put_terms(s, sum);
      }
    } else {
      Fragment<16> sums[FRAGMENTS];
      UNROLL for (int n = 0; n < SQUARES; ++n) {
        read(n);
        UNROLL for (int s = 0; s < FRAGMENTS; ++s) add(sums[s], s, n);
      }
      UNROLL for (int s = 0; s < FRAGMENTS; ++s) exchange.put_terms(s, sums[s]);
      release();
    }
  }
};

// A step's weights or their kin, as the left factor of a product. Each of the lane's rows has a descale.
struct Weights {
  Square squares[FRAGMENTS];
  float descales[FRAGMENTS][2];
};

// The warp's columns of a result for the block's own tokens.
template <int DIM> struct PanelSums {
  static constexpr int WIDTH = Panel<DIM>::WIDTH;
  Fragment<WIDTH> fragments[FRAGMENTS] = {};

  INLINE void add(const Weights& weights, const auto& panel) {
    UNROLL for (int n = 0; n < WIDTH / 16; ++n) {
      const Square right = panel.transposed(n);
      UNROLL for (int s = 0; s < FRAGMENTS; ++s) {
        const Fragment<16> more = product_of(weights.squares[s], right);
        UNROLL for (int e = 0; e < more.SIZE; ++e)
          fragments[s].at[8 * n + e] += more.at[e] * weights.descales[s][more.half_of(e)];
      }
    }
  }

  INLINE void write(Rows<float> to, float factor) const {
    const int column = Panel<DIM>::first_column();
    UNROLL for (int s = 0; s < FRAGMENTS; ++s)
      store_rows(to.from_row(16 * s).from_column(column), DIM - column, fragments[s], {factor, factor});
  }
};
