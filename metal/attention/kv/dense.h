// Keys and values of the queries' type, each sequence's one after another, in arrays of any strides.
// No tile may start before the wanted keys.
#pragma once

#include "attention/common/sequence.h"

namespace ua {

using Keys = Tokens<kHeadDim>;
using Values = Tokens<kValueDim>;

UA_INLINE Keys keys_of(const thread Arguments& args, Sequence sequence, int kv_head, Range wanted) {
  return Keys::of(args.k, sequence.batch(), kv_head, sequence.k_start, wanted.end);
}

UA_INLINE Values values_of(const thread Arguments& args, Sequence sequence, int kv_head, Range wanted) {
  return Values::of(args.v, sequence.batch(), kv_head, sequence.k_start, wanted.end);
}

}  // namespace ua
