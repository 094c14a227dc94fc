// Tiles of operands in shared memory, and a warp's products of them on mma.sync.
#pragma once
#include "attention/common/f16x2.cuh"

// Head dims are padded with zeros to the columns of a tile.
constexpr int tile_columns(int dim) {
  return dim <= 16 ? 16 : dim <= 256 ? ceil_div(dim, 32) * 32 : ceil_div(dim, 64) * 64;
}

template <int ROWS, int COLUMNS> struct OperandTile {
  SharedTile<ROWS, COLUMNS> part[PARTS];

  // Starts the copy of rows that have `dim` columns, as one of THREADS threads.
  template <int THREADS> INLINE void fetch(Rows<Half> from, int dim, int thread = threadIdx.x) {
    asm volatile("" : "+r"(thread));  // or the addresses are computed once, and take registers throughout the main loop
    UNROLL for (int n = 0; n < PARTS; ++n)
      part[n].template fetch<THREADS>(from.first + n * part_columns(dim), from.stride, from.count, dim, thread);
  }

  using Origin = SharedTile<ROWS, COLUMNS>::Origin;

  template <int N> INLINE void store(Origin origin, int row, const Operand<N>& operand) {
    UNROLL for (int n = 0; n < PARTS; ++n) part[n].store(row, 0, operand.part[n], origin);
  }

  // The tile from row `first` on, or its transpose from column `first` on, as a factor for `multiply_add`.
  INLINE auto rows(u32 first = 0) const {
    return [=, this](auto right, int row, int depth) { return piece<false, right.value>(row, depth, {first, 0}); };
  }
  INLINE auto columns(u32 first = 0) const {
    return [=, this](auto right, int column, int depth) { return piece<true, right.value>(depth, column, {0, first}); };
  }

 private:
  template <bool TRANSPOSED, bool RIGHT> INLINE Operand<16> piece(int row, int column, Origin origin) const {
    Operand<16> piece;
    UNROLL for (int n = 0; n < PARTS; ++n)
      piece.part[n] = part[n].template piece<TRANSPOSED, RIGHT>(row, column, origin);
    return piece;
  }
};

// A barrier after which products may read what any thread has put in a tile.
INLINE void publish_tiles() { __syncthreads(); }

// A warp's share of a result is as small as can be, and then as square, which takes the fewest loads. Its sides are
// such that it can start at a `SharedTile::Origin`.
constexpr ShareShape share_shape(int rows, int columns, int warps) {
  auto cost = [](ShareShape shape) { return 64 * shape.fragments * shape.pieces + shape.fragments + shape.pieces; };
  auto divides = [](int part, int whole) {
    return whole % part == 0 && (part == whole || 4 % part == 0 || part % 4 == 0);
  };
  ShareShape best{rows / 16, columns / 16};
  for (int fragments = 1; fragments <= rows / 16; ++fragments)
    for (int pieces = 1; pieces <= columns / 16; ++pieces) {
      const bool covers = rows * columns <= 256 * fragments * pieces * warps;
      const bool fits = divides(fragments, rows / 16) && divides(pieces, columns / 16);
      if (covers && fits && cost({fragments, pieces}) < cost(best)) best = {fragments, pieces};
    }
  return best;
}

// Calls `visit(fragment, column, depth, a, b)` for each pair of pieces in left * transpose(right), over DEPTH columns.
// A factor is a function from (whether it is the right one, row, column) to the piece there.
template <int DEPTH, int FRAGMENTS, int N, class Left, class Right, class Visit>
INLINE void for_each_pair_of_pieces(Left left, Right right, Visit visit) {
  UNROLL for (int depth = 0; depth < DEPTH; depth += 16) {
    Operand<16> a[FRAGMENTS];
    UNROLL for (int s = 0; s < FRAGMENTS; ++s) a[s] = left(Constant<false>(), 16 * s, depth);
    UNROLL for (int column = 0; column < N; column += 16) {
      const Operand<16> b = right(Constant<true>(), column, depth);
      UNROLL for (int s = 0; s < FRAGMENTS; ++s) visit(s, column, depth, a[s], b);
    }
  }
}

// `low` gets the two products of f16x2 that have a low part, and then `high` the third. They may be the same.
template <int N>
INLINE void multiply_add_parts(Fragment<N>& high, Fragment<N>& low, int column, const Operand<16>& a,
                               const Operand<16>& b) {
  if constexpr (F16X2) {
    multiply_add<Half>(low, column, a.part[PARTS - 1], b.part[0]);
    multiply_add<Half>(low, column, a.part[0], b.part[PARTS - 1]);
  }
  multiply_add<Half>(high, column, a.part[0], b.part[0]);
}

// sum += left * transpose(right)
template <int DEPTH, int FRAGMENTS, int N, class Left, class Right>
INLINE void multiply_add(Fragment<N> (&sum)[FRAGMENTS], Left left, Right right) {
  // Tensor cores round each sum towards zero. Kept apart, the products with a low part do not add to that bias.
  constexpr bool APART = F16X2 && DEPTH > 32;
  Fragment<N> low[FRAGMENTS] = {};
  for_each_pair_of_pieces<DEPTH, FRAGMENTS, N>(left, right, [&](int s, int column, int, const auto& a, const auto& b) {
    multiply_add_parts(sum[s], APART ? low[s] : sum[s], column, a, b);
  });
  if constexpr (APART)
    UNROLL for (int s = 0; s < FRAGMENTS; ++s)
      UNROLL for (int e = 0; e < N / 2; ++e) sum[s].at[e] += low[s].at[e];
}

// The same for factors that have descales, whose product is in `descales` for each of the lane's rows. Tensor cores
// round their sums towards zero, which over many tiles would cost float32 its accuracy, so each f16x2 product is summed
// apart, a few columns at a time.
template <int DEPTH, int FRAGMENTS, int N, class Left, class Right>
INLINE void add_product(Fragment<N> (&sum)[FRAGMENTS], Left left, Right right, const float (&descales)[FRAGMENTS][2]) {
  if constexpr (F16X2) {
    constexpr int WIDTH = N % 32 == 0 ? 32 : 16;
    UNROLL for (int first = 0; first < N; first += WIDTH) {
      Fragment<WIDTH> fresh[FRAGMENTS] = {};
      multiply_add<DEPTH>(fresh, left,
                          [&](auto side, int column, int depth) { return right(side, first + column, depth); });
      UNROLL for (int s = 0; s < FRAGMENTS; ++s)
        UNROLL for (int e = 0; e < WIDTH / 2; ++e)
          sum[s].at[first / 2 + e] += fresh[s].at[e] * descales[s][fresh[s].half_of(e)];
    }
  } else {
    multiply_add<DEPTH>(sum, left, right);
  }
}

template <int DEPTH, int FRAGMENTS, int N, class Left, class Right>
INLINE void add_product(Fragment<N> (&sum)[FRAGMENTS], Left left, Right right, float descale) {
  float descales[FRAGMENTS][2];
  UNROLL for (auto& rows : descales) rows[0] = rows[1] = descale;
  add_product<DEPTH>(sum, left, right, descales);
}

// product = left * transpose(right)
template <int DEPTH, int FRAGMENTS, int N, class Left, class Right>
INLINE void multiply(Fragment<N> (&product)[FRAGMENTS], Left left, Right right, float descale) {
  UNROLL for (Fragment<N>& fragment : product) fragment.fill(0);
  multiply_add<DEPTH>(product, left, right);
  if constexpr (F16X2) UNROLL for (Fragment<N>& fragment : product) fragment.scale_rows({descale, descale});
}

// Any order of the channels is as good as another for `find_scores`.
struct ChannelOrder { static INLINE ChannelOrder of(const Params&, const Sequence&, int) { return {}; } };

// The f16x2 product over 16 channels. Turing takes two instructions for it, and the second would cut the first's large
// sum once more, so their results are added outside.
INLINE Fragment<16> product_of_step(const Operand<16>& a, const Operand<16>& b) {
  Fragment<16> step{};
  if constexpr (ARCH >= 80) {
    multiply_add_parts(step, step, 0, a, b);
  } else {
    Fragment<16> later{};
    multiply_add<f16>(step, 0, a.part[PARTS - 1], b.part[0]);
    multiply_add<f16>(step, 0, a.part[0], b.part[PARTS - 1]);
    UNROLL for (int n = 0; n < 2; ++n) {
      mma_of_8(step.at + 4 * n, a.part[0].at, b.part[0].at[n]);
      mma_of_8(later.at + 4 * n, a.part[0].at + 2, b.part[0].at[2 + n]);
    }
    UNROLL for (int e = 0; e < step.SIZE; ++e) step.at[e] += later.at[e];
  }
  return step;
}

// q·k, whose errors the exponential magnifies. The tensor cores cut each term that they add to the precision of the sum
// so far, which is too rough for float32. So they sum only 16 channels at a time, and those sums are added outside
// them, in two halves.
template <int DEPTH, int FRAGMENTS, int N, class Left, class Right>
INLINE void find_scores(Fragment<N> (&product)[FRAGMENTS], Left left, Right right, float descale, ChannelOrder = {}) {
  if constexpr (!F16X2 || DEPTH == 16) return multiply<DEPTH>(product, left, right, descale);
  constexpr int HALF = DEPTH / 32 * 16;
  Fragment<N> halves[2][FRAGMENTS];
  auto add_step = [&](int s, int column, int depth, const auto& a, const auto& b) {
    const Fragment<16> step = product_of_step(a, b);
    UNROLL for (int e = 0; e < step.SIZE; ++e) {
      float& sum = halves[depth >= HALF][s].at[column / 2 + e];
      sum = depth == 0 || depth == HALF ? step.at[e] : sum + step.at[e];
    }
  };
  for_each_pair_of_pieces<DEPTH, FRAGMENTS, N>(left, right, add_step);
  UNROLL for (int s = 0; s < FRAGMENTS; ++s)
    UNROLL for (int e = 0; e < N / 2; ++e) product[s].at[e] = (halves[0][s].at[e] + halves[1][s].at[e]) * descale;
}
