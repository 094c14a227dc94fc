// Before a backward pass with a bias: what rounding took off each large lse (see common/backward_weights.cuh).
//
// A block owns ROWS queries of one head. Most blocks find no large lse and leave at once. The others walk their keys as
// the forward pass did, without the values. Shared memory holds the operands, 64 columns at a time.
#include "attention/common/backward_weights.cuh"
#include "attention/common/blocks.cuh"
#include "attention/common/kv_source.cuh"
#include "attention/simt/softmax.cuh"
#include "attention/sm80/tiles.cuh"

constexpr int COLUMNS = SIMT_COLUMNS;

// The two ways to sum a row's exponentials. `finish` calls `visit(query, end)` once for each row.
template <bool TENSOR_CORES> struct RowSums;

template <> struct RowSums<false> {
  using Shared = SimtProducts<ROWS>;
  SimtSoftmax<ROWS> softmax;

  INLINE void add(Shared& shared, const ScoreFunction& score_function, Rows<Element> q, Rows<Element> k, int i,
                  const KeyTile<COLUMNS>& tile) {
    auto scores = shared.scores<HEAD_DIM>(q, k);
    softmax.update(score_function, scores, i, tile, [](int, Wide) {});
  }

  template <class Visit> INLINE void finish(const Head& head, int i, Visit visit) const {
    UNROLL for (int r = 0; r < SimtTile<ROWS>::OWN_ROWS; ++r) {
      const RowEnd end = softmax.finish(head, r);
      if (threadIdx.x % 16 == 0) visit(i + SimtTile<ROWS>::row(r), end);
    }
  }
};

template <bool TENSOR_CORES> struct RowSums {
  struct Shared { OperandTile<ROWS, 64> q; OperandTile<COLUMNS, 64> k; };
  OnlineSoftmax<0> softmax;

  static INLINE int own_rows() { return threadIdx.x / 32 * 16; }

  INLINE void add(Shared& shared, const ScoreFunction& score_function, Rows<Element> q, Rows<Element> k, int i,
                  const KeyTile<COLUMNS>& tile) {
    Fragment<COLUMNS> scores[1] = {};
    NO_UNROLL for (int d = 0; d < HEAD_DIM; d += 64) {
      __syncthreads();
      auto fetch = [&](auto& to, auto rows) { to.template fetch<THREADS>(rows.from_column(d), HEAD_DIM - d); };
      fetch(shared.q, q), fetch(shared.k, k);
      wait_for_all_copies();
      multiply_add<64>(scores, shared.q.rows(own_rows()), shared.k.rows());
    }
    const auto place = QueriesByKeys::of(i + own_rows(), tile.first);
    score_function.to_logits(scores[0], place);
    tile.hide(score_function.head, scores[0], place);
    float unused[2];
    softmax.update(score_function.head.p, scores[0], unused);
  }

  template <class Visit> INLINE void finish(const Head& head, int i, Visit visit) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int query = i + own_rows() + lane_row_offset() + 8 * half;
      const RowEnd end = softmax.finish(head, half, query);
      if (lane_index() % 4 == 0) visit(query, end);
    }
  }
};

// Padding, where large biases are usual, has none, and then its weights do not matter.
INLINE bool has_gradient(const Head& head, int i) {
  const Params& p = head.p;
  const Element* dout = head.sequence.query_row(p.dout, head.index, i);
  bool found = p.dlse && p.dlse[head.sequence.row_index(p, head.index, i)] != 0;
  for (int d = 0; d < p.value_dim && !found; d += Vector<Element>::SIZE) {
    const auto vector = Vector<Element>::load(dout + d);
    UNROLL for (const Element x : vector.at) found |= widen(x) != 0;
  }
  return found;
}

KERNEL __launch_bounds__(THREADS) find_lse_residuals(const __grid_constant__ Params p, BlockOrder order) {
  using Sums = RowSums<TENSOR_CORES>;
  __shared__ Sums::Shared shared;
  let_next_grid_start();
  const Block block = query_block<ROWS>(p, order, blockIdx.x);
  const Sequence& sequence = block.sequence;
  const Head head{p, sequence, block.head};

  bool wanted = false;
  if (const int i = block.first + threadIdx.x; threadIdx.x < ROWS && i < sequence.q_rows) {
    const i64 row = sequence.row_index(p, head.index, i);
    p.lse_residuals[row] = 0;
    wanted = i < sequence.q_len && needs_rebase(p.lse[row]) && has_gradient(head, i);
  }
  if (!__syncthreads_or(wanted)) return;

  Sums sums;
  const auto score_function = ScoreFunction::of(head);
  const KvSource kv{p, sequence, head.kv_index()};
  const auto q = query_rows(sequence, p.q, head.index, block.first);
  for (const auto tile : TileWalk<COLUMNS>::of(head, block.first, ROWS))
    sums.add(shared, score_function, q, kv.keys(tile.first), block.first, tile);

  // More than rounding can explain means that the caller's lse is over more keys than these, and it stands as it is.
  sums.finish(head, block.first, [&](int i, RowEnd end) {
    if (i >= sequence.q_len) return;
    constexpr Wide HALF_ULP = sizeof(Wide) == 8 ? 0x1p-53 : 0x1p-24;
    const i64 row = sequence.row_index(p, head.index, i);
    const Wide lse = p.lse[row], residual = (end.lse - lse) + end.residual;
    if (needs_rebase(lse) && abs(residual) < HALF_ULP * abs(lse)) p.lse_residuals[row] = residual;
  });
}
