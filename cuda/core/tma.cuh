// Hopper's copy engine (TMA), and the tiles that it writes.
#pragma once
#include "core/ring.cuh"

struct alignas(64) TensorMap { u8 opaque[128]; };

// 16-bit elements in panels of 64 columns. Within a panel a row is 128 bytes, whose 16-byte pieces are permuted by
// the row's number modulo 8, so that a column's rows lie in different banks.
template <int ROWS, int COLUMNS> struct alignas(1024) Panels {
  static constexpr int COUNT = ceil_div(COLUMNS, 64), PANEL_BYTES = ROWS * 128, BYTES = COUNT * PANEL_BYTES;
  u8 bytes[COUNT][PANEL_BYTES];

  // Of the 8 elements that start at this column.
  INLINE u32 address(int row, int column) const {
    return shared_address(this) + column / 64 * PANEL_BYTES + row * 128 + ((column / 8 ^ row) % 8) * 16;
  }

  // A warp's 16 rows from `first_row`; if TRANSPOSED, its 16 columns from there, as rows.
  template <int N, bool TRANSPOSED = false> INLINE HalfSlab<N> slab(int first_row) const {
    HalfSlab<N> slab;
    const int lane = lane_index();
    UNROLL for (int k = 0; k < N / 16; ++k) {
      const u32 at = TRANSPOSED ? address(16 * k + lane / 16 * 8 + lane % 8, first_row + lane / 8 % 2 * 8)
                                : address(first_row + lane % 16, 16 * k + lane / 16 * 8);
      load_matrices<TRANSPOSED>(slab.at + 4 * k, at);
    }
    return slab;
  }
};

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// One box of a five-axis map. The barrier counts its bytes as they land, zeros from beyond the map's edges included.
INLINE void copy_box(void* to, const TensorMap& map, const int (&at)[5], Barrier& barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
               ::"r"(shared_address(to)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
               "r"(shared_address(&barrier)) : "memory");
}

INLINE void prefetch_box(const TensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
               ::"l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]) : "memory");
}

// A tile whose boxes are one panel each, from its corner in the map. Called by a whole warp.
struct TileSource {
  const TensorMap& map;
  int corner[5];

  template <class Tile> INLINE void operator()(Tile& tile, Barrier& barrier) const {
    if (!elected()) return;
    barrier.arrive_expecting(Tile::BYTES);
    UNROLL for (int panel = 0; panel < Tile::COUNT; ++panel)
      copy_box(tile.bytes[panel], map, {corner[0] + 64 * panel, corner[1], corner[2], corner[3], corner[4]}, barrier);
  }

  template <class Tile> INLINE void prefetch() const {
    if (!elected()) return;
    UNROLL for (int panel = 0; panel < Tile::COUNT; ++panel)
      prefetch_box(map, {corner[0] + 64 * panel, corner[1], corner[2], corner[3], corner[4]});
  }
};
