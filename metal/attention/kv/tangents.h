// The `KvSource` of k and v, and one of their tangents. A call that has tangents has no pages and is not quantized.
#pragma once

#include "attention/common/kv_source.h"
#include "attention/tangents/dual.h"

namespace ua {

struct DualKvSource {
  KvSource value, tangent;

  static UA_INLINE DualKvSource of(const thread Arguments& args, Sequence sequence, int kv_head, Range wanted) {
    const int batch = sequence.batch();
    return {KvSource::of(args, sequence, kv_head, wanted),
            {tangent_tokens<kHeadDim>(kTk, args.tk, batch, kv_head, sequence.k_start, wanted.end),
             tangent_tokens<kValueDim>(kTv, args.tv, batch, kv_head, sequence.k_start, wanted.end)}};
  }

  UA_INLINE Dual<Keys> keys(ColumnTile tile) const thread { return {value.keys(tile), tangent.keys(tile)}; }
  UA_INLINE Dual<Values> values(ColumnTile tile) const thread { return {value.values(tile), tangent.values(tile)}; }

  UA_INLINE Dual<Operand<kHeadDim>> key_at(int j, Lane lane) const thread {
    return {value.key(j, lane), tangent.key(j, lane)};
  }

  UA_INLINE Dual<Operand<kValueDim>> value_at(int j, Lane lane) const thread {
    return {value.value(j, lane), tangent.value(j, lane)};
  }
};

}  // namespace ua
