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

// The reverse of `load_matrices`.
INLINE void store_matrices(u32 address, const u32* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}

// Copies of whole arrays from shared to global memory, by one thread.
namespace bulk {

INLINE void commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <class T> INLINE void start_storing(T* to, const T& from) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               ::"l"(to), "r"(shared_address(&from)), "n"(sizeof(T)) : "memory");
  commit();
}

// T is made of floats, each of which is added atomically.
template <class T> INLINE void start_adding(T* to, const T& from) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(to), "r"(shared_address(&from)), "n"(sizeof(T)) : "memory");
  commit();
}

// Waits until the thread's copies have arrived.
INLINE void finish() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders the copy engine's accesses to global memory with the thread's own.
INLINE void fence() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace bulk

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

  // The 8 elements that start at this column.
  INLINE uint4 vector(int row, int column) const {
    uint4 x;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(address(row, column)) : "memory");
    return x;
  }

  // What lies below and to the right of a corner, as an operand of wgmma. Rows count in eights, and columns in panels.
  INLINE const Panels& from(int row, int column) const {
    return *reinterpret_cast<const Panels*>(bytes[0] + column / 64 * PANEL_BYTES + row * 128);
  }

  // Fills a warp's 16 rows from `first_row`, a multiple of 8.
  INLINE void store(int first_row, const HalfFragment<COLUMNS>& fragment) {
    const u32 first = address(first_row + lane_index() % 16, lane_index() / 16 * 8);
    UNROLL for (int k = 0; k < COLUMNS / 16; ++k)
      store_matrices((first ^ k % 4 * 32) + k / 4 * PANEL_BYTES, fragment.at + 4 * k);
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
