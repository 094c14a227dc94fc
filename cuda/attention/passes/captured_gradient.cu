// The gradient of an array that `score_mod` reads, through one of its loads, for every family of kernels.
//
// A block owns ROWS queries of one head and walks their keys. Each tile of gradients goes through shared memory, where
// a thread sums along a line on which the load tends to read one element, such as a diagonal for a table by distance.
#include "attention/common/blocks.cuh"
#include "attention/passes/logit_gradients.cuh"

#include "attention/passes/captured_sums.cuh"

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
