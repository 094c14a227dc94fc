// Decoding has too few rows to fill the GPU, so several threadgroups share a row's keys. Each takes one KV split, and
// passes/merge.metal joins their results.
#pragma once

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

}  // namespace ua
