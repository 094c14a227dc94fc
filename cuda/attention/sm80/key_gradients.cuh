// Where the dk and dv of a block go. With SPLIT_HEADS the heads of a group are shared out, so that few KV heads fill
// the GPU. `Params` then has each share as a KV head of its own, and a last kernel adds up their parts.
#pragma once
#include "attention/common/blocks.cuh"
#include "attention/common/gradient_parts.cuh"
#include "attention/common/rows.cuh"

// The one in the arrays.
INLINE int kv_head_of(const Block& block, const GradientParts& parts) {
  return SPLIT_HEADS ? block.head / parts.count : block.head;
}

// The block's rows of dk, or of dv.
INLINE auto key_gradients(const Params& p, const Block& block, const GradientParts& parts, bool of_keys) {
  auto rows = [&](const auto& all) { return key_results(block.sequence, all, kv_head_of(block, parts), block.first); };
  if constexpr (SPLIT_HEADS) return rows(part_number(block.head % parts.count, of_keys ? parts.of_ds : parts.of_p));
  else return rows(of_keys ? p.dk : p.dv);
}

KERNEL __launch_bounds__(PARTS_THREADS)
sum_parts(const __grid_constant__ Params p, const __grid_constant__ GradientParts parts) {
  if constexpr (SPLIT_HEADS) add_up_parts(p, parts, true, blockIdx.y);
}
