// Which query and which key each element of a fragment of scores belongs to.
#pragma once
#include "core/fragment.cuh"

// `row` and `column` are those of the lane's first element.
template <bool KEYS_ON_ROWS> struct FragmentPlace {
  int row, column;

  static INLINE FragmentPlace of(int fragment_row, int fragment_column) {
    return {fragment_row + lane_row_offset(), fragment_column + lane_column_offset()};
  }
  INLINE int row_of(int e) const { return row + Fragment<8>::row_of(e); }
  INLINE int column_of(int e) const { return column + Fragment<8>::column_of(e); }
  INLINE int query(int e) const { return KEYS_ON_ROWS ? column_of(e) : row_of(e); }
  INLINE int key(int e) const { return KEYS_ON_ROWS ? row_of(e) : column_of(e); }
};
using QueriesByKeys = FragmentPlace<false>;
using KeysByQueries = FragmentPlace<true>;
