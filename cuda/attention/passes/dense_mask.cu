// Before the main kernels: a dense mask becomes a sparse one (common/block_mask.cuh), whose holes tile walks skip.
//
// A warp takes a block of CELL queries and keys. The last query and key stand in for those past them.
#include "attention/common/block_mask.cuh"
#include "core/threads.cuh"

struct DenseMask { DENSE_MASK_FIELDS };

// Of the 16 keys from key j.
INLINE u32 bits_of(const DenseMask& dense, const u8* row, int j) {
  const i64 step = dense.array.strides[3];
  u32 bits = 0;
  if (dense.in_vectors && j + 16 <= dense.keys) {
    const auto bytes = Vector<u32>::load(reinterpret_cast<const u32*>(row + j));
    UNROLL for (int n = 0; n < 4; ++n) {
      const u32 nonzero = (bytes.at[n] | (bytes.at[n] & 0x7f7f7f7f) + 0x7f7f7f7f) & 0x80808080;
      bits |= nonzero * 0x00204081 >> 28 << 4 * n;  // the product gathers the four bits at the top
    }
  } else {
    UNROLL for (int n = 0; n < 16; ++n) bits |= (row[min(j + n, dense.keys - 1) * step] != 0) << n;
  }
  return bits;
}

KERNEL __launch_bounds__(THREADS)
    to_blocks(const __grid_constant__ DenseMask dense, const __grid_constant__ BlockMask mask) {
  let_next_grid_start();
  const u32 block = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  if (block >= mask.bit_blocks) return;
  const u32 stripe = block / mask.columns, head = stripe / mask.rows;
  const int i = stripe % mask.rows * CELL + lane_index() / 4, j = block % mask.columns * CELL + lane_index() % 4 * 16;
  u32 bits[CELL / 8], any = 0, all = 0xffff;
  UNROLL for (int n = 0; n < CELL / 8; ++n) {
    const u8* row = dense.array.row(head / mask.heads, head % mask.heads, min(i + 8 * n, dense.queries - 1));
    bits[n] = bits_of(dense, row, j), any |= bits[n], all &= bits[n];
  }
  const int entry = __all_sync(ALL_LANES, all == 0xffff) ? 1 : __any_sync(ALL_LANES, any) ? 2 + block : 0;
  if (lane_index() == 0) const_cast<int*>(mask.entries)[block] = entry;
  if (entry < 2) return;
  UNROLL for (int n = 0; n < CELL / 8; ++n) const_cast<u16*>(mask.bits_of(entry))[32 * n + lane_index()] = bits[n];
}
