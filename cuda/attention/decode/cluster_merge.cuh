// The KV splits of a tile of 16 rows go to the CLUSTER blocks of one cluster, which merge them through each other's
// shared memory. That spares a small batch the wait for a second kernel, and gives the bits that it would.
//
// Block `row % CLUSTER` finishes a row, whether or not it has a split of its own.
#pragma once
#include "attention/decode/group_rows.cuh"
#include "core/cluster.cuh"

struct alignas(128) ClusterMerge {
  static constexpr int OWN_ROWS = 16 / CLUSTER;
  float outs[OWN_ROWS][CLUSTER][VALUE_DIM];  // by row and split
  RowTotal row_totals[OWN_ROWS][CLUSTER];
  Barrier arrived;

  // By all threads, as early as they can.
  INLINE void open(const GroupRows& rows, int splits) {
    if (threadIdx.x == 0) {
      const int own_rows = max(rows.count() - int(blockIdx.y) + CLUSTER - 1, 0) / CLUSTER;
      arrived.init(1), arrived.arrive_expecting(own_rows * splits * (sizeof outs[0][0] + sizeof(RowTotal)));
      publish_barriers();
    }
    __syncwarp();
    open_to_cluster();
  }

  // A warp's share of the block's split, which starts at `column`.
  template <int N>
  INLINE void hand_over(const GroupRows& rows, const PartialOutput<Softmax, N>& share, int column) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = lane_row_offset() + 8 * half, first = column + lane_column_offset();
      if (row >= rows.count()) continue;
      float2* to = reinterpret_cast<float2*>(outs[row / CLUSTER][blockIdx.y] + first);
      const float* pairs = share.out.at + 2 * half;
      UNROLL for (int n = 0; n < N / 8; ++n) send(row % CLUSTER, to[4 * n], {pairs[4 * n], pairs[4 * n + 1]}, arrived);
      if (first == 0) send(row % CLUSTER, row_totals[row / CLUSTER][blockIdx.y], share.totals[half], arrived);
    }
  }

  // By all of the block's `warps`.
  INLINE void finish(const Params& p, const GroupRows& rows, int splits, int warps) {
    constexpr int PARTS = MERGE_WARPS<VALUE_DIM, 1>;
    arrived.wait(0);
    for (int n = warp_index(); n < OWN_ROWS * PARTS; n += warps) {
      const int slot = n / PARTS, row = slot * CLUSTER + blockIdx.y;
      if (row >= rows.count()) break;
      const Head head{p, rows.sequence, rows.head(row)};
      merge_row<Softmax, 1>(head, rows.query(row), n % PARTS, row_totals[slot], outs[slot][0], VALUE_DIM, splits);
    }
  }
};

struct NoClusterMerge {};
