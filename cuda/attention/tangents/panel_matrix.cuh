// A matrix in shared memory as wgmma reads it, which threads fetch as they do a `SharedMatrix`.
#pragma once
#include "core/mma.cuh"
#include "core/wgmma.cuh"

template <int COUNT, int DIM> struct PanelMatrix : Panels<COUNT, DIM> {
  template <int FETCHERS> INLINE void fetch(Rows<Element> from, int columns, int thread) {
    fetch_rows<FETCHERS, 0, COUNT>(from, columns, thread);
  }

  // SOME rows from row FIRST on. Eight threads take a row of a panel. What `from` lacks becomes zeros.
  template <int FETCHERS, int FIRST, int SOME, class T> INLINE void fetch_rows(Rows<T> from, int columns, int thread) {
    constexpr int ROWS_AT_ONCE = FETCHERS / 8;
    static_assert(sizeof(T) == 2 && SOME % ROWS_AT_ONCE == 0 && ROWS_AT_ONCE % 8 == 0);
    const int own_row = u32(thread) / 8, own_column = u32(thread) % 8 * 8;
    const T* source = from.first + own_row * from.stride + own_column;
    const u32 to = this->address(FIRST + own_row, own_column);
    UNROLL for (int row = 0; row < SOME; row += ROWS_AT_ONCE, source += ROWS_AT_ONCE * from.stride)
      UNROLL for (int column = 0; column < DIM; column += 64)
        copy_async(to + column / 64 * this->PANEL_BYTES + row * 128, source + column,
                   row < from.count - own_row && (column + 64 <= columns || column + own_column < columns));
  }

  // The right operand of mma.sync, from 16 rows by 16 columns.
  template <bool RIGHT> INLINE Piece transposed_piece(int row, int column) const {
    static_assert(RIGHT);
    u32 at[4];
    load_matrices<true>(at, this->address(row + lane_index() % 16, column + lane_index() / 16 * 8));
    return {at[0], at[2], at[1], at[3]};
  }
};
