// Tiles of operands in shared memory, and a warp's products of them on mma.sync.
#pragma once
#include "attention/operands.cuh"

// Head dims are padded with zeros to the columns of a tile.
constexpr int tile_columns(int dim) { return dim <= 16 ? 16 : ceil_div(dim, 32) * 32; }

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
  auto cost = [](ShareShape shape) { return 64 * shape.slabs * shape.pieces + shape.slabs + shape.pieces; };
  auto divides = [](int part, int whole) {
    return whole % part == 0 && (part == whole || 4 % part == 0 || part % 4 == 0);
  };
  ShareShape best{rows / 16, columns / 16};
  for (int slabs = 1; slabs <= rows / 16; ++slabs)
    for (int pieces = 1; pieces <= columns / 16; ++pieces) {
      const bool covers = rows * columns <= 256 * slabs * pieces * warps;
      if (covers && divides(slabs, rows / 16) && divides(pieces, columns / 16) && cost({slabs, pieces}) < cost(best))
        best = {slabs, pieces};
    }
  return best;
}

// sum += left * transpose(right), over DEPTH columns. A factor is a function from (whether it is the right one, row,
// column) to the piece there. With STEPWISE, the large products are added outside the tensor cores, 16 at a time.
template <int DEPTH, bool STEPWISE = false, int SLABS, int N, class Left, class Right>
INLINE void multiply_add(Slab<N> (&sum)[SLABS], Left left, Right right) {
  // Tensor cores round each sum towards zero. Kept apart, the products with a low part do not add to that bias.
  constexpr bool APART = SPLIT && DEPTH > (STEPWISE ? 16 : 32);
  Slab<N> small[SLABS] = {};
  UNROLL for (int depth = 0; depth < DEPTH; depth += 16) {
    Operand<16> a[SLABS];
    UNROLL for (int s = 0; s < SLABS; ++s) a[s] = left(Constant<false>(), 16 * s, depth);
    UNROLL for (int column = 0; column < N; column += 16) {
      const Operand<16> b = right(Constant<true>(), column, depth);
      if constexpr (SPLIT) {
        UNROLL for (int s = 0; s < SLABS; ++s)
          multiply_add<Half>(APART ? small[s] : sum[s], column, a[s].part[PARTS - 1], b.part[0]);
        UNROLL for (int s = 0; s < SLABS; ++s)
          multiply_add<Half>(APART ? small[s] : sum[s], column, a[s].part[0], b.part[PARTS - 1]);
      }
      UNROLL for (int s = 0; s < SLABS; ++s)
        if (STEPWISE && depth > 0) {
          Slab<16> step{};
          multiply_add<Half>(step, 0, a[s].part[0], b.part[0]);
          UNROLL for (int e = 0; e < step.SIZE; ++e) sum[s].at[column / 2 + e] += step.at[e];
        } else {
          multiply_add<Half>(sum[s], column, a[s].part[0], b.part[0]);
        }
    }
  }
  if constexpr (APART)
    UNROLL for (int s = 0; s < SLABS; ++s)
      UNROLL for (int e = 0; e < N / 2; ++e) sum[s].at[e] += small[s].at[e];
}

// The same for factors that have units, whose product is in `units` for each of the lane's rows. Tensor cores round
// their sums towards zero, which over many tiles would cost float32 its accuracy, so each split product is summed apart,
// a few columns at a time.
template <int DEPTH, int SLABS, int N, class Left, class Right>
INLINE void add_product(Slab<N> (&sum)[SLABS], Left left, Right right, const float (&units)[SLABS][2]) {
  if constexpr (SPLIT) {
    constexpr int WIDTH = N % 32 == 0 ? 32 : 16;
    UNROLL for (int first = 0; first < N; first += WIDTH) {
      Slab<WIDTH> fresh[SLABS] = {};
      multiply_add<DEPTH>(fresh, left,
                          [&](auto side, int column, int depth) { return right(side, first + column, depth); });
      UNROLL for (int s = 0; s < SLABS; ++s)
        UNROLL for (int e = 0; e < WIDTH / 2; ++e)
          sum[s].at[first / 2 + e] += fresh[s].at[e] * units[s][fresh[s].half_of(e)];
    }
  } else {
    multiply_add<DEPTH>(sum, left, right);
  }
}

template <int DEPTH, int SLABS, int N, class Left, class Right>
INLINE void add_product(Slab<N> (&sum)[SLABS], Left left, Right right, float unit) {
  float units[SLABS][2];
  UNROLL for (auto& rows : units) rows[0] = rows[1] = unit;
  add_product<DEPTH>(sum, left, right, units);
}

// product = left * transpose(right)
template <int DEPTH, bool STEPWISE = false, int SLABS, int N, class Left, class Right>
INLINE void multiply(Slab<N> (&product)[SLABS], Left left, Right right, float unit) {
  UNROLL for (Slab<N>& slab : product) slab.fill(0);
  multiply_add<DEPTH, STEPWISE>(product, left, right);
  if constexpr (SPLIT) UNROLL for (Slab<N>& slab : product) slab.scale_rows({unit, unit});
}

// q·k. The tensor cores cut each term that they add to the precision of the sum so far, which for float32 is too rough
// where a few channels make most of a logit. Stepwise, the order of the channels does not matter.
struct ChannelOrder { static INLINE ChannelOrder of(const Params&, const Sequence&, int) { return {}; } };

template <int DEPTH, int SLABS, int N, class Left, class Right>
INLINE void find_scores(Slab<N> (&product)[SLABS], Left left, Right right, float unit, ChannelOrder = {}) {
  multiply<DEPTH, SPLIT>(product, left, right, unit);
}
