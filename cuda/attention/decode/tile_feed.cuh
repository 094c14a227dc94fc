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

// Each warp takes some successive keys of a tile, and each lane finds COUNT of those in the cache. It reads the table a
// step ahead. Loads return in order, so that is best done before copies are started.
template <class Warps> struct LaneKeys {
  static constexpr int WARP_ROWS = KEYS * 32 / Warps::THREADS, COUNT = ceil_div(WARP_ROWS, 32);
  int entries[COUNT];

  static INLINE int row(int n) { return Warps::warp() * WARP_ROWS + (32 * n + lane_index()) % WARP_ROWS; }

  INLINE void look_up(const CacheSource& kv, const KeyTile<KEYS>& tile) {
    if (!tile.exists()) return;
    UNROLL for (int n = 0; n < COUNT; ++n) entries[n] = kv.p.cache->entry(kv.sequence.index, key(tile, n));
  }

  // Of the tile that was looked up last. Then it looks up the next.
  INLINE void find(const CacheSource& kv, const KeyTile<KEYS>& tile, TokenPlace (&places)[COUNT]) {
    UNROLL for (int n = 0; n < COUNT; ++n)
      places[n] = kv.p.cache->place_by(entries[n], {kv.sequence.batch(), kv.sequence.k_start}, key(tile, n));
    look_up(kv, tile.next());
  }

 private:
  // A row past the walk's end stands for the last key.
  static INLINE int key(const KeyTile<KEYS>& tile, int n) { return tile.first + min(row(n), tile.keys_left() - 1); }
};

// Copies a cache's bytes as they are.
template <class Warps> struct CacheFetcher {
  using Own = LaneKeys<Warps>;
  const CacheSource& kv;
  Own own;

  INLINE void start(const KeyTile<KEYS>& first) { own.look_up(kv, first); }
  INLINE void complete(auto&, const KeyTile<KEYS>&) {}
  INLINE void fetch(auto& to, const KeyTile<KEYS>& tile) {
    TokenPlace places[Own::COUNT];
    own.find(kv, tile, places);
    UNROLL for (int n = 0; n < Own::COUNT; ++n) {
      copy(to.k.tile, kv.p.cache->k, kv.p.head_dim, places[n], 32 * n, tile.keys_left());
      copy(to.v.tile, kv.p.cache->v, kv.p.value_dim, places[n], 32 * n, tile.keys_left());
    }
  }

 private:
  // Up to 32 of the warp's rows, from number `first` on. What the tile has beyond `rows` and `columns` becomes zeros.
  template <class Tile>
  INLINE void copy(Tile& to, const StoredArray& array, int columns, TokenPlace at, int first, int rows) const {
    constexpr int LANES = Tile::PERMUTED, WIDTH = QUANTIZED_BITS ? CODES_IN_VECTOR : Vector<Element>::SIZE;
    constexpr int WARP_ROWS = Own::WARP_ROWS;
    const int finder = lane_index() / LANES, vector = lane_index() % LANES;
    const int row = Warps::warp() * WARP_ROWS + first + finder;
    const u8* start = reinterpret_cast<const u8*>(array.data.row(0, kv.head, 0)) + 16 * vector;
    const i64 found = (at.page * array.data.strides[0] + at.row * array.data.strides[2]) * sizeof(StoredUnit);
    UNROLL for (int down = 0; down < min(WARP_ROWS, 32); down += 32 / LANES) {
      const u8* from = start + __shfl_sync(ALL_LANES, found, finder + down);
      if (WARP_ROWS < 32 / LANES && finder >= WARP_ROWS) break;
      const u32 slot = shared_address(to.vectors + Tile::index(row + down % 8, vector) + down / 8 * 8 * Tile::VECTORS);
      UNROLL for (int n = 0; n < Tile::VECTORS; n += LANES)
        copy_async(slot + 16 * n, from + 16 * n, down < rows - row && WIDTH * (vector + n) < columns);
    }
  }
};

// The same into `CodeMatrix`es. Scales and biases may be too small for asynchronous copies and have any strides, so
// those of the next tile wait in registers.
template <class Warps, class Keys, class Values> struct CodeFetcher {
  using Own = LaneKeys<Warps>;
  struct Stored { ScaleElement scale, bias; };
  const CacheSource& kv;
  CacheFetcher<Warps> codes{kv};
  Own own;
  Stored keys[Own::COUNT][Keys::GROUPS], values[Own::COUNT][Values::GROUPS];

  INLINE void start(const KeyTile<KEYS>& first) { codes.start(first), own = codes.own, load(first); }
  INLINE void fetch(auto& to, const KeyTile<KEYS>& tile) { codes.fetch(to, tile); }
  INLINE void complete(auto& to, const KeyTile<KEYS>& tile) {
    UNROLL for (int n = 0; n < Own::COUNT; ++n) {
      const int row = Own::row(n);
      store(to.k, row, keys[n], row < tile.keys_left()), store(to.v, row, values[n], row < tile.keys_left());
    }
    load(tile.next());
  }

 private:
  INLINE void load(const KeyTile<KEYS>& tile) {
    if (!tile.exists()) return;
    TokenPlace places[Own::COUNT];
    own.find(kv, tile, places);
    UNROLL for (int n = 0; n < Own::COUNT; ++n)
      load(keys[n], kv.p.cache->k, places[n]), load(values[n], kv.p.cache->v, places[n]);
  }

  template <int GROUPS> INLINE void load(Stored (&to)[GROUPS], const StoredArray& array, TokenPlace at) const {
    UNROLL for (int n = 0; n < GROUPS; ++n) {
      auto of_group = [&](const auto& x) { return x.row(at.page, kv.head, at.row)[n * x.strides[3]]; };
      to[n] = {of_group(array.scales), FP8 ? ScaleElement{} : of_group(array.biases)};
    }
  }

  template <class Matrix> static INLINE void store(Matrix& to, int row, const Stored* from, bool exists) {
    UNROLL for (int n = 0; n < Matrix::GROUPS; ++n) {
      const auto [scale, bias] = exists ? from[n] : Stored{};
      to.groups[n][row] = Matrix::Group::of(scale, bias);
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
