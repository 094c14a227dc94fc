// Where the forward pass's rows go. If a tile's keys are split between a pair of blocks, one sends its rows to the
// other. Those of more blocks go to global memory, IN_PARTS, for a later kernel to merge.
#pragma once
#include "attention/hopper/store.cuh"
#include "attention/softmax.cuh"
#include "core/cluster.cuh"

// Each run's results, dense.
struct Parts {
  Element* outs;
  float* lses;
  i64 rows;  // of one run
};

// A lane's two rows, once they have met all their keys.
struct OutputRows : ResultRows {
  float* lse_at;  // of the upper row; may be null
  float lse[2];

  // The upper row is query i.
  static INLINE OutputRows of(const Head& head, const OnlineSoftmax& softmax, int i, const Parts& parts, int split) {
    const Params& p = head.p;
    const i64 row = (IN_PARTS ? split * parts.rows : 0) + head.sequence.row_index(p, head.index, i);
    Element* const out = IN_PARTS ? parts.outs + row * p.value_dim : head.sequence.query_row(p.out, head.index, i);
    OutputRows rows{{out, head.sequence.q_rows - i}, IN_PARTS ? parts.lses + row : p.lse ? p.lse + row : nullptr};
    UNROLL for (int half = 0; half < 2; ++half) {
      const RowEnd end = softmax.finish(head, half, i + 8 * half);
      rows.factor[half] = end.factor, rows.lse[half] = end.lse;
    }
    return rows;
  }

  INLINE void store_lse() const {
    UNROLL for (int half = 0; half < 2; ++half)
      if (lse_at && lane_index() % 4 == 0 && 8 * half < rows_left) lse_at[8 * half] = lse[half];
  }
};

// One consumer's rows on their way from the first block of a pair to the second. It is used once.
struct Handover {
  float2 outs[VALUE_DIM / 4][128], lses[128];  // by pair of columns and thread
  Barrier arrived;

  INLINE void init() { arrived.init(1), arrived.arrive_expecting(sizeof outs + sizeof lses); }

  // True in the second block, whose `rows` and `sums` are then those of all keys.
  INLINE bool join(OutputRows& rows, Slab<VALUE_DIM>& sums) {
    const int thread = threadIdx.x % 128;
    UNROLL for (int e = 0; e < sums.SIZE; ++e) {
      const float factor = rows.factor[sums.half_of(e)];
      sums.at[e] = factor == 0 ? 0 : sums.at[e] * factor;
    }
    if (blockIdx.x % 2 == 0) {
      wait_for_open_cluster();
      send(1, lses[thread], {rows.lse[0], rows.lse[1]}, arrived);
      UNROLL for (int e = 0; e < sums.SIZE; e += 2) send(1, outs[e / 2][thread], {sums.at[e], sums.at[e + 1]}, arrived);
      return false;
    }
    arrived.wait(0);
    float their_weight[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float theirs = half ? lses[thread].y : lses[thread].x, higher = max(rows.lse[half], theirs);
      const float top = higher == -INF ? 0 : higher, own_weight = fast_exp(rows.lse[half] - top);
      their_weight[half] = fast_exp(theirs - top);
      const float total = own_weight + their_weight[half];
      rows.factor[half] = total == 0 ? 0 : fast_reciprocal(total);
      rows.lse[half] = top + fast_log2(total) * float(LN_2);
      UNROLL for (int e = 0; e < sums.SIZE; ++e) sums.at[e] *= sums.half_of(e) == half ? own_weight : 1;
    }
    UNROLL for (int e = 0; e < sums.SIZE; ++e)
      sums.at[e] += their_weight[sums.half_of(e)] * (e % 2 ? outs[e / 2][thread].y : outs[e / 2][thread].x);
    return true;
  }
};

struct NoHandover {
  INLINE void init() {}
  INLINE bool join(OutputRows&, Slab<VALUE_DIM>&) { return true; }
};
