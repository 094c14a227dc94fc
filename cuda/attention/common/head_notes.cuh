// What passes/to_f16x2.cu finds out about all tokens of one KV head of one sequence, its queries included. The notes
// start as zeros. One more, before the first, has only `needs_simt`: whether any head does.
#pragma once
#include "attention/common/sequence.cuh"

struct HeadNotes {
  int needs_simt;       // its elements are too far apart in size for f16x2
  float largest[2][8];  // of q and of k, by 16 channels. Only Hopper's kernels ask for them

  static INLINE HeadNotes& of(const Params& p, const Sequence& sequence, int kv_head) {
    return p.head_notes[1 + i64(sequence.index) * p.kv_heads + kv_head];
  }
};
