// Decoding has too few rows to fill the GPU, so several threadgroups share a row's keys. Each takes one KV split, and
// passes/merge.metal joins their results.
#pragma once

#include "attention/common/row_end.h"
#include "attention/common/tile_walk.h"

namespace ua {

// The whole tiles of `walk` that one split takes, which may be none.
// They depend on the sequence's own keys alone, so neither the batch nor a cache's padding changes a bit of its result.
UA_INLINE TileWalk split_kv(const thread Arguments& args, TileWalk walk, int split) {
  const int begin = walk.visible.begin, count = max(walk.visible.end, begin) - begin;
  const int one_tile_each = args.max_kv_splits * kTileColumns;
  const int length = max(args.min_split_keys, (count + one_tile_each - 1) / one_tile_each * kTileColumns);
  walk.visible = {begin + min(split * length, count), begin + min((split + 1) * length, count)};
  return walk;
}

// What passes/merge.metal makes of a row's only split, step for step, so that a short cache gets the bits of a padded
// one from a single launch. The factor is for the split's own normalised result.
UA_INLINE RowEnd merge_only_split(RowEnd split, float sink) {
  const float shift = shift_of(split.row_max);
  const float weight = precise::exp(split.row_max - shift) * split.sum_with_remainder();
  RowEnd end = finish_row(split.row_max, 0.0f, weight, sink);
  end.factor = end.share(weight, shift);
  return end;
}

}  // namespace ua
