// Where the sums of the backward pass go: to the gradient or, if blocks share a walk (SPLIT_KV), to float32 parts that
// a last kernel adds up in order.
#pragma once
#include "attention/common/gradient_parts.cuh"
#include "attention/common/store.cuh"
#include "attention/sm90/producer.cuh"

// A warp's 16 rows from `first`. Those past the length get zeros.
template <int N>
INLINE void store_own_rows(const Work& work, int first, const Strided<Element>& gradient, const Strided<float>& parts,
                           const Fragment<N>& sums, int columns, float factor) {
  auto store = [&](const auto& array) {
    const auto to = OWNS_KEYS ? key_results(work.sequence, array, work.head, first)
                              : query_results(work.sequence, array, work.head, first);
    const int rows_left = OwnSource::length(work.sequence) - first - lane_row_offset();
    store_rows(to, columns, sums, {rows_left > 0 ? factor : 0, rows_left > 8 ? factor : 0});
  };
  if constexpr (SPLIT_KV) store(part_number(work.split, parts));
  else store(gradient);
}

KERNEL __launch_bounds__(PARTS_THREADS)
sum_parts(const __grid_constant__ Params p, const __grid_constant__ GradientParts parts) {
  if constexpr (SPLIT_KV) add_up_parts(p, parts, OWNS_KEYS, !WITH_DS || blockIdx.y);
}
