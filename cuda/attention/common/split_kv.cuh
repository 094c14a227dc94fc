// Merging results over KV splits, which are disjoint sets of a row's keys: between warps, between the blocks of a
// cluster, and through global memory in a second kernel. A result keeps its maximum and its sum apart, as their lse
// would lose the sum under a huge bias.
#pragma once
#include "attention/common/softmax.cuh"
#include "attention/common/store.cuh"

// Splits are merged in order within each group of so many, and then the groups in order. So a block may take one split,
// a group or all of them, and the result has the same bits.
constexpr int SPLIT_GROUP = 4;
constexpr int MERGE_THREADS = 128;
constexpr int MERGE_BLOCKS = 8;  // on an SM. Aiming for more, ptxas has no registers to start all loads at once

// The softmax of one row over some of its keys.
struct alignas(8) RowTotal {
  float row_max = -INF, sum = 0;

  // Adds a sum over the other keys to one over these.
  struct Merger {
    float own_rescale, other_rescale;
    INLINE void operator()(float& own, float other) const { own = fmaf(other, other_rescale, own * own_rescale); }
  };

  // Returns what does the same for the weighted values. Merging with an empty total is exact.
  INLINE Merger merge(const Params& p, RowTotal other) {
    const float common = max(row_max, other.row_max);
    auto rescale = [&](float own) { return own == -INF ? 0 : fast_exp2((own - common) * logit_scale_log2(p)); };
    const Merger merger{rescale(row_max), rescale(other.row_max)};
    row_max = common;
    merger(sum, other.sum);
    return merger;
  }

  // The row is query i.
  template <class Softmax> INLINE RowEnd finish(const Head& head, int i) const {
    return finish_row(head, row_max, i < head.sequence.q_len ? sum : 0, Softmax::WEIGHT_AT_MAX);
  }
};

// The workspace in which blocks leave their results for `merge_splits`.
struct KvSplits { KV_SPLITS_FIELDS };

// The totals of a lane's two rows, and N columns of their weighted values, not yet divided by the sums.
template <class Softmax, int N> struct PartialOutput {
  RowTotal totals[2];
  Fragment<N> out = {};

  static INLINE PartialOutput of(const Softmax& softmax, Fragment<N> out) {
    out.scale_rows({softmax.correction(0), softmax.correction(1)});
    return {{{softmax.row_max[0], softmax.row_sum(0)}, {softmax.row_max[1], softmax.row_sum(1)}}, out};
  }

  INLINE void merge(const Params& p, const PartialOutput& other) {
    const RowTotal::Merger mergers[2] = {totals[0].merge(p, other.totals[0]), totals[1].merge(p, other.totals[1])};
    UNROLL for (int e = 0; e < out.SIZE; ++e) mergers[out.half_of(e)](out.at[e], other.out.at[e]);
  }

  INLINE RowEnd finish(const Head& head, int half, int i) const {
    return totals[half].template finish<Softmax>(head, i);
  }

  // Leaves the lane's row `half`, which is `row` in the order of lse, as columns from `column` on of `block`'s result.
  INLINE void store(const Params& p, const KvSplits& splits, int block, int half, i64 row, bool exists,
                    int column = 0) const {
    const i64 slot = row * splits.blocks + block;
    store_row(splits.outs + slot * p.value_dim + column, exists, p.value_dim - column, out, half, 1);
    if (exists && column + lane_column_offset() == 0) splits.totals[slot] = totals[half];
  }
};

// The same for four columns of one row.
struct PartialColumns {
  RowTotal total;
  Vector<float> out = {};

  INLINE void merge(const Params& p, const PartialColumns& other) {
    const RowTotal::Merger merger = total.merge(p, other.total);
    UNROLL for (int e = 0; e < 4; ++e) merger(out.at[e], other.out.at[e]);
  }

  INLINE PartialColumns of_lane(int lane) const {
    auto get = [&](float x) { return __shfl_sync(ALL_LANES, x, lane); };
    return {{get(total.row_max), get(total.sum)}, {get(out.at[0]), get(out.at[1]), get(out.at[2]), get(out.at[3])}};
  }
};

// A warp takes columns of one row. Where few rows have many single splits, the call waits for the merge, so STRANDS of
// the warp each fetch and merge a group at the same time. This is number `part` of the warps for query i.
template <class Softmax, int PER_BLOCK, int STRANDS>
INLINE void merge_row(const Head& head, int i, int part, const RowTotal* totals, const float* outs, int blocks) {
  constexpr int LANES = 32 / STRANDS;
  const Params& p = head.p;
  const int strand = lane_index() / LANES, lane = lane_index() % LANES, column = 4 * (part * LANES + lane);
  outs += min(column, p.value_dim - 4);

  PartialColumns all;
  NO_UNROLL for (int first = 0; first < blocks; first += STRANDS * SPLIT_GROUP) {
    PartialColumns results[SPLIT_GROUP];
    const int own = first + strand * SPLIT_GROUP;
    UNROLL for (int n = 0; n < SPLIT_GROUP; ++n)
      if (own + n < blocks) results[n] = {totals[own + n], Vector<float>::load(outs + u32((own + n) * p.value_dim))};
    if constexpr (PER_BLOCK == 1) {
      PartialColumns& group = results[0];
      UNROLL for (int n = 1; n < SPLIT_GROUP; ++n) group.merge(p, results[n]);
      UNROLL for (int n = 0; n < STRANDS; ++n) all.merge(p, STRANDS == 1 ? group : group.of_lane(n * LANES + lane));
    } else {
      UNROLL for (const PartialColumns& group : results) all.merge(p, group);
    }
  }
  if (strand > 0 || column >= p.value_dim) return;

  const RowEnd end = all.total.finish<Softmax>(head, i);
  struct alignas(4 * sizeof(Element)) Four { Element at[4]; } out;
  UNROLL for (int e = 0; e < 4; ++e) out.at[e] = narrow<Element>(end.factor == 0 ? 0 : all.out.at[e] * end.factor);
  using Bits = Choose<sizeof out == 8, uint2, uint4>;
  *reinterpret_cast<Bits*>(head.sequence.query_row(p.out, head.index, i) + column) = __builtin_bit_cast(Bits, out);
  if (column == 0 && p.lse) p.lse[head.sequence.row_index(p, head.index, i)] = end.lse;
}

// The body of the second kernel. `blocks_of(head, i)` says how many blocks have left a result for a row; if one, that
// block has stored the output itself.
template <class Softmax, int COLUMNS, int PER_BLOCK, class Count>
INLINE void merge_splits(const Params& p, const KvSplits& splits, Count blocks_of) {
  constexpr int STRANDS = PER_BLOCK == 1 ? 4 : 1, WARPS = ceil_div(COLUMNS, 128);
  constexpr int WARPS_IN_STRANDS = ceil_div(COLUMNS * STRANDS, 128);
  const u32 warp = blockIdx.x * (MERGE_THREADS / 32) + warp_index();
  const bool in_strands = STRANDS > 1 && splits.in_strands;
  const u32 row = in_strands ? warp / WARPS_IN_STRANDS : warp / WARPS;
  const int token = row % p.q_len, batch = row / p.q_len / p.heads;
  if (batch >= (PACKED ? 1 : p.batch)) return;
  const int index = PACKED ? last_sequence_up_to(p, token, [&](int b) { return p.cu_seqlens_q[b]; }) : batch;
  const Head head{p, Sequence::of(p, index), int(row / p.q_len % p.heads)};
  const int i = token - head.sequence.q_start;
  const int blocks = !PACKED || u32(i) < head.sequence.q_rows ? blocks_of(head, i) : 1;
  const i64 slot = i64(row) * splits.blocks;
  wait_for_earlier_grid();  // only the results come from it. Even without work, this grid must not end before it
  if (blocks == 1) return;
  const RowTotal* totals = splits.totals + slot;
  const float* outs = splits.outs + slot * p.value_dim;
  if (in_strands) merge_row<Softmax, PER_BLOCK, STRANDS>(head, i, warp % WARPS_IN_STRANDS, totals, outs, blocks);
  else merge_row<Softmax, PER_BLOCK, 1>(head, i, warp % WARPS, totals, outs, blocks);
}
