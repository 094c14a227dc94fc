// Keys and values as a cache stores them: in pages, quantized, or both (`block_table` and `kv_format` in problems.py).
// The module says which: PAGED, QUANTIZED_BITS (0 if they are elements) and FP8.
#pragma once
#include "attention/common/dequantize.cuh"
#include "core/divisor.cuh"

// What the cache's arrays are made of.
using StoredUnit = Choose<QUANTIZED_BITS == 0, Element, Choose<FP8, u8, u32>>;

// Along the first and the third axis of the cache's arrays.
struct TokenPlace { int page, row; };

// The keys, or the values.
struct StoredArray {
  STORED_ARRAY_FIELDS

  // Columns `first` to `first + COUNT - 1` of a token, which lie in one group. IN_VECTORS, they are read as one or two
  // aligned words.
  template <int COUNT, bool IN_VECTORS>
  INLINE void read(TokenPlace at, int head, int first, Element (&to)[COUNT]) const {
    const StoredUnit* row = data.row(at.page, head, at.row);
    if constexpr (QUANTIZED_BITS == 0) {
      if constexpr (IN_VECTORS) Vector<Element>::load(reinterpret_cast<const Element*>(row) + first).store(to);
      else to[0] = reinterpret_cast<const Element*>(row)[first * data.strides[3]];
    } else {
      auto of_group = [&](const auto& x) { return x.row(at.page, head, at.row)[(first >> group_shift) * x.strides[3]]; };
      using Group = Dequantizer<Element, ScaleElement>;
      const Group group = Group::of(of_group(scales), FP8 ? ScaleElement{} : of_group(biases));
      UNROLL for (int n = 0; n < COUNT; ++n) to[n] = group.element(code_at<COUNT, IN_VECTORS>(row, first, n));
    }
  }

  template <int COUNT, bool IN_VECTORS, class Unit> INLINE u32 code_at(const Unit* row, u32 first, int n) const {
    constexpr u32 PER_WORD = 32 / (QUANTIZED_BITS ? QUANTIZED_BITS : 1);
    __builtin_assume(first % COUNT == 0);
    if constexpr (FP8 && !IN_VECTORS) return row[first * data.strides[3]];
    const u32 index = first / PER_WORD + n / PER_WORD, place = first % PER_WORD + n % PER_WORD;
    const u32 word = reinterpret_cast<const u32*>(row)[IN_VECTORS ? index : index * data.strides[3]];
    return (word >> place * QUANTIZED_BITS) % (1 << QUANTIZED_BITS);
  }
};

struct KvCache {
  KV_CACHE_FIELDS

  // Of key j of a sequence, which without pages starts at `start`. Entries of the table are clamped.
  INLINE TokenPlace place(int sequence, TokenPlace start, int j) const {
    return place_by(entry(sequence, j), start, j);
  }

  // The same in two steps, of which the first loads.
  INLINE int entry(int sequence, int j) const {
    return PAGED ? table[i64(sequence) * table_columns + page_size.quotient(j)] : 0;
  }
  INLINE TokenPlace place_by(int entry, TokenPlace start, int j) const {
    if constexpr (!PAGED) return {start.page, start.row + j};
    return {clamp(entry, 0, pages - 1), int(page_size.remainder(j))};
  }
};
