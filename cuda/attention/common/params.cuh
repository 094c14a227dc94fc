// The first argument of every attention kernel. Its fields, like those of the others, are described in the host's
// attention/common/arguments.py. params.py supplies Element, BiasElement and a constant for each option.
// q, k, v, out, dout, dq, dk and dv have aligned rows of whole 16-byte vectors.
#pragma once

using Wide = WideOf<Element>;

#include "attention/common/block_mask.cuh"
#include "attention/common/kv_cache.cuh"
#include "attention/common/score_mod.cuh"

// The keys that a tile of queries may see, and among them an interval that all of its queries do see.
struct alignas(16) KeySpan {
  int begin, end, unmasked_begin, unmasked_end;

  INLINE bool is_empty() const { return end <= begin; }
  INLINE bool overlaps(int first, int count) const { return max(begin, first) < min(end, first + count); }
  INLINE bool is_unmasked(int first, int count) const {
    return first >= unmasked_begin && first + count <= unmasked_end;
  }

  // For the queries of both.
  INLINE KeySpan joined(const KeySpan& other) const {
    return {min(begin, other.begin), max(end, other.end), max(unmasked_begin, other.unmasked_begin),
            min(unmasked_end, other.unmasked_end)};
  }
};

// The caller's batch axes are flattened into one. A mask or bias may be broadcast along only some of them, and each
// such axis is a `Repeat`: `times` sequences, `step` apart, read the same entry of the array. With a batch of [2, 3]
// and a mask of [1, 3], it is {2, 3}: sequences 0 and 3 read entry 0, 1 and 4 read entry 1, and so on.
struct Repeat { REPEAT_FIELDS };

constexpr int TILE_COUNTERS = 3;

struct Params {
  PARAMS_FIELDS

  // Along the array's first axis, whose stride is 0 if all sequences share one entry.
  INLINE int mask_entry(int sequence) const { return entry<0, MASK_REPEATS>(sequence); }
  INLINE int bias_entry(int sequence) const { return entry<MASK_REPEATS, BIAS_REPEATS>(sequence); }

  // The inverse of `bias_entry`: number `n` of the sequences that read an entry.
  INLINE int reader_of_bias(u32 entry, u32 n) const {
    UNROLL for (int r = BIAS_REPEATS - 1; r >= 0; --r) {
      const auto [times, step] = repeats[MASK_REPEATS + r];
      entry = (entry / step * times + n % times) * step + entry % step;
      n /= times;
    }
    return entry + n;
  }

  template <int FIRST, int COUNT> INLINE int entry(u32 sequence) const {
    UNROLL for (int r = FIRST; r < FIRST + COUNT; ++r) {
      const auto [times, step] = repeats[r];
      sequence = sequence / (times * step) * step + sequence % step;
    }
    return sequence;
  }
};
