// Where a sequence's keys lie along the first and third axes of a cache, with or without a table of pages.
#pragma once

#include "attention/common/sequence.h"

namespace ua {

struct Slot {
  int page, head, row;  // without pages, `page` is the place in the batch
};

// Of one KV head of one sequence.
struct Pages {
  const device int* table;
  int size, size_log2;  // the logarithm is -1 unless the size is a power of two
  int last_page;
  Slot start;  // of the first key, without pages

  static UA_INLINE Pages of(const thread Arguments& args, Sequence sequence, int kv_head) {
    const device int* table = (const device int*)args.block_table;
    return {kPaged ? table + long(sequence.index) * args.table_width : table, args.page_size, args.page_size_log2,
            args.pages - 1, {sequence.batch(), kv_head, sequence.k_start}};
  }

  // The sequence must have this key. Apple GPUs divide integers in software, hence the shift.
  UA_INLINE Slot slot_of(int key) const thread {
    if (!kPaged) return {start.page, start.head, start.row + key};
    const int entry = size_log2 >= 0 ? key >> size_log2 : key / size;
    const int page = table[entry];
    return {clamp(page, 0, last_page), start.head, key - entry * size};
  }
};

// The elements of one slot of an array.
template <class Element>
struct Strided {
  const device Element* data;
  long stride;

  static UA_INLINE Strided of(View<const Element> x, Slot slot) {
    return {x.at(slot.page, slot.head, slot.row), x.strides[3]};
  }

  UA_INLINE Element at(int index) const thread { return data[index * stride]; }
};

}  // namespace ua
