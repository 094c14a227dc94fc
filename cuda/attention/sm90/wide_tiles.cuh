// The two buffers through which keys and values reach wide_forward.cu, each filled by a warp of its own.
//
// One is for the keys and the other for the values. But where the values are the keys' first columns, a tile of keys
// serves both products, and the buffers take the steps in turn. Only the addresses tell, so it is decided at run time.
#pragma once
#include "attention/decode/group_rows.cuh"
#include "attention/sm90/kv_source.cuh"

// Each of two warpgroups sums a SHARE of the values' columns. ptxas wants the registers of one product within the 128
// that a thread starts with, so the widest share takes two.
constexpr int SHARE = VALUE_DIM / 2, PARTS = SHARE > 192 ? 2 : 1, PART = SHARE / PARTS;
constexpr int SCORING_WARPS = 4, SUMMING_WARPS = 8;

union KvBuffer {
  Panels<KEYS, HEAD_DIM> keys;
  Panels<KEYS, VALUE_DIM> values;
  Panels<KEYS, PART> value_parts[2][PARTS];
};

struct KvBarriers {
  Barrier full, empty;
  Barrier landed;  // for the fetching warp alone
};

// A warp's view of them. `step` counts the tiles of the block's walk.
struct WideTiles {
  KvBuffer (&buffers)[2];
  KvBarriers (&barriers)[2];
  bool values_in_keys;

  // A tile that serves both products is released by the summing warps alone: they have its weights only after the
  // scoring warps are done with it.
  INLINE void init() const {
    UNROLL for (int n = 0; n < 2; ++n) {
      barriers[n].full.init(1), barriers[n].landed.init(1);
      barriers[n].empty.init(n == 0 && !values_in_keys ? SCORING_WARPS : SUMMING_WARPS);
    }
  }

  INLINE const auto& take_keys(u32 step) const { return take(of_keys(step), step).keys; }
  INLINE const auto& take_values(u32 step) const { return take(of_values(step), step).value_parts; }
  INLINE void release_keys(u32 step) const {
    if (!values_in_keys) release(of_keys(step));
  }
  INLINE void release_values(u32 step) const { release(of_values(step)); }

  // All that the warp does which fills buffer n.
  INLINE void fetch(const Params& p, TmaKvSource k, TmaKvSource v, const GroupRows& rows, const Walk& walk,
                    int n) const {
    u32 step = 0;
    for (const auto tile : walk) {
      if (of_keys(step) == n) fill(buffers[n].keys, barriers[n], step, locate(p, k, rows, tile.first), tile);
      else if (of_values(step) == n) fill(buffers[n].values, barriers[n], step, locate(p, v, rows, tile.first), tile);
      ++step;
    }
  }

 private:
  INLINE int of_keys(u32 step) const { return values_in_keys ? step % 2 : 0; }
  INLINE int of_values(u32 step) const { return values_in_keys ? step % 2 : 1; }
  INLINE u32 phase(u32 step) const { return (values_in_keys ? step / 2 : step) % 2; }

  INLINE const KvBuffer& take(int n, u32 step) const {
    barriers[n].full.wait(phase(step));
    return buffers[n];
  }
  INLINE void release(int n) const {
    __syncwarp();
    if (elected()) barriers[n].empty.arrive();
  }

  static INLINE TileSource locate(const Params& p, TmaKvSource source, const GroupRows& rows, int j) {
    return PAGED ? part_in_page(p, source.map, rows.sequence, rows.kv_head, j)
                 : source.at(rows.sequence, rows.kv_head, j);
  }

  // A weight of 0 does not cancel a NaN, so rows past the walk's end are cleared. Only its last tile has any.
  INLINE void fill(auto& to, KvBarriers& own, u32 step, const TileSource& from, const KeyTile<KEYS>& tile) const {
    const bool is_whole = tile.keys_left() >= KEYS;
    Barrier& barrier = is_whole ? own.full : own.landed;
    own.empty.wait(phase(step) ^ 1);
    if constexpr (PAGED) to.template load_in_parts<PAGE_ROWS>(barrier, from);
    else to.load(barrier, from);
    __syncwarp();
    if (is_whole) return;
    own.landed.wait(0);
    to.clear_from(tile.keys_left());
    fence_async_accesses();
    __syncwarp();
    if (elected()) own.full.arrive();
  }
};
