// The gradient of an array that `score_mod` reads, through one of its loads, where the family's own kernels do not sum
// it. The sums are EXACT, or else take two walks.
//
// A block owns ROWS queries of one head and walks their keys. It sums each tile of terms along the lines on which the
// load keeps to one element, such as diagonals for a table by distance.
#include "attention/common/blocks.cuh"
#include "attention/passes/logit_gradients.cuh"

#include "attention/passes/captured_exact_sums.cuh"
#include "attention/passes/captured_sums.cuh"
#include "attention/passes/captured_terms.cuh"

// The two ways to add a tile's terms, from query i and key j.
template <bool TENSOR_CORES> struct TileTerms {
  struct Shared { WarpLines of_warp[THREADS / 32]; };

  static INLINE void add(auto& adder, Shared& shared, const ScoreFunction& function,
                         const LogitGradients<TENSOR_CORES>& tile, int i, int j) {
    const int first = i + tile.own_rows(), rows = function.head.sequence.q_len - first;
    FragmentTerms<0, COLUMNS>{function, tile.products, tile.dlogits, first, j, rows, 1}.add_to(
        adder, shared.of_warp[threadIdx.x / 32]);
  }
};

// The whole tile goes through shared memory. A thread's line is along a row, or else down the rows.
template <> struct TileTerms<false> {
  struct Shared { WideTile products, dlogits; };

  static constexpr int LENGTH = ROWS * COLUMNS / THREADS;
  static constexpr bool DOWN = LINES[0] != Line::ROW, SLANTED = DOWN && LINES[0] != Line::COLUMN;

  static INLINE int row_of(int n) { return DOWN ? threadIdx.x / COLUMNS * LENGTH + n : threadIdx.x % ROWS; }
  static INLINE int column_of(int n) {
    return DOWN ? (threadIdx.x + SLANTED * n) % COLUMNS : threadIdx.x / ROWS * LENGTH + n;
  }

  static INLINE void add(auto& adder, Shared& shared, const ScoreFunction& function, const auto& tile, int first_query,
                         int first_key) {
    const Head& head = function.head;
    UNROLL for (int e = 0; e < tile.SIZE; ++e) {
      shared.products[tile.row(e)][tile.column(e)] = tile.product(e);
      shared.dlogits[tile.row(e)][tile.column(e)] = tile.dlogit(e);
    }
    __syncthreads();

    int offset = 0;
    Wide sum = 0;
    _Pragma("unroll 4") for (int n = 0; n < LENGTH; ++n) {
      const int row = row_of(n), column = column_of(n), i = first_query + row, j = first_key + column;
      const Wide dlogit = shared.dlogits[row][column];
      if (dlogit == 0 || i >= head.sequence.q_len || j >= head.sequence.kv_len) continue;
      const Wide score = function.score(shared.products[row][column], i, j);
      const auto term = head.p.score_mod->term<0>(score, head.sequence.index, head.index, i, j);
      if (term.offset != offset) adder.add(offset, sum), offset = term.offset, sum = 0;
      sum += dlogit * term.derivative;
    }
    adder.add(offset, sum);
  }
};

INLINE void walk(const Params& p, const BlockOrder& order, auto adder) {
  using Gradients = LogitGradients<TENSOR_CORES>;
  __shared__ union {
    Gradients::Shared operands;
    TileTerms<TENSOR_CORES>::Shared terms;
  } shared;
  const Block block = query_block<ROWS>(p, order, blockIdx.x);
  const Head head{p, block.sequence, block.head};
  const auto score_function = ScoreFunction::of(head);
  for (const auto keys : TileWalk<COLUMNS>::of(head, block.first, ROWS)) {
    const auto gradients = Gradients::of(shared.operands, head, block.first, keys);
    __syncthreads();
    TileTerms<TENSOR_CORES>::add(adder, shared.terms, score_function, gradients, block.first, keys.first);
  }
  adder.finish();
}

KERNEL __launch_bounds__(THREADS) add_exact_terms(const __grid_constant__ Params p, BlockOrder order) {
  HeldTerms held;
  if constexpr (EXACT) walk(p, order, ExactAdder{{p.score_mod->exact_sums<0>()}, held});
}

KERNEL __launch_bounds__(THREADS) add_terms(const __grid_constant__ Params p, BlockOrder order,
                                            const __grid_constant__ FixedPointSums sums, int measures) {
  if constexpr (!EXACT) walk(p, order, Adder{sums, bool(measures)});
}
