// Keys and values as a cache stores them: in pages, quantized, or both (`block_table` and `kv_format` in problems.py).
// The module says which: PAGED, QUANTIZED_BITS (0 if they are elements) and FP8.
#pragma once
#include "core/divisor.cuh"

// What the cache's arrays are made of.
using StoredUnit = Choose<QUANTIZED_BITS == 0, Element, Choose<FP8, u8, u32>>;

// Along the first and the third axis of the cache's arrays.
struct TokenPlace { int page, row; };

INLINE float from_e4m3(u32 bits) {
  const float magnitude = 256 * widen(f16{u16(bits % 128 << 7)});  // float16 has one more bit of exponent
  return bits % 128 == 127 ? INF - INF : bits & 128 ? -magnitude : magnitude;
}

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
      const int group = first >> group_shift;
      const WideOf<Element> scale = widen(scales.row(at.page, head, at.row)[group * scales.strides[3]]);
      const WideOf<Element> bias = FP8 ? 0 : widen(biases.row(at.page, head, at.row)[group * biases.strides[3]]);
      UNROLL for (int n = 0; n < COUNT; ++n) {
        const u32 code = code_at<COUNT, IN_VECTORS>(row, first, n);
        to[n] = narrow<Element>(FP8 ? scale * from_e4m3(code) : scale * code + bias);
      }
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
    if constexpr (!PAGED) return {start.page, start.row + j};
    const int page = table[i64(sequence) * table_columns + page_size.quotient(j)];
    return {clamp(page, 0, pages - 1), int(page_size.remainder(j))};
  }
};
