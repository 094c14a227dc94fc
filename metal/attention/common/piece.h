// The part of a kernel's outputs that one launch writes. A long call is cut into pieces, so that macOS does not take it
// for a hung one. A piece is a box of entries, heads and tokens, and its outputs begin at the box's corner.
#pragma once

#include "core/kernel.h"

namespace ua {

struct Piece {
  // The threadgroup's place along the outputs' first axis.
  static UA_INLINE int entry(const thread Arguments& args, Thread t) { return args.first_entry + int(t.group.z); }

  // Whether it has any of the tokens from `low` to `high`. Only packed tiles may reach beyond it.
  static UA_INLINE bool has_tokens(const thread Arguments& args, int low, int high) {
    return !kPacked || (high >= args.first_token && low < args.end_token);
  }

  template <class Element>
  static UA_INLINE device Element* row_of(const thread Arguments& args, View<Element> x, int entry, int head,
                                          int token) {
    return x.at(entry - args.first_entry, head - args.first_head, token - args.first_token);
  }
};

}  // namespace ua
