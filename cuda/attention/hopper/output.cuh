// Where the forward pass's rows go. If a tile's keys are split between two PAIRED blocks, those merge their rows
// between them. The rows of more blocks go to global memory, IN_PARTS, for a later kernel to merge.
#pragma once
#include "attention/hopper/store.cuh"
#include "attention/softmax.cuh"
#include "core/cluster.cuh"

// Each run's results, dense. They stay in float32, so that the output is rounded only once.
struct Parts {
  float *outs, *lses, *residuals;
  i64 rows;  // of one run
};

// A lane's two rows, once they have met all their keys.
struct OutputRows : ResultRows {
  float *lse_at, *residual_at, *part_at;  // of the upper row. The first may be null; the others are for IN_PARTS
  float lse[2], residual[2];

  // The upper row is query i.
  template <class Softmax>
  static INLINE OutputRows of(const Head& head, const Softmax& softmax, int i, const Parts& parts, int split) {
    const Params& p = head.p;
    const i64 row = (IN_PARTS ? split * parts.rows : 0) + head.sequence.row_index(p, head.index, i);
    OutputRows rows{{head.sequence.query_row(p.out, head.index, i), head.sequence.q_rows - i},
                    IN_PARTS ? parts.lses + row : p.lse ? p.lse + row : nullptr,
                    parts.residuals + row,
                    parts.outs + row * p.value_dim};
    UNROLL for (int half = 0; half < 2; ++half) {
      const RowEnd end = softmax.finish(head, half, i + 8 * half);
      rows.factor[half] = end.factor, rows.lse[half] = end.lse, rows.residual[half] = end.residual;
    }
    return rows;
  }

  INLINE void store_lse() const {
    UNROLL for (int half = 0; half < 2; ++half)
      if (lse_at && lane_index() % 4 == 0 && 8 * half < rows_left) {
        lse_at[8 * half] = lse[half];
        if constexpr (IN_PARTS) residual_at[8 * half] = residual[half];
      }
  }

  INLINE void store_sums(const Params& p, const Slab<VALUE_DIM>& sums) const {
    if constexpr (IN_PARTS) store_part(sums, p.value_dim);
    else store(sums, p.out.strides[2], p.value_dim);
  }

  // The merge does not read a part that saw no key, so here a factor of 0 need not give zeros.
  INLINE void store_part(const Slab<VALUE_DIM>& sums, int columns) const {
    UNROLL for (int e = 0; e < sums.SIZE; e += 2) {
      const int row = sums.row_of(e), column = slab_first_column() + sums.column_of(e);
      const float times = factor[sums.half_of(e)];
      if (row < rows_left && column < columns)
        *reinterpret_cast<float2*>(part_at + row * columns + column) = {sums.at[e] * times, sums.at[e + 1] * times};
    }
  }
};

// Between the same consumer in both blocks of a pair. Each block finishes the rows of two warps. It is used once.
struct Handover {
  float4 outs[VALUE_DIM / 8][64], ends[2][64];  // by 8 columns or by row, and by thread
  Barrier arrived;

  INLINE void init() { arrived.init(1), arrived.arrive_expecting(sizeof outs + sizeof ends); }

  // True in the block that finishes the warp's rows. Its `rows` and `sums` are then those of all keys.
  INLINE bool join(OutputRows& rows, Slab<VALUE_DIM>& sums) {
    const int thread = threadIdx.x % 64, finisher = warp_index() / 2 % 2;
    if (blockIdx.x % 2 != finisher) {
      wait_for_open_cluster();
      UNROLL for (int half = 0; half < 2; ++half)
        send(finisher, ends[half][thread], {rows.factor[half], rows.lse[half], rows.residual[half]}, arrived);
      UNROLL for (int n = 0; n < VALUE_DIM / 8; ++n) {
        const float* x = sums.at + 4 * n;
        send(finisher, outs[n][thread], {x[0], x[1], x[2], x[3]}, arrived);
      }
      return false;
    }
    arrived.wait(0);
    float own[2], theirs[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const RowEnd other{ends[half][thread].x, ends[half][thread].y, ends[half][thread].z};
      const float higher = max(rows.lse[half], other.lse), top = higher == -INF ? 0 : higher;
      own[half] = fast_exp((rows.lse[half] - top) + rows.residual[half]);
      theirs[half] = fast_exp((other.lse - top) + other.residual);
      const float total = own[half] + theirs[half];
      own[half] *= rows.factor[half], theirs[half] *= other.factor;
      rows.factor[half] = total == 0 ? 0 : fast_reciprocal(total);
      rows.lse[half] = top + fast_log2(total) * float(LN_2);
    }
    UNROLL for (int n = 0; n < VALUE_DIM / 8; ++n) {
      const float4 x = outs[n][thread];
      const Slab<8> more{x.x, x.y, x.z, x.w};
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
