// Keys and values that are found a token at a time: in pages or not, and in the format that the host picks as
// KV_FORMAT. That file defines `KeyArrays` and `ValueArrays`, whose `token` reads a slot, and makes them.
#pragma once

#include "attention/kv/pages.h"
#include KV_FORMAT

namespace ua {

// Consecutive tokens of one head. Those outside the wanted range read as zeros, and their pages are not looked up.
template <class Arrays>
struct CachedTokens {
  using Item = typename Arrays::Item;

  Arrays arrays;
  Pages pages;
  int first_wanted;
  int first, count;

  UA_INLINE CachedTokens from(int skipped) const thread {
    return {arrays, pages, first_wanted, first + skipped, count - skipped};
  }

  UA_INLINE Item token(int index) const thread {
    const bool exists = index < count && first + index >= first_wanted;
    return arrays.token(exists ? pages.slot_of(first + index) : Slot{0, 0, 0}, exists);
  }
};

using Keys = CachedTokens<KeyArrays>;
using Values = CachedTokens<ValueArrays>;

UA_INLINE Keys keys_of(const thread Arguments& args, Sequence sequence, int kv_head, Range wanted) {
  return {key_arrays(args), Pages::of(args, sequence, kv_head), wanted.begin, 0, wanted.end};
}

UA_INLINE Values values_of(const thread Arguments& args, Sequence sequence, int kv_head, Range wanted) {
  return {value_arrays(args), Pages::of(args, sequence, kv_head), wanted.begin, 0, wanted.end};
}

}  // namespace ua
