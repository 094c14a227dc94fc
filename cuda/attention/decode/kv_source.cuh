// The KV source of the kernels that read a cache where it is. Pages are copied a row at a time. Quantized rows pass
// through registers, and reach shared memory as elements. tile_feed.cuh has faster ways for decoding.
#pragma once
#include "attention/common/kv_source.cuh"
#include "core/matrix.cuh"

// As `Rows`. `count` is at least 1, and at most what the sequence has.
struct StoredRows {
  const KvCache& cache;
  const StoredArray& array;
  const Sequence& sequence;
  int head, first, count, column;

  INLINE StoredRows only(int rows) const { return {cache, array, sequence, head, first, rows, column}; }
  INLINE StoredRows from_column(int more) const { return {cache, array, sequence, head, first, count, column + more}; }

  INLINE TokenPlace place_of(int row) const {
    return cache.place(sequence.index, {sequence.batch(), sequence.k_start}, first + min(row, count - 1));
  }

  // As `SharedMatrix::fetch`.
  template <int THREADS, int ROWS, int COLUMNS>
  INLINE void copy_to(SharedMatrix<Element, ROWS, COLUMNS>& to, int columns, int thread) const {
    using Tile = typename SharedMatrix<Element, ROWS, COLUMNS>::Tile;
    constexpr int ROWS_AT_ONCE = THREADS / Tile::PERMUTED, WIDTH = Vector<Element>::SIZE;
    if constexpr (QUANTIZED_BITS == 0) {
      const int own = thread / Tile::PERMUTED;
      TokenPlace places[ceil_div(ROWS, ROWS_AT_ONCE)];  // all are looked up before the thread waits for any
      UNROLL for (int row = 0; row < ROWS; row += ROWS_AT_ONCE) places[row / ROWS_AT_ONCE] = place_of(own + row);
      auto row_at = [&](int row) {
        const TokenPlace at = places[(row - own) / ROWS_AT_ONCE];
        return array.data.row(at.page, head, at.row) + column;
      };
      to.template fetch<THREADS>(row_at, count, columns, thread);
    } else {  // this loop may be too long to unroll, which would put an array of places in local memory
      Tile::template share_out<THREADS>(thread, [&](int row, int n) {
        const bool exists = WIDTH * n < columns;
        Vector<Element> vector;
        array.read<WIDTH, true>(place_of(row), head, exists ? column + WIDTH * n : 0, vector.at);
        to.tile.vectors[Tile::index(row, n)] = exists && row < count ? __builtin_bit_cast(uint4, vector) : uint4{};
      });
    }
  }
};

struct CacheSource {
  const Params& p;
  const Sequence& sequence;
  int head;

  INLINE StoredRows keys(int j) const { return {*p.cache, p.cache->k, sequence, head, j, sequence.kv_len - j}; }
  INLINE StoredRows values(int j) const { return {*p.cache, p.cache->v, sequence, head, j, sequence.kv_len - j}; }
};

using GroupKvSource = Choose<PAGED || QUANTIZED_BITS, CacheSource, KvSource>;

// `SharedMatrix::fetch` gives a row only two lanes if it has an odd number of 32-byte pieces, as at head dim 80. Then
// it is up to 20% faster for neighbouring lanes to take neighbouring vectors, at a register or two for each copy.
template <class Tile> constexpr bool HAS_ODD_ROWS = Tile::PERMUTED == 2 && Tile::VECTORS > 2 && Tile::VECTORS < 16;

// Otherwise as `SharedMatrix::fetch`.
template <int THREADS, int ROWS, int COLUMNS>
INLINE void fetch_by_row(SharedMatrix<Element, ROWS, COLUMNS>& to, auto row_at, int rows, int columns, int thread) {
  using Tile = typename SharedMatrix<Element, ROWS, COLUMNS>::Tile;
  constexpr int COUNT = ROWS * Tile::VECTORS, WIDTH = Vector<Element>::SIZE;
  if constexpr (HAS_ODD_ROWS<Tile>) {
    UNROLL for (int first = 0; first < COUNT; first += THREADS) {
      const int row = u32(first + thread) / Tile::VECTORS, n = u32(first + thread) % Tile::VECTORS;
      if (first + THREADS > COUNT && row >= ROWS) break;
      copy_async(shared_address(to.tile.vectors + Tile::index(row, n)), row_at(row) + WIDTH * n,
                 row < rows && WIDTH * n < columns);
    }
  } else {
    to.template fetch<THREADS>(row_at, rows, columns, thread);
  }
}

// THREADS threads start to copy `columns` of either source's rows. The rest becomes zeros.
template <int THREADS, class Matrix> INLINE void fetch_rows(Matrix& to, Rows<Element> from, int columns, int thread) {
  if constexpr (HAS_ODD_ROWS<typename Matrix::Tile>)
    fetch_by_row<THREADS>(to, [&](int row) { return from[row]; }, from.count, columns, thread);
  else to.template fetch<THREADS>(from, columns, thread);
}
template <int THREADS> INLINE void fetch_rows(auto& to, const StoredRows& from, int columns, int thread) {
  from.copy_to<THREADS>(to, columns, thread);
}
