// How the tiles of a walk reach a team's shared memory. A feed is `start`ed once. For each tile, `take` returns the stage
// that holds it, and `release` lets that be filled again.
#pragma once
#include "attention/decode/group_rows.cuh"

// Asynchronous copies into a ring of stages. One barrier says that a tile has landed, a second that its stage is free.
template <class Warps, class Stage> struct CopyingFeed {
  static constexpr int BUFFERS = STAGES;
  const GroupKvSource& kv;
  Stage (&stages)[BUFFERS];
  int n = 0;

  INLINE void start(const Walk& walk) {
    NO_UNROLL for (int ahead = 0; ahead < STAGES; ++ahead) {
      if (const auto tile = walk.begin().next(ahead); tile.exists()) fetch(stages[ahead], tile);
      commit_copies();
    }
  }

  INLINE Stage& take(const KeyTile<KEYS>&) {
    wait_for_copies<STAGES - 1>();
    Warps::barrier();
    return stages[n];
  }

  INLINE void release(const KeyTile<KEYS>& tile, bool) {
    if (tile.next(STAGES).exists()) {
      Warps::barrier();
      fetch(stages[n], tile.next(STAGES));
    }
    commit_copies();
    n = n == STAGES - 1 ? 0 : n + 1;
  }

 private:
  INLINE void fetch(Stage& stage, const KeyTile<KEYS>& tile) const {
    const int rows = tile.keys_left();
    fetch_rows<Warps::THREADS>(stage.tile.k, kv.keys(tile.first).only(rows), kv.p.head_dim, Warps::thread());
    fetch_rows<Warps::THREADS>(stage.tile.v, kv.values(tile.first).only(rows), kv.p.value_dim, Warps::thread());
  }
};

// A thread's share of the quantized rows that its warp reads, in runs of RUN elements. A row past the walk's end
// repeats the last one, and gets no weight.
template <class Warps, int COLUMNS, int BITS = QUANTIZED_BITS> struct QuantizedRuns {
  static constexpr int RUN = 32, WORDS = BITS, IN_ROW = COLUMNS / RUN, SHARERS = 32 * ROW_WARPS;
  static constexpr int COUNT = ceil_div(WARP_KEYS * IN_ROW, SHARERS);
  Vector<u32> codes[COUNT][WORDS / 4];
  Dequantizer<Element, ScaleElement> groups[COUNT];

  INLINE void load(const StoredRows& from) {
    for_each_run([&](int n, int row, int column) {
      const TokenPlace at = from.place_of(row);
      UNROLL for (int part = 0; part < WORDS / 4; ++part)
        codes[n][part] = __builtin_bit_cast(Vector<u32>, __ldg(vectors_at(from, at, column) + part));
      auto of_group = [&](const Strided<const ScaleElement>& x) {
        return *element_at(x, at, from.head, (column >> from.array.group_shift) * x.strides[3]);
      };
      groups[n] = {of_group(from.array.scales), FP8 ? ScaleElement{} : of_group(from.array.biases)};
    });
  }

  static INLINE void prefetch(const StoredRows& from) {
    for_each_run([&](int, int row, int column) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(vectors_at(from, from.place_of(row), column)));
    });
  }

  // Every other pair of runs starts with its later half, which keeps eight lanes' stores in different banks.
  INLINE void store(SharedMatrix<Element, KEYS, COLUMNS>& to) const {
    constexpr int PAIRS_IN_WORD = 16 / BITS;
    for_each_run([&](int n, int row, int column) {
      const int swap = u32(column) / RUN & 2;
      auto word = [&](int w) { return codes[n][w / 4].at[w % 4]; };
      UNROLL for (int v = 0; v < 4; ++v) {
        Vector<u32> pairs;
        UNROLL for (int e = 0; e < 4; ++e) {
          const int w = (4 * v + e) / PAIRS_IN_WORD;
          pairs.at[e] = groups[n].pair(swap ? word(w ^ WORDS / 2) : word(w), e % PAIRS_IN_WORD);
        }
        to.tile.vectors[to.tile.index(row, column / 8 + (v ^ swap))] = __builtin_bit_cast(uint4, pairs);
      }
    });
  }

 private:
  // The host has seen that what changes from step to step takes one multiplication of 32 bits.
  template <class T> static INLINE const T* element_at(const Strided<const T>& x, TokenPlace at, int head, i64 column) {
    auto bytes = [](u32 index, i64 stride) { return u64(index) * u32(stride * sizeof(T)); };
    const u8* fixed = reinterpret_cast<const u8*>(x.row(PAGED ? 0 : at.page, head, 0) + column);
    return reinterpret_cast<const T*>(fixed + bytes(PAGED ? at.page : 0, x.strides[0]) + bytes(at.row, x.strides[2]));
  }

  static INLINE const uint4* vectors_at(const StoredRows& from, TokenPlace at, int column) {
    const int unit = u32(column) * BITS / 8 / sizeof(StoredUnit);
    return reinterpret_cast<const uint4*>(element_at(from.array.data, at, from.head, unit));
  }

  static INLINE void for_each_run(auto visit) {
    const u32 warp = Warps::warp(), thread = warp % ROW_WARPS * 32 + lane_index();
    UNROLL for (int n = 0; n < COUNT; ++n) {
      const u32 run = n * SHARERS + thread, column = (SHARERS % IN_ROW ? run : thread) % IN_ROW * RUN;
      if ((n + 1) * SHARERS > WARP_KEYS * IN_ROW && run >= WARP_KEYS * IN_ROW) break;
      visit(n, warp / ROW_WARPS * WARP_KEYS + run / IN_ROW, column);
    }
  }
};

// The next tile's codes wait in registers while this one is used. Warps dequantize only the keys that they read
// themselves, so where no two share those, they need not wait for each other.
template <class Warps, class Stage, class Source = GroupKvSource> struct DequantizingFeed {
  static constexpr int BUFFERS = 1;
  const Source& kv;
  Stage (&stages)[BUFFERS];
  QuantizedRuns<Warps, HEAD_DIM> keys;
  QuantizedRuns<Warps, VALUE_DIM> values;

  INLINE void start(const Walk& walk) {
    commit_copies();  // of the queries
    if (walk.begin().exists()) load(walk.begin());
    wait_for_copies();
    Warps::barrier();
  }

  INLINE Stage& take(const KeyTile<KEYS>& tile) {
    keys.store(stages[0].tile.k), values.store(stages[0].tile.v);
    if (!tile.is_last()) load(tile.next());
    if (const auto later = tile.next(PREFETCHED_TILES); PREFETCHED_TILES && later.exists()) {
      keys.prefetch(kv.keys(later.first).only(later.keys_left()));
      values.prefetch(kv.values(later.first).only(later.keys_left()));
    }
    meet(false);
    return stages[0];
  }

  // `all_have_read` the stage if they have merged their results through it.
  INLINE void release(const KeyTile<KEYS>&, bool all_have_read) { meet(all_have_read); }

 private:
  static INLINE void meet(bool all) {
    if (all || ROW_WARPS > 1) Warps::barrier();
    else __syncwarp();
  }

  INLINE void load(const KeyTile<KEYS>& tile) {
    keys.load(kv.keys(tile.first).only(tile.keys_left()));
    values.load(kv.values(tile.first).only(tile.keys_left()));
  }
};

template <class Warps, class Stage>
using TileFeed = Choose<DEQUANTIZES_AHEAD, DequantizingFeed<Warps, Stage>, CopyingFeed<Warps, Stage>>;
