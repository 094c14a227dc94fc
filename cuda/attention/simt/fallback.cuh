// Behind the f16x2 kernels, the SIMT ones do again the heads whose elements are too far apart in size for those.
#pragma once
#include "attention/common/head_notes.cuh"
#include "core/threads.cuh"

INLINE bool follows_f16x2(const Params& p) { return SAME<Element, float> && p.head_notes; }

// Calls `body` with the number of each of the block's tiles, of `count` in all. As a head is seldom left over, the grid
// behind f16x2 is small, and a block takes many tiles.
template <class Do> INLINE void for_each_tile(const Params& p, int count, Do body) {
  wait_for_earlier_grid();
  if (follows_f16x2(p) && !p.head_notes->needs_simt) return;
  NO_UNROLL for (int number = blockIdx.x; number < count; number += gridDim.x) body(number);
}

INLINE bool is_done(const Params& p, const Sequence& sequence, int kv_head) {
  return follows_f16x2(p) && !HeadNotes::of(p, sequence, kv_head).needs_simt;
}
