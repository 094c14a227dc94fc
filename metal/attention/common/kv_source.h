// The KV source: where key j of a sequence is, and how it becomes an operand. Only the files of kv/ touch k or v.
//
// The host picks one of them as KV_STORAGE, which defines `Keys`, `Values`, `keys_of` and `values_of`. Kernels rely on
// this much. `Keys` and `Values` have `count` tokens, and `token(n)` finds one. A token gives its elements as quads of
// the queries' type. A thread that copies a tile stays within one token, so it finds a token once for each tile.
#pragma once

#include "attention/common/tile_walk.h"
#include KV_STORAGE

namespace ua {

struct KvSource {
  Keys all_keys;
  Values all_values;

  // Of the keys in `wanted`. A tile that reaches beyond them gets zeros there.
  static UA_INLINE KvSource of(const thread Arguments& args, Sequence sequence, int kv_head, Range wanted) {
    return {keys_of(args, sequence, kv_head, wanted), values_of(args, sequence, kv_head, wanted)};
  }

  UA_INLINE Keys keys(ColumnTile tile) const thread { return all_keys.from(tile.first); }
  UA_INLINE Values values(ColumnTile tile) const thread { return all_values.from(tile.first); }

  UA_INLINE Keys::Item whole_key(int j) const thread { return all_keys.token(j); }

  UA_INLINE Operand<kHeadDim> key(int j, Lane lane) const thread {
    return Operand<kHeadDim>::load(all_keys.token(j), lane);
  }

  UA_INLINE Operand<kValueDim> value(int j, Lane lane) const thread {
    return Operand<kValueDim>::load(all_values.token(j), lane);
  }
};

}  // namespace ua
