// What split.cu finds out about all tokens of one KV head of one sequence, its queries included. They start as zeros.
// One more, before the first, has only `unsplittable`: whether any head is.
#pragma once
#include "attention/sequence.cuh"

struct HeadNotes {
  int unsplittable;
  float largest[2][8];  // of q and of k, by 16 channels. Only Hopper's kernels ask for them

  static INLINE HeadNotes& of(const Params& p, const Sequence& sequence, int kv_head) {
    return p.head_notes[1 + i64(sequence.index) * p.kv_heads + kv_head];
  }
};
