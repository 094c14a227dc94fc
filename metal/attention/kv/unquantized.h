// A cache that holds the queries' type.
#pragma once

#include "attention/kv/pages.h"

namespace ua {

template <int Dim>
struct UnquantizedArray {
  using Item = Token<Dim>;

  View<const T> elements;

  UA_INLINE Item token(Slot slot, bool exists) const thread {
    return {elements.at(slot.page, slot.head, slot.row), kUnitStrides ? 1 : elements.strides[3], exists};
  }
};

using KeyArrays = UnquantizedArray<kHeadDim>;
using ValueArrays = UnquantizedArray<kValueDim>;

UA_INLINE KeyArrays key_arrays(const thread Arguments& args) { return {args.k}; }
UA_INLINE ValueArrays value_arrays(const thread Arguments& args) { return {args.v}; }

}  // namespace ua
