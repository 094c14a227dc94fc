// Which scores of a partial tile are hidden: by `causal`, `window`, the lengths, a boolean mask or a sparse one.
#pragma once

#include "attention/common/tile_walk.h"

namespace ua {

constant constexpr uint kAllVisible = (1u << kScores) - 1;

// Of the scores of one fragment.
struct Visibility {
  uint bits;
  int last_column;  // counted from the fragment's first. Those after it are hidden, and may lie outside the arrays

  UA_INLINE bool any() const thread { return bits != 0; }
  UA_INLINE bool has(int e) const thread { return ((bits >> e) & 1) != 0; }

  UA_INLINE void clear_where(Fragment values, float hiding) thread {
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      if (values.at[e] == hiding) bits &= ~(1u << e);
    }
  }

  UA_INLINE void fill_hidden(thread Fragment& values, float fill) const thread {
    if (bits == kAllVisible) return;
    UA_UNROLL for (int e = 0; e < kScores; ++e) values.at[e] = has(e) ? values.at[e] : fill;
  }

  // A fragment of a [entries, H, Tq, Tk] mask or bias. Some score must be visible. The columns after `last_column`
  // repeat that one, so that no load leaves the array and none needs a branch of its own.
  template <class Element, bool kKeysOnRows>
  UA_INLINE Fragment gather(View<const Element> x, int entry, int head, Place<kKeysOnRows> place) const thread {
    const device Element* first = x.at(entry, head, place.query(0), place.key(0));
    const long stride = x.strides[kKeysOnRows ? 2 : 3];
    Fragment values;
    if (stride == 1 && last_column >= Fragment::column_of(kScores - 1)) {
      UA_UNROLL for (int e = 0; e < kScores; ++e) values.at[e] = float(first[Fragment::column_of(e)]);
    } else {
      UA_UNROLL for (int e = 0; e < kScores; ++e) {
        values.at[e] = float(first[min(Fragment::column_of(e), last_column) * stride]);
      }
    }
    return values;
  }
};

struct Mask {
  Head head;
  int entry;  // along the first axis of the boolean mask
  BlockMask blocks;

  static UA_INLINE Mask of(const thread Arguments& args, Head head) {
    const int sequence = head.sequence.index;
    return {head, kMaskRepeats ? int(args.mask_entries[sequence]) : sequence, BlockMask::of(args, head)};
  }

  template <bool kKeysOnRows>
  UA_INLINE Visibility visibility(const thread Arguments& args, ColumnTile tile,
                                  Place<kKeysOnRows> place) const thread {
    const int width = Fragment::column_of(kScores - 1);
    if (!tile.is_partial) return {kAllVisible, width};

    const Range range =
        kKeysOnRows ? head.sequence.queries_for(place.row, place.row) : head.sequence.keys_for(place.row, place.row);
    Visibility visible = {kAllVisible, range.end - 1 - place.column};
    if (place.column < range.begin || visible.last_column < width) {
      UA_UNROLL for (int e = 0; e < kScores; ++e) {
        const int column = place.column + Fragment::column_of(e);
        if (column < range.begin || column >= range.end) visible.bits ^= 1u << e;
      }
    }
    if (kMask && visible.any()) visible.clear_where(visible.gather(args.mask, entry, head.index, place), 0.0f);
    if (kBlockMask) visible.bits = blocks.hide(args, visible.bits, place);
    return visible;
  }
};

}  // namespace ua
