// Where the forward pass's rows go. If a tile's keys are split between two PAIRED blocks, those merge their rows
// between them. The rows of more blocks go to global memory, IN_PARTS, for a later kernel to merge.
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

// Between the same consumer in both blocks of a pair. Each block finishes the rows of two warps. It is used once.
struct Handover {
  float4 outs[VALUE_DIM / 8][64], ends[64];  // by 8 columns and thread
  Barrier arrived;

  INLINE void init() { arrived.init(1), arrived.arrive_expecting(sizeof outs + sizeof ends); }

  // True in the block that finishes the warp's rows. Its `rows` and `sums` are then those of all keys.
  INLINE bool join(OutputRows& rows, Slab<VALUE_DIM>& sums) {
    const int thread = threadIdx.x % 64, finisher = warp_index() / 2 % 2;
    if (blockIdx.x % 2 != finisher) {
      wait_for_open_cluster();
      send(finisher, ends[thread], {rows.lse[0], rows.lse[1], rows.factor[0], rows.factor[1]}, arrived);
      UNROLL for (int n = 0; n < VALUE_DIM / 8; ++n) {
        const float* x = sums.at + 4 * n;
        send(finisher, outs[n][thread], {x[0], x[1], x[2], x[3]}, arrived);
      }
      return false;
    }
    arrived.wait(0);
    const RowEnd their_ends[2] = {{ends[thread].z, ends[thread].x}, {ends[thread].w, ends[thread].y}};
    float own[2], theirs[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float higher = max(rows.lse[half], their_ends[half].lse), top = higher == -INF ? 0 : higher;
      own[half] = fast_exp(rows.lse[half] - top), theirs[half] = fast_exp(their_ends[half].lse - top);
      const float total = own[half] + theirs[half];
      own[half] *= rows.factor[half], theirs[half] *= their_ends[half].factor;
      rows.factor[half] = total == 0 ? 0 : fast_reciprocal(total);
      rows.lse[half] = top + fast_log2(total) * float(LN_2);
    }
    UNROLL for (int n = 0; n < VALUE_DIM / 8; ++n) {
      const auto more = __builtin_bit_cast(Slab<8>, outs[n][thread]);
      UNROLL for (int e = 0; e < more.SIZE; ++e)
        sums.at[4 * n + e] = sums.at[4 * n + e] * own[more.half_of(e)] + more.at[e] * theirs[more.half_of(e)];
    }
    return true;
  }
};

struct NoHandover {
  INLINE void init() {}
  INLINE bool join(OutputRows&, Slab<VALUE_DIM>&) { return true; }
};
