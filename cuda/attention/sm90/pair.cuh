// Two KV splits of a tile go to the two blocks of a cluster, which merge them through each other's shared memory. That
// needs neither a workspace nor a second kernel.
#pragma once
#include "attention/common/split_kv.cuh"
#include "core/cluster.cuh"

// Between the same consumer in both blocks. Each block finishes the rows of two warps. It is used once.
template <int N> struct PairExchange {
  float4 outs[N / 8][64], totals[64];  // by 8 columns, and by thread
  Barrier arrived;

  INLINE void init() { arrived.init(1), arrived.arrive_expecting(sizeof outs + sizeof totals); }

  // True in the block that finishes the warp's rows, where `own` is then over all keys.
  template <class Softmax> INLINE bool merge(const Params& p, PartialOutput<Softmax, N>& own) {
    const int thread = threadIdx.x % 64, finisher = warp_index() / 2 % 2;
    if (blockIdx.x % 2 != finisher) {
      wait_for_open_cluster();
      const auto [upper, lower] = own.totals;
      send(finisher, totals[thread], {upper.row_max, upper.sum, lower.row_max, lower.sum}, arrived);
      UNROLL for (int n = 0; n < N / 8; ++n) send(finisher, outs[n][thread], own.out.four(n), arrived);
      return false;
    }
    arrived.wait(0);
    const float4 both = totals[thread];
    PartialOutput<Softmax, N> other{{{both.x, both.y}, {both.z, both.w}}};
    UNROLL for (int n = 0; n < N / 8; ++n) other.out.set_four(n, outs[n][thread]);
    own.merge(p, other);
    return true;
  }
};

struct NoExchange {
  INLINE void init() {}
};
