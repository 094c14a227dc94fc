// The backward pass of long, wide float32 heads on Hopper, as plain matrix products.
//
// At head dim 512 a score takes far longer to compute than to store and load again. So the scores are cut into
// *patches* of a bounded size, and two kernels run for each: patch_scores.cu leaves its weights and dscores in the
// workspace, and patch_sums.cu multiplies those into dq, dk and dv. That is five products, each on tiles of 128 x 128.
//
// In both kernels one warp fetches f16x2 operands into a ring, and two warpgroups each own 64 rows of the result.
#pragma once
#include "attention/common/tile_walk.cuh"
#include "attention/sm90/f16x2_product.cuh"

static_assert(!RAGGED && !SPARSE, "the copy engine finds zeros only beyond an array's end");

constexpr int TILE = SCALE_TOKENS, THREADS = 3 * 128, STAGES = 3;

// A tile of scores in the workspace, queries by keys. Blocks of 8 x 8 serve a fragment and its transpose alike.
struct StoredTile {
  float blocks[TILE / 8][TILE / 8][8][8];

  // For a warp's 16 queries from `row`.
  INLINE void store(int row, const Fragment<TILE>& x) {
    UNROLL for (int e = 0; e < x.SIZE; e += 2) {
      float* to = &blocks[row / 8 + x.half_of(e)][e / 4][lane_row_offset()][lane_column_offset()];
      *reinterpret_cast<float2*>(to) = {x.at[e], x.at[e + 1]};
    }
  }

  template <bool KEYS_ON_ROWS> INLINE Fragment<64> load(int row, int column) const {
    Fragment<64> x;
    UNROLL for (int e = 0; e < x.SIZE; e += 2) {
      const int down = row / 8 + x.half_of(e), across = column / 8 + e / 4;
      const int r = lane_row_offset(), c = lane_column_offset();
      const float2 pair = KEYS_ON_ROWS ? float2{blocks[across][down][c][r], blocks[across][down][c + 1][r]}
                                       : *reinterpret_cast<const float2*>(&blocks[down][across][r][c]);
      x.at[e] = pair.x, x.at[e + 1] = pair.y;
    }
    return x;
  }
};

// Within a patch. A KV head's rows are the tiles of queries of one head of its group after another.
struct PatchTile { int head, row, column; };

// Where that is among the scores.
struct ScoresTile {
  Head head;
  int i, j;

  INLINE auto walk() const { return TileWalk<TILE>::of(head, i, TILE); }
  INLINE bool is_visited() const { return WALKS_ARE_WHOLE || walk().visits(j); }

  // All of a tile's tokens share one.
  INLINE float query_descale(const F16x2Array& x) const {
    return head.sequence.query_row(x.descales, head.index, i)->descale();
  }
  INLINE float key_descale(const F16x2Inputs& in) const { return kv(in).key_descale(j); }
  INLINE float value_descale(const F16x2Inputs& in) const { return kv(in).value_descale(j); }
  INLINE F16x2KvSource kv(const F16x2Inputs& in) const { return {in, head.sequence, head.kv_index()}; }

  INLINE TileSource queries(const TensorMap& map, int column) const {
    return {map, column, i, head.index, head.sequence.index};
  }
  INLINE TileSource keys(const TensorMap& map, int column) const {
    return {map, column, j, head.kv_index(), head.sequence.index};
  }
};

struct Patch {
  PATCH_FIELDS

  INLINE int index_of(PatchTile tile) const { return (tile.head * rows + tile.row) * columns + tile.column; }

  INLINE ScoresTile locate(const Params& p, PatchTile tile) const {
    const u32 kv_head = first_head + tile.head, row = first_row + tile.row, head_rows = ceil_div(p.q_len, TILE);
    const Head head{p, Sequence::of(p, kv_head / p.kv_heads), int(kv_head % p.kv_heads * p.group + row / head_rows)};
    return {head, int(row % head_rows * TILE), (first_column + tile.column) * TILE};
  }
};

// COLUMNS of a tile's tokens, in both parts. Loading it is two arrivals on the barrier.
template <int COLUMNS> struct PartTiles {
  Panels<TILE, COLUMNS> part[PARTS];

  INLINE void load(Barrier& full, TileSource source, int dim) {
    UNROLL for (auto& tile : part) tile.load(full, source), source.column += part_columns(dim);
  }
};

// Of a consumer's warp, within the tile.
INLINE int warp_row() { return (threadIdx.x / 32 - 4) * 16; }

// `fetch` gets a writer of the ring, which takes so many `arrivals` for a slot, and `consume` a reader.
template <class Slot> INLINE void run_block(int arrivals, auto fetch, auto consume) {
  struct Shared {
    Slot slots[STAGES];
    Ring<STAGES> ring;
  };
  static_assert(sizeof(Shared) == SHARED_BYTES, "the host must mirror Shared");
  extern __shared__ __align__(1024) u8 shared_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if (threadIdx.x == 0) shared.ring.init(arrivals, 8), publish_barriers();
  __syncthreads();
  wait_for_earlier_grid();
  let_next_grid_start();

  if (const int warp = warp_index(); warp < 4) {
    shrink_registers<40>();
    if (warp == 0) fetch(Writer<Slot, STAGES>{shared.ring, shared.slots});
  } else {
    grow_registers<232>();
    consume(Reader<Slot, STAGES>{shared.ring, shared.slots});
  }
}
