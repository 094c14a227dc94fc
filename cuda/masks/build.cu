// The table and the bits of a mask function (`mask_blocks` and `mask_bits` in problems.py).
//
// `bound_blocks` decides most blocks of the mask whole. A thread block takes TILE x TILE of them: it puts the bounds of
// the function's terms in each row and column into shared memory, and after the barrier a thread bounds one block.
// `evaluate_blocks` computes the others score by score, a warp to a block.
#include "core/threads.cuh"
#include "masks/function.cuh"

constexpr int BLOCK = 64, BLOCK_BYTES = BLOCK * BLOCK / 8;
constexpr int UNDECIDED = -1, HIDDEN = 0, VISIBLE = 1, FIRST_WITH_BITS = 2;

struct Params { PARAMS_FIELDS };

struct Place {
  int b, h, row, column;

  static INLINE Place of(u32 index, u32 heads, u32 rows, u32 columns) {
    const u32 row = index / columns, head = row / rows;
    return {int(head / heads), int(head % heads), int(row % rows), int(index % columns)};
  }
};

// The last token stands in for those past it, which then change no block's verdict.
INLINE int token(int block, int offset, int length) { return min(block * BLOCK + offset, length - 1); }

// A few lanes take each of a tile's rows, or of its columns.
template <int COUNT, class TermsOf>
INLINE void bound_terms(Bounds (*to)[COUNT], int tile, int length, TermsOf terms_of) {
  constexpr int LANES = TILE / 2;
  const int line = threadIdx.x / LANES % TILE, member = threadIdx.x % LANES;
  Bounds own[COUNT];
  UNROLL for (Bounds& term : own) term = {bounds::MOST, bounds::LEAST};
  _Pragma("unroll 4") for (int step = 0; step < BLOCK / LANES; ++step) {
    const auto terms = terms_of(token(tile * TILE + line, step * LANES + member, length));
    UNROLL for (int n = 0; n < COUNT; ++n) own[n] = bounds::either(own[n], bounds::exactly(terms.at[n]));
  }
  UNROLL for (int n = 0; n < COUNT; ++n) {
    const Bounds all{reduce_lanes<LANES>(own[n].low, Min{}), reduce_lanes<LANES>(own[n].high, Max{})};
    if (member == 0) to[line][n] = all;
  }
}

KERNEL __launch_bounds__(TILE * TILE) bound_blocks(const Params params) {
  __shared__ Bounds of_rows[TILE][QUERY_TERMS], of_columns[TILE][KEY_TERMS];
  if (params.count && blockIdx.x == 0 && threadIdx.x == 0) *params.count = 0;
  const MaskFunction& keep = params.keep;
  const Place tile = Place::of(blockIdx.x, params.heads, ceil_div(params.rows, TILE), ceil_div(params.columns, TILE));
  if (threadIdx.x < TILE * TILE / 2)
    bound_terms(of_rows, tile.row, keep.q_len, [&](int i) { return keep.query_terms(tile.b, tile.h, i); });
  else
    bound_terms(of_columns, tile.column, keep.kv_len, [&](int j) { return keep.key_terms(tile.b, tile.h, j); });
  __syncthreads();

  const int down = threadIdx.x / TILE, across = threadIdx.x % TILE;
  const int row = tile.row * TILE + down, column = tile.column * TILE + across;
  if (row >= params.rows || column >= params.columns) return;
  const Bounds result = keep.result_bounds(tile.b, tile.h, of_rows[down], of_columns[across]);
  const int index = ((tile.b * params.heads + tile.h) * params.rows + row) * params.columns + column;
  params.blocks[index] = result.low ? VISIBLE : result.high ? UNDECIDED : HIDDEN;
}

// A lane's part of a block: 8 neighbouring keys of every fourth query, a byte for each query. Each lane finds the
// terms of two queries and two keys for the whole warp.
struct Patch {
  u64 upper = 0, lower = 0;  // the first 8 queries, and the last

  INLINE Patch(const MaskFunction& keep, Place place) {
    const auto [b, h, row, column] = place;
    const int lane = lane_index();
    KeyTerms keys[8];
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      const KeyTerms own = keep.key_terms(b, h, token(column, 2 * lane + odd, keep.kv_len));
      UNROLL for (int bit = odd; bit < 8; bit += 2) keys[bit] = own.of_lane(lane % 8 * 4 + bit / 2);
    }
    NO_UNROLL for (int half = 0; half < 2; ++half) {
      const QueryTerms own = keep.query_terms(b, h, token(row, 32 * half + lane, keep.q_len));
      upper = lower;
      NO_UNROLL for (int step = 0; step < 8; ++step) {
        const QueryTerms query = own.of_lane(4 * step + lane / 8);
        u32 byte = 0;
        UNROLL for (int bit = 0; bit < 8; ++bit) byte |= u32(keep(b, h, query.at, keys[bit].at)) << bit;
        lower = lower >> 8 | u64(byte) << 56;
      }
    }
  }

  INLINE bool block_is_visible() const { return __all_sync(ALL_LANES, (upper & lower) == ~0ull); }
  INLINE bool block_is_hidden() const { return __all_sync(ALL_LANES, (upper | lower) == 0); }

  INLINE void store(u8* block) const {
    UNROLL for (int step = 0; step < 16; ++step)
      block[32 * step + lane_index()] = (step < 8 ? upper : lower) >> step % 8 * 8;
  }
};

// Which bits a partly visible block gets. Counted ones come in any order, on which no reader depends.
INLINE int bits_for(const Params& params, u32 index) {
  if (!params.count) return index;
  return from_first_lane(lane_index() == 0 ? atomicAdd(params.count, 1) : 0);
}

// A warp looks at `per_warp` entries. It decides those that are undecided, and stores bits if there is room for them.
KERNEL __launch_bounds__(THREADS) evaluate_blocks(const Params params) {
  const u32 first = (blockIdx.x * (THREADS / 32) + warp_index()) * params.per_warp;
  const bool has_entry = lane_index() < params.per_warp && first + lane_index() < params.entries;
  const int own = has_entry ? params.blocks[first + lane_index()] : HIDDEN;
  for (u32 left = __ballot_sync(ALL_LANES, own != HIDDEN && own != VISIBLE); left; left &= left - 1) {
    const int lane = __ffs(left) - 1;
    const u32 index = first + lane;
    const Patch patch(params.keep, Place::of(index, params.heads, params.rows, params.columns));
    int entry = __shfl_sync(ALL_LANES, own, lane);
    if (entry == UNDECIDED) {
      if (patch.block_is_visible()) entry = VISIBLE;
      else if (patch.block_is_hidden()) entry = HIDDEN;
      else entry = FIRST_WITH_BITS + bits_for(params, index);
      if (lane_index() == 0) params.blocks[index] = entry;
    }
    if (params.bits && entry >= FIRST_WITH_BITS) patch.store(params.bits + i64(entry - FIRST_WITH_BITS) * BLOCK_BYTES);
  }
}
