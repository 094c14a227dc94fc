// Sums over the scores that a bias is broadcast to, in tiles of ROWS queries and COLUMNS keys.
//
// A block owns a tile of dbias. It recomputes each tile of scores that the bias's tile is broadcast to, its terms, and
// adds up their gradients in a fixed order. If dbias has too few tiles to fill the GPU, several blocks each take a
// share of the terms, and `sum_shares` adds those up.
#pragma once
#include "attention/common/params.cuh"

// A place among the tiles of scores, or a count of them along each axis.
struct Tiles {
  TILES_FIELDS

  INLINE i64 count() const { return i64(batch) * heads * queries * keys; }
  INLINE Tiles place_of(i64 n) const {
    const u32 head = n / (i64(queries) * keys);
    const i64 tile = n - head * (i64(queries) * keys);
    return {int(head / heads), int(head % heads), int(tile / keys), int(tile % keys)};
  }
};

struct Shares { SHARES_FIELDS };

INLINE void store_share(const Params& p, const Shares& shares, const Tiles& own, int share,
                        const Wide (&sums)[ROWS][COLUMNS + 1]) {
  // A bias that is broadcast along queries or keys gets the sum along that side of the tile.
  const int rows_summed = shares.queries == 1 ? ROWS : 1, columns_summed = shares.keys == 1 ? COLUMNS : 1;
  for (int n = threadIdx.x; n < ROWS * COLUMNS; n += THREADS) {
    const int row = n / COLUMNS, column = n % COLUMNS, i = own.queries * ROWS + row, j = own.keys * COLUMNS + column;
    if (i >= shares.queries || j >= shares.keys) continue;
    Wide total = 0;
    for (int r = row; r < row + rows_summed; ++r) {
      Wide along_row = 0;
      for (int c = column; c < column + columns_summed; ++c) along_row += sums[r][c];
      total += along_row;
    }
    const i64 head = (i64(share) * shares.owned.batch + own.batch) * shares.owned.heads + own.heads;
    const i64 index = (head * shares.queries + i) * shares.keys + j;
    if (shares.count > 1) shares.partial[index] = total;
    else p.dbias.data[index] = narrow<BiasElement>(total);
  }
}

KERNEL __launch_bounds__(THREADS) sum_shares(const __grid_constant__ Params p, const __grid_constant__ Shares shares) {
  const i64 size = i64(shares.owned.batch) * shares.owned.heads * shares.queries * shares.keys;
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= size) return;
  Wide total = 0;
  for (int share = 0; share < shares.count; ++share) total += shares.partial[share * size + index];
  p.dbias.data[index] = narrow<BiasElement>(total);
}
