// Before a backward pass with a bias: what rounding took off each large lse (see weights.cuh).
//
// A block owns ROWS queries of one head. Most blocks find no large lse and leave at once. The others walk their keys as
// the forward pass did, without the values. Shared memory holds the operands, 64 columns at a time.
#if ARCH >= 80
#include "attention/mma_tiles.cuh"
#endif
#include "attention/plain_tiles.cuh"

constexpr int COLUMNS = 64;

// The two ways to sum a row's exponentials. `finish` calls `visit(query, end)` once for each row.
template <bool TENSOR_CORES> struct RowSums;

template <> struct RowSums<false> {
  using Shared = PlainProducts<ROWS>;
  PlainSoftmax<ROWS> softmax;

  INLINE void add(Shared& shared, const Head& head, int i, int j) {
    auto scores = shared.scores<HEAD_DIM>(query_rows(head.sequence, head.p.q, head.index, i),
                                          key_rows(head.sequence, head.p.k, head.kv_index(), j));
    softmax.update(head, scores, i, j, [](int, Wide) {});
  }

  template <class Visit> INLINE void finish(const Head& head, int i, Visit visit) const {
    UNROLL for (int r = 0; r < PlainTile<ROWS>::OWN_ROWS; ++r) {
      const RowEnd end = softmax.finish(head, r);
      if (threadIdx.x % 16 == 0) visit(i + PlainTile<ROWS>::row(r), end);
    }
  }
};

#if ARCH >= 80
template <bool TENSOR_CORES> struct RowSums {
  struct Shared { OperandTile<ROWS, 64> q; OperandTile<COLUMNS, 64> k; };
  OnlineSoftmax<0> softmax;

  static INLINE int own_rows() { return threadIdx.x / 32 * 16; }

  INLINE void add(Shared& shared, const Head& head, int i, int j) {
    Slab<COLUMNS> scores[1] = {};
    NO_UNROLL for (int d = 0; d < HEAD_DIM; d += 64) {
      __syncthreads();
      auto fetch = [&](auto& tile, auto rows) { tile.template fetch<THREADS>(rows.from_column(d), HEAD_DIM - d); };
      fetch(shared.q, query_rows(head.sequence, head.p.q, head.index, i));
      fetch(shared.k, key_rows(head.sequence, head.p.k, head.kv_index(), j));
      wait_for_all_copies();
      multiply_add<64>(scores, shared.q.rows(own_rows()), shared.k.rows());
    }
    const auto place = QueriesByKeys::of(i + own_rows(), j);
    head.to_logits(scores[0], place);
    head.hide(scores[0], place);
    float unused[2];
    softmax.update(head.p, scores[0], unused);
  }

  template <class Visit> INLINE void finish(const Head& head, int i, Visit visit) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int query = i + own_rows() + slab_first_row() + 8 * half;
      const RowEnd end = softmax.finish(head, half, query);
      if (lane_index() % 4 == 0) visit(query, end);
    }
  }
};
#endif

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
  const Block block = query_block<ROWS>(p, order, blockIdx.x);
  const Sequence& sequence = block.sequence;
  const Head head = Head::of(p, sequence, block.head);

  bool wanted = false;
  if (const int i = block.first + threadIdx.x; threadIdx.x < ROWS && i < sequence.q_rows) {
    const i64 row = sequence.row_index(p, head.index, i);
    p.lse_residuals[row] = 0;
    wanted = i < sequence.q_len && needs_rebase(p.lse[row]) && has_gradient(head, i);
  }
  if (!__syncthreads_or(wanted)) return;

  Sums sums;
  const KeySpan span = head.keys_for(block.first, ROWS);
  for (int j = span.begin / COLUMNS * COLUMNS; overlaps(span, j, COLUMNS); j += COLUMNS)
    sums.add(shared, head, block.first, j);

  // More than rounding can explain means that the caller's lse is over more keys than these, and it stands as it is.
  sums.finish(head, block.first, [&](int i, RowEnd end) {
    if (i >= sequence.q_len) return;
    constexpr Wide HALF_ULP = sizeof(Wide) == 8 ? 0x1p-53 : 0x1p-24;
    const i64 row = sequence.row_index(p, head.index, i);
    const Wide lse = p.lse[row], residual = (end.lse - lse) + end.residual;
    if (needs_rebase(lse) && abs(residual) < HALF_ULP * abs(lse)) p.lse_residuals[row] = residual;
  });
}
