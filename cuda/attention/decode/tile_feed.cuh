// How the tiles of a walk reach a team's shared memory: by asynchronous copies into a ring of stages.
#pragma once
#include "attention/decode/code_matrix.cuh"
#include "attention/decode/group_rows.cuh"

// A fetcher is told the walk's first tile in `start`. Then it `fetch`es each tile in turn, and some steps later
// `complete`s each, just before its use. This one takes any source.
template <class Warps> struct RowFetcher {
  const GroupKvSource& kv;

  INLINE void start(const KeyTile<KEYS>&) {}
  INLINE void complete(auto&, const KeyTile<KEYS>&) {}
  INLINE void fetch(auto& to, const KeyTile<KEYS>& tile) {
    fetch_rows<Warps::THREADS>(to.k, kv.keys(tile.first).only(tile.keys_left()), kv.p.head_dim, Warps::thread());
    fetch_rows<Warps::THREADS>(to.v, kv.values(tile.first).only(tile.keys_left()), kv.p.value_dim, Warps::thread());
  }
};

// Copies a cache's bytes as they are. Each warp takes some successive keys, and each lane finds one of those for the
// others. It reads the table a step ahead, so no copy waits for that.
template <class Warps> struct CacheFetcher {
  static constexpr int WARP_ROWS = KEYS * 32 / Warps::THREADS, LANE_ROWS = ceil_div(WARP_ROWS, 32);
  const CacheSource& kv;
  int entries[LANE_ROWS];

  INLINE void start(const KeyTile<KEYS>& first) { look_up(first); }
  INLINE void complete(auto&, const KeyTile<KEYS>&) {}
  INLINE void fetch(auto& to, const KeyTile<KEYS>& tile) {
    UNROLL for (int n = 0; n < LANE_ROWS; ++n) {
      const TokenPlace at = place(tile, n, entries[n]);
      copy(to.k.tile, kv.p.cache->k, kv.p.head_dim, at, 32 * n, tile.keys_left());
      copy(to.v.tile, kv.p.cache->v, kv.p.value_dim, at, 32 * n, tile.keys_left());
    }
    look_up(tile.next());
  }

  // Number n of the lane's rows. Past the walk's end it stands for the last key.
  static INLINE int own_row(int n) { return Warps::warp() * WARP_ROWS + (32 * n + lane_index()) % WARP_ROWS; }
  static INLINE int own_key(const KeyTile<KEYS>& tile, int n) {
    return tile.first + min(own_row(n), tile.keys_left() - 1);
  }
  INLINE int entry(const KeyTile<KEYS>& tile, int n) const {
    return kv.p.cache->entry(kv.sequence.index, own_key(tile, n));
  }
  INLINE TokenPlace place(const KeyTile<KEYS>& tile, int n, int entry) const {
    return kv.p.cache->place_by(entry, {kv.sequence.batch(), kv.sequence.k_start}, own_key(tile, n));
  }

 private:
  INLINE void look_up(const KeyTile<KEYS>& tile) {
    if (tile.exists()) UNROLL for (int n = 0; n < LANE_ROWS; ++n) entries[n] = entry(tile, n);
  }

  // Up to 32 of the warp's rows, from number `first` on. What the tile has beyond `rows` and `columns` becomes zeros.
  template <class Tile>
  INLINE void copy(Tile& to, const StoredArray& array, int columns, TokenPlace at, int first, int rows) const {
    constexpr int LANES = Tile::PERMUTED, WIDTH = QUANTIZED_BITS ? CODES_IN_VECTOR : Vector<Element>::SIZE;
    const u64 found = u64(array.data.row(at.page, kv.head, at.row));
    const int finder = lane_index() / LANES, vector = lane_index() % LANES;
    const int row = Warps::warp() * WARP_ROWS + first + finder;
    UNROLL for (int down = 0; down < min(WARP_ROWS, 32); down += 32 / LANES) {
      const uint4* from = reinterpret_cast<const uint4*>(__shfl_sync(ALL_LANES, found, finder + down)) + vector;
      if (WARP_ROWS < 32 / LANES && finder >= WARP_ROWS) break;
      const u32 own = shared_address(to.vectors + Tile::index(row + down % 8, vector) + down / 8 * 8 * Tile::VECTORS);
      UNROLL for (int n = 0; n < Tile::VECTORS; n += LANES)
        copy_async(own + 16 * n, from + n, down < rows - row && WIDTH * (vector + n) < columns);
    }
  }
};

// The same into `CodeMatrix`es. Scales and biases may be too small for asynchronous copies and have any strides, so
// those of the next tile wait in registers.
template <class Warps, class Keys, class Values> struct CodeFetcher : CacheFetcher<Warps> {
  using Bytes = CacheFetcher<Warps>;
  struct Stored { ScaleElement scale, bias; };
  Stored keys[Bytes::LANE_ROWS][Keys::GROUPS], values[Bytes::LANE_ROWS][Values::GROUPS];

  INLINE void start(const KeyTile<KEYS>& first) { Bytes::start(first), load(first); }
  INLINE void complete(auto& to, const KeyTile<KEYS>& tile) {
    UNROLL for (int n = 0; n < Bytes::LANE_ROWS; ++n) {
      const int row = Bytes::own_row(n);
      store(to.k, row, keys[n], row < tile.keys_left()), store(to.v, row, values[n], row < tile.keys_left());
    }
    load(tile.next());
  }

 private:
  INLINE void load(const KeyTile<KEYS>& tile) {
    if (!tile.exists()) return;
    UNROLL for (int n = 0; n < Bytes::LANE_ROWS; ++n) {
      const TokenPlace at = this->place(tile, n, this->entry(tile, n));
      load(keys[n], this->kv.p.cache->k, at), load(values[n], this->kv.p.cache->v, at);
    }
  }

  template <int GROUPS> INLINE void load(Stored (&to)[GROUPS], const StoredArray& array, TokenPlace at) const {
    UNROLL for (int n = 0; n < GROUPS; ++n) {
      auto of_group = [&](const auto& x) { return x.row(at.page, this->kv.head, at.row)[n * x.strides[3]]; };
      to[n] = {of_group(array.scales), FP8 ? ScaleElement{} : of_group(array.biases)};
    }
  }

  template <class Matrix> static INLINE void store(Matrix& to, int row, const Stored* from, bool exists) {
    using Group = Matrix::Group;
    UNROLL for (int n = 0; n < Matrix::GROUPS; ++n) {
      const auto [scale, bias] = exists ? from[n] : Stored{};
      if constexpr (Group::IN_PAIRS) to.groups[n][row] = {scale, bias};
      else to.groups[n][row] = {float(widen(scale)), float(widen(bias))};
    }
  }
};

// It is `start`ed once. For each tile, `take` returns the stage that holds it, and `release` lets that be filled again.
// One barrier says that a tile has landed, a second that its stage is free.
template <class Warps, class Stage, class Fetcher> struct TileFeed {
  Stage (&stages)[STAGES];
  Fetcher fetcher;
  int n = 0;

  INLINE void start(const Walk& walk) {
    fetcher.start(walk.begin());
    NO_UNROLL for (int ahead = 0; ahead < STAGES; ++ahead) {
      if (const auto tile = walk.begin().next(ahead); tile.exists()) fetcher.fetch(stages[ahead].tile, tile);
      commit_copies();
    }
  }

  INLINE Stage& take(const KeyTile<KEYS>& tile) {
    fetcher.complete(stages[n].tile, tile);
    wait_for_copies<STAGES - 1>();
    Warps::barrier();
    return stages[n];
  }

  INLINE void release(const KeyTile<KEYS>& tile) {
    if (tile.next(STAGES).exists()) {
      Warps::barrier();
      fetcher.fetch(stages[n].tile, tile.next(STAGES));
    }
    commit_copies();
    n = n == STAGES - 1 ? 0 : n + 1;
  }
};
