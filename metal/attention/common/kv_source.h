// The KV source: where key j of a sequence is, and how it becomes an operand. No other file touches k or v.
//
// Kernels rely on this much. `Keys` and `Values` have `count` tokens, and `token(n)` finds one. A token gives its
// elements as quads of the queries' type, through the three functions of `Token`. A thread that copies a tile stays
// within one token, so it finds a token once for each tile.
#pragma once

#include "attention/common/tile_walk.h"

namespace ua {

// Over dense arrays of any strides.
struct KvSource {
  using Keys = Tokens<kHeadDim>;
  using Values = Tokens<kValueDim>;

  Keys all_keys;
  Values all_values;

  // Keys from `end` on read as zeros.
  static UA_INLINE KvSource of(const thread Arguments& args, Sequence sequence, int kv_head, int end) {
    return {Keys::of(args.k, sequence.batch(), kv_head, sequence.k_start, end),
            Values::of(args.v, sequence.batch(), kv_head, sequence.k_start, end)};
  }

  UA_INLINE Keys keys(ColumnTile tile) const thread { return all_keys.from(tile.first); }
  UA_INLINE Values values(ColumnTile tile) const thread { return all_values.from(tile.first); }

  UA_INLINE Token<kHeadDim> whole_key(int j) const thread { return all_keys.token(j); }

  UA_INLINE Operand<kHeadDim> key(int j, Lane lane) const thread {
    return Operand<kHeadDim>::load(all_keys.token(j), lane);
  }

  UA_INLINE Operand<kValueDim> value(int j, Lane lane) const thread {
    return Operand<kValueDim>::load(all_values.token(j), lane);
  }
};

}  // namespace ua
