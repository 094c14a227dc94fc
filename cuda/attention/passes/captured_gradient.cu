// The gradient of an array that `score_mod` reads, through one of its loads, for every family of kernels.
//
// Any score may add to any element, so the additions are atomic. They are of integers, whose sum does not depend on the
// order. The kernel therefore runs twice: first to find how large and how many the terms are, which fixes the integers'
// unit, and then to add them.
//
// A block owns ROWS queries of one head and walks their keys. Each tile of gradients goes through shared memory, where
// a thread sums along a line on which the load tends to read one element, such as a diagonal for a table by distance.
#include "attention/common/blocks.cuh"
#include "attention/passes/logit_gradients.cuh"

struct FixedPointSums {
  FIXED_POINT_SUMS_FIELDS

  // The bits of the largest term as a double, which compare as it does, NaN last; and the number of terms.
  INLINE u64& largest() const { return totals[size]; }
  INLINE u64& terms() const { return totals[size + 1]; }

  // Terms are multiplied by two to this power. No sum of them then passes 2^62.
  INLINE int exponent() const { return min(62 + 1022 - int(largest() >> 52) - (64 - __clzll(terms())), 1000); }
};

INLINE double two_to(int exponent) { return __longlong_as_double(i64(1023 + exponent) << 52); }

// What a thread has met so far. Terms for the same element are held back, and go out as one addition.
struct Adder {
  const FixedPointSums& sums;
  bool measures;
  double factor = measures ? 0 : two_to(sums.exponent());
  int offset = 0;
  u64 held = 0, terms = 0;  // the largest term instead of the sum, if it `measures`

  INLINE void add(int to, Wide term) {
    if (term == 0) return;
    if (measures) return held = max(held, u64(__double_as_longlong(abs(double(term))))), void(++terms);
    if (to != offset) flush(), offset = to;
    held += __double2ll_rn(term * factor);
  }

  INLINE void flush() {
    if (held) atomicAdd(sums.totals + offset, held);
    held = 0;
  }

  // By the whole warp.
  INLINE void finish() {
    if (!measures) return flush();
    held = reduce_lanes(held, Max()), terms = reduce_lanes(terms, Sum());
    if (lane_index() == 0 && terms) atomicMax(&sums.largest(), held), atomicAdd(&sums.terms(), terms);
  }
};

// A thread's line in a tile: along a row, or else down the rows, with ACROSS columns to the right in each step.
struct Line {
  static constexpr int LENGTH = ROWS * COLUMNS / THREADS;

  static INLINE int row(int n) { return DOWN ? threadIdx.x / COLUMNS * LENGTH + n : threadIdx.x % ROWS; }
  static INLINE int column(int n) {
    return DOWN ? (threadIdx.x + ACROSS * n) % COLUMNS : threadIdx.x / ROWS * LENGTH + n;
  }
};

KERNEL __launch_bounds__(THREADS) add_terms(const __grid_constant__ Params p, BlockOrder order,
                                            const __grid_constant__ FixedPointSums sums, int measures) {
  using Gradients = LogitGradients<TENSOR_CORES>;
  __shared__ union {
    Gradients::Shared operands;
    struct { WideTile products, dlogits; } tile;
  } shared;
  const Block block = query_block<ROWS>(p, order, blockIdx.x);
  const Head head{p, block.sequence, block.head};
  const auto score_function = ScoreFunction::of(head);
  Adder adder{sums, bool(measures)};

  for (const auto keys : TileWalk<COLUMNS>::of(head, block.first, ROWS)) {
    const auto gradients = Gradients::of(shared.operands, head, block.first, keys);
    __syncthreads();
    UNROLL for (int e = 0; e < gradients.SIZE; ++e) {
      shared.tile.products[gradients.row(e)][gradients.column(e)] = gradients.product(e);
      shared.tile.dlogits[gradients.row(e)][gradients.column(e)] = gradients.dlogit(e);
    }
    __syncthreads();

    int offset = 0;
    Wide sum = 0;
    _Pragma("unroll 4") for (int n = 0; n < Line::LENGTH; ++n) {
      const int row = Line::row(n), column = Line::column(n), i = block.first + row, j = keys.first + column;
      const Wide dlogit = shared.tile.dlogits[row][column];
      if (dlogit == 0 || i >= block.sequence.q_len || j >= block.sequence.kv_len) continue;
      const Wide score = score_function.score(shared.tile.products[row][column], i, j);
      const auto load = p.score_mod->load(score, block.sequence.index, head.index, i, j);
      if (load.offset != offset) adder.add(offset, sum), offset = load.offset, sum = 0;
      sum += dlogit * load.derivative;
    }
    adder.add(offset, sum);
  }
  adder.finish();
}

// One term that is not finite leaves no unit for the others, and makes all of the gradient NaN.
KERNEL __launch_bounds__(THREADS) finish_gradient(const __grid_constant__ FixedPointSums sums, Wide* gradient) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  const double zero_or_nan = 0 * __longlong_as_double(sums.largest());
  if (index < sums.size) gradient[index] = i64(sums.totals[index]) * two_to(-sums.exponent()) + zero_or_nan;
}
