// Products of tiles on mma.sync, for 16-bit elements and for float32 ones.
//
// A float32 operand is SPLIT: divided by a power of two, its `unit`, it becomes the sum of a high and a low float16
// part, and three products of parts give one product with 22 bits. A 16-bit operand has one part and a unit of 1.
#pragma once
#include "attention/blocks.cuh"
#include "attention/softmax.cuh"
#include "core/mma.cuh"

constexpr bool SPLIT = SAME<Element, float>;
constexpr int PARTS = SPLIT ? 2 : 1;
using Half = Choose<SPLIT, f16, Element>;

// The unit that brings `largest` to between 2^14 and 2^15, near the top of float16's range. It and its inverse are normal.
INLINE float unit_for(float largest) { return __int_as_float(max((__float_as_int(largest) >> 23) - 14, 1) << 23); }
INLINE float inverse_of(float unit) { return __int_as_float((254 << 23) - __float_as_int(unit)); }

// The parts of two neighbouring elements, which have been divided by their unit.
struct PairOfParts {
  u32 part[2];

  static INLINE PairOfParts of(float first, float second) {
    const u32 high = pack<Half>(first, second);
    const float2 rounded = unpack<Half>(high);
    return {high, pack<Half>(first - rounded.x, second - rounded.y)};
  }
};

// N columns of 16 rows, in registers.
template <int N> struct Operand {
  HalfSlab<N> part[PARTS];

  static INLINE Operand of(const Slab<N>& slab, float unit) {
    const float factor = SPLIT ? inverse_of(unit) : 1;
    Operand operand;
    UNROLL for (int r = 0; r < N / 4; ++r) {
      const auto pair = PairOfParts::of(slab.at[2 * r] * factor, slab.at[2 * r + 1] * factor);
      UNROLL for (int n = 0; n < PARTS; ++n) operand.part[n].at[r] = pair.part[n];
    }
    return operand;
  }

  INLINE Operand<16> piece(int column) const {
    Operand<16> piece;
    UNROLL for (int n = 0; n < PARTS; ++n) piece.part[n] = piece_of(part[n], column);
    return piece;
  }
};

// ---- Operands in global memory.

// What split.cu makes of q, k, v or dout. A row of `parts` is all high parts and then all low ones. Each token has its
// unit, which is the same throughout each SPLIT_TOKENS tokens of a sequence.
constexpr int SPLIT_TOKENS = 128;
struct Input {
  Strided<Half> parts;
  Strided<float> units;

  INLINE float query_unit(const Sequence& sequence, int head, int i) const { return SPLIT ? *sequence.query_row(units, head, i) : 1; }
  INLINE float key_unit(const Sequence& sequence, int head, int j) const { return SPLIT ? *sequence.key_row(units, head, j) : 1; }
};

struct Inputs {
  Input q, k, v, dout;

  // Arrays of 16-bit elements are their own only part.
  template <class P> INLINE Inputs or_own(const P& p) const {
    if constexpr (SPLIT) return *this;
    else return {{p.q}, {p.k}, {p.v}, {p.dout}};
  }
};

constexpr int whole_vectors(int dim) { return ceil_div(dim, 8) * 8; }

// ---- Operands in shared memory.

// Head dims are padded with zeros to the columns of a tile.
constexpr int tile_columns(int dim) { return dim <= 16 ? 16 : ceil_div(dim, 32) * 32; }

template <int ROWS, int COLUMNS> struct OperandTile {
  SharedTile<ROWS, COLUMNS> part[PARTS];

  // Starts the copy of rows that have `dim` columns.
  template <int THREADS> INLINE void fetch(Rows<Half> from, int dim) {
    UNROLL for (int n = 0; n < PARTS; ++n)
      part[n].template fetch<THREADS>(from.first + n * whole_vectors(dim), from.stride, from.count, dim);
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
    UNROLL for (int n = 0; n < PARTS; ++n) piece.part[n] = part[n].template piece<TRANSPOSED, RIGHT>(row, column, origin);
    return piece;
  }
};

// ---- A warp's products.

// sum += left * transpose(right), over DEPTH columns. A factor is a function from (whether it is the right one, row,
// column) to the piece there.
template <int DEPTH, int SLABS, int N, class Left, class Right> INLINE void multiply_add(Slab<N> (&sum)[SLABS], Left left, Right right) {
  UNROLL for (int depth = 0; depth < DEPTH; depth += 16) {
    Operand<16> a[SLABS];
    UNROLL for (int s = 0; s < SLABS; ++s) a[s] = left(Constant<false>(), 16 * s, depth);
    UNROLL for (int column = 0; column < N; column += 16) {
      const Operand<16> b = right(Constant<true>(), column, depth);
      if constexpr (SPLIT) {
        UNROLL for (int s = 0; s < SLABS; ++s) multiply_add<Half>(sum[s], column, a[s].part[PARTS - 1], b.part[0]);
        UNROLL for (int s = 0; s < SLABS; ++s) multiply_add<Half>(sum[s], column, a[s].part[0], b.part[PARTS - 1]);
      }
      UNROLL for (int s = 0; s < SLABS; ++s) multiply_add<Half>(sum[s], column, a[s].part[0], b.part[0]);
    }
  }
}

// The same for factors that have units, whose product is `unit`. Tensor cores round their sums towards zero, which over
// many tiles would cost float32 its accuracy, so each split product is summed apart, a few columns at a time.
template <int DEPTH, int SLABS, int N, class Left, class Right>
INLINE void add_product(Slab<N> (&sum)[SLABS], Left left, Right right, float unit) {
  if constexpr (SPLIT) {
    constexpr int WIDTH = N % 32 == 0 ? 32 : 16;
    UNROLL for (int first = 0; first < N; first += WIDTH) {
      Slab<WIDTH> fresh[SLABS] = {};
      multiply_add<DEPTH>(fresh, left, [&](auto side, int column, int depth) { return right(side, first + column, depth); });
      UNROLL for (int s = 0; s < SLABS; ++s)
        UNROLL for (int e = 0; e < WIDTH / 2; ++e) sum[s].at[first / 2 + e] += fresh[s].at[e] * unit;
    }
  } else {
    multiply_add<DEPTH>(sum, left, right);
  }
}

// product = left * transpose(right)
template <int DEPTH, int SLABS, int N, class Left, class Right>
INLINE void multiply(Slab<N> (&product)[SLABS], Left left, Right right, float unit) {
  UNROLL for (Slab<N>& slab : product) slab.fill(0);
  multiply_add<DEPTH>(product, left, right);
  if constexpr (SPLIT) UNROLL for (Slab<N>& slab : product) slab.scale_rows({unit, unit});
}

// Writes a slab whose first element is (row, column) of a result with `dim` columns. A quad writes 32 bytes at once.
template <int N> INLINE void write_slab(Rows<Element> to, int dim, int row, int column, const Slab<N>& slab) {
  const int lane = lane_index();
  UNROLL for (int half = 0; half < 2; ++half) {
    const int own_row = row + slab_first_row() + 8 * half;
    UNROLL for (int first = 0; first < N; first += SPLIT ? 8 : 16) {
      const float* at = slab.at + first / 2 + 2 * half;
      int d = column + first + slab_first_column();
      uint2 bits{__float_as_uint(at[0]), __float_as_uint(at[1])};
      if constexpr (!SPLIT) {  // neighbouring lanes trade, so that each has four columns in a row
        const u32 left = pack<Half>(at[0], at[1]), right = pack<Half>(at[4], at[5]);
        const u32 other = __shfl_xor_sync(ALL_LANES, lane % 2 ? left : right, 1);
        bits = lane % 2 ? uint2{other, right} : uint2{left, other};
        d += lane % 2 * 6;
      }
      if (own_row < to.count && d < dim) *reinterpret_cast<uint2*>(to[own_row] + d) = bits;
    }
  }
}
