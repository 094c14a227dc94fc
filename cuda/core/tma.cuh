// Hopper's copy engine (TMA), and the tiles that it writes.
#pragma once
#include "core/ring.cuh"

#ifdef WRAPPED  // the map is in global memory (wrapper.cuh), and kernels only ever take its address
struct TensorMap {
  const u8* at;
  INLINE const u8* operator&() const { return at; }
};
#else
struct alignas(64) TensorMap { u8 opaque[128]; };
#endif

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// A tile's corner in a map of four axes. Its boxes lie side by side, `right` columns from there.
struct TileSource {
  const TensorMap& map;
  int column, row, head, batch;

  // The barrier counts the box's bytes as they land, zeros from beyond the map's edges included.
  INLINE void copy_box(int right, void* to, Barrier& barrier) const {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(shared_address(to)), "l"(&map), "r"(column + right), "r"(row), "r"(head), "r"(batch),
                 "r"(shared_address(&barrier)) : "memory");
  }

  INLINE void prefetch_box(int right) const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
                 ::"l"(&map), "r"(column + right), "r"(row), "r"(head), "r"(batch) : "memory");
  }
};

// 16-bit elements in panels of 64 columns. Within a panel a row is 128 bytes, whose 16-byte pieces are permuted by
// the row's number modulo 8, so that a column's rows lie in different banks.
template <int ROWS, int COLUMNS> struct alignas(1024) Panels {
  static constexpr int COUNT = ceil_div(COLUMNS, 64), PANEL_BYTES = ROWS * 128, BYTES = COUNT * PANEL_BYTES;
  u8 bytes[COUNT][PANEL_BYTES];

  // These four are for a whole warp to call. `load` is one arrival on the barrier.
  INLINE void load(Barrier& barrier, const TileSource& source) {
    if (!elected()) return;
    barrier.arrive_expecting(BYTES);
    UNROLL for (int panel = 0; panel < COUNT; ++panel) source.copy_box(64 * panel, bytes[panel], barrier);
  }
  // The same from boxes of PART rows, which may lie anywhere. Lane n has the source of part n.
  template <int PART> INLINE void load_in_parts(Barrier& barrier, const TileSource& source) {
    if (elected()) barrier.arrive_expecting(BYTES);
    __syncwarp();
    if (lane_index() < ROWS / PART)
      UNROLL for (int panel = 0; panel < COUNT; ++panel)
        source.copy_box(64 * panel, bytes[panel] + lane_index() * PART * 128, barrier);
    __syncwarp();
  }
  static INLINE void prefetch(const TileSource& source) {
    if (!elected()) return;
    UNROLL for (int panel = 0; panel < COUNT; ++panel) source.prefetch_box(64 * panel);
  }
  INLINE void clear_from(int row) {
    UNROLL for (int panel = 0; panel < COUNT; ++panel)
      NO_UNROLL for (int at = row * 128 + lane_index() * 16; at < PANEL_BYTES; at += 32 * 16)
        *reinterpret_cast<uint4*>(bytes[panel] + at) = {};
  }

  // Of the 8 elements that start at this column.
  INLINE u32 address(int row, int column) const {
    return shared_address(this) + column / 64 * PANEL_BYTES + row * 128 + ((column / 8 ^ row) % 8) * 16;
  }

  // Fills a warp's 16 rows from `first_row`.
  INLINE void store(int first_row, const HalfFragment<COLUMNS>& fragment) {
    UNROLL for (int r = 0; r < fragment.SIZE; ++r) {
      const u32 at = address(first_row + lane_row_offset() + r % 2 * 8, r / 2 * 8) - shared_address(this);
      *reinterpret_cast<u32*>(bytes[0] + at + 2 * lane_column_offset()) = fragment.at[r];
    }
  }

  // A warp's 16 rows from `first_row`; if TRANSPOSED, its 16 columns from there, as rows.
  template <int N, bool TRANSPOSED = false> INLINE HalfFragment<N> fragment(int first_row) const {
    HalfFragment<N> fragment;
    const int lane = lane_index();
    UNROLL for (int k = 0; k < N / 16; ++k) {
      const u32 at = TRANSPOSED ? address(16 * k + lane / 16 * 8 + lane % 8, first_row + lane / 8 % 2 * 8)
                                : address(first_row + lane % 16, 16 * k + lane / 16 * 8);
      load_matrices<TRANSPOSED>(fragment.at + 4 * k, at);
    }
    return fragment;
  }
};
