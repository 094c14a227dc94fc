// What the tiles on tensor cores have in common. A warp owns 16 rows, and its scores stay in registers.
//
// On wgmma only the last warpgroup fetches the tiles of a walk. That puts the first ahead of it, so that one multiplies
// while the other works on its scores.
//
// A warp has registers for two sums of SLICE columns. Wider results are shared out along the grid's second axis, among
// blocks that each find the same scores.
#pragma once
#include "attention/common/store.cuh"
#include "attention/common/transposed_walk.cuh"
#include "attention/tangents/row_statistics.cuh"
#include "core/mma.cuh"
#if WGMMA
#include "core/wgmma.cuh"
#endif

static_assert(THREADS == 2 * ROWS);
constexpr int in_pieces(int dim) { return ceil_div(dim, 16) * 16; }
constexpr int SLICE = 128, FETCHERS = WGMMA ? 128 : THREADS;
INLINE int fetcher() { return WGMMA ? threadIdx.x % FETCHERS : threadIdx.x; }
INLINE bool fetches() { return FETCHERS == THREADS || int(threadIdx.x) >= THREADS - FETCHERS; }
INLINE int slice_column() { return HEAD_DIM > SLICE || VALUE_DIM > SLICE ? blockIdx.y * SLICE : 0; }

// A barrier after which the products may read all that was fetched.
INLINE void wait_for_tiles() {
  commit_copies(), wait_for_copies();
#if WGMMA
  fence_async_accesses();
#endif
  __syncthreads();
}

template <int COUNT> struct SharedStatistics {
  RowStatistics rows[READS_STATISTICS ? COUNT : 1];

  INLINE void fetch(StatisticsRows from) {
    static_assert(sizeof(RowStatistics) == 2 * 16);
    if constexpr (READS_STATISTICS)
      for (int n = fetcher(); n < 2 * COUNT; n += FETCHERS)
        copy_async(shared_address(rows) + 16 * n, reinterpret_cast<const uint4*>(from.first) + n, n / 2 < from.count);
  }
  INLINE RowStatistics operator[](int row) const { return rows[row]; }
};

INLINE int warp_row() { return threadIdx.x / 32 * 16; }

struct Scores {
  static constexpr int OWN_ROWS = 2, SIZE = Fragment<COLUMNS>::SIZE, LANES = 4;
  Dual at[SIZE];

  static constexpr int own_row(int e) { return Fragment<COLUMNS>::half_of(e); }
  static INLINE int row(int r) { return warp_row() + lane_row_offset() + 8 * r; }
  static INLINE int column(int e) { return lane_column_offset() + Fragment<COLUMNS>::column_of(e); }

  INLINE void split(Fragment<COLUMNS>& value, Fragment<COLUMNS>& tangent) const {
    UNROLL for (int e = 0; e < SIZE; ++e) value.at[e] = at[e].value, tangent.at[e] = at[e].tangent;
  }

  template <class WalkTile> static INLINE u32 hidden(const Head& head, const WalkTile& tile, int i, int j) {
    const int top = (OWNS_KEYS ? j : i) + warp_row();
    if (!is_partial(head, tile, top)) return 0;
    Fragment<COLUMNS> marks{};
    tile.hide(head, marks, FragmentPlace<OWNS_KEYS>::of(top, OWNS_KEYS ? i : j), 1);
    u32 bits = 0;
    UNROLL for (int e = 0; e < SIZE; ++e) bits |= u32(marks.at[e] != 0) << e;
    return bits;
  }
  static INLINE bool may_skip(u32 hidden) { return !WGMMA && __all_sync(ALL_LANES, hidden == ~0u >> 32 - SIZE); }

 private:
  static INLINE bool is_partial(const Head&, const KeyTile<COLUMNS>& tile, int) { return tile.is_partial(); }
  static INLINE bool is_partial(const Head& head, const QueryTile<COLUMNS>& tile, int key) {
    const Range unmasked = tile.unmasked_keys(head.p, head.sequence);
    return key < unmasked.begin || key + 16 > unmasked.end;
  }
};

constexpr int slice_width(int dim) { return dim > SLICE ? SLICE : in_pieces(dim); }

template <int DIM> struct Sums : Fragment<slice_width(DIM)> {
  static constexpr int own_row(int n) { return Scores::own_row(n); }
  INLINE Wide& operator[](int n) { return this->at[n]; }

  INLINE void write(Rows<Element> to, Wide factor) const {
    store_rows(to.from_row(warp_row()).from_column(slice_column()), DIM - slice_column(), *this, {factor, factor});
  }
};
