// With STAGED_BIAS the copy engine brings the bias, a tile for each consumer and step. Lanes that fetch their own
// elements, as they must for other dtypes and layouts, touch eight cache lines for every 32 of them.
#pragma once
#include "attention/hopper/block.cuh"

using BiasTile = Choose<OWNS_KEYS, Panels<STEP, 64>, Panels<64, STEP>>;  // queries by keys
constexpr int BIAS_STAGES = 1;

struct BiasTiles { BiasTile slots[CONSUMERS][BIAS_STAGES]; };
struct NoBiasTiles {};
using BiasStorage = Choose<STAGED_BIAS, BiasTiles, NoBiasTiles>;

struct BiasRings {
  Ring<BIAS_STAGES> of[CONSUMERS];

  INLINE void init() { UNROLL for (auto& ring : of) ring.init(1, 4); }
};

struct BiasFetcher {
  Cursor<BIAS_STAGES> next;

  template <class Storage>
  INLINE void fetch(const Params& p, const TensorMap& map, Storage& tiles, BiasRings& rings, const Work& work) {
    if constexpr (STAGED_BIAS)
      for_each_step(p, work, [&](const Steps& step) {
        const int head = p.bias.strides[1] ? step.head : 0;
        const int entry = p.bias.strides[0] ? p.bias_entry(work.sequence.index) : 0;
        UNROLL for (int c = 0; c < CONSUMERS; ++c) {
          const int own = work.first + 64 * c;
          const TileSource source{map, OWNS_KEYS ? own : step.row, OWNS_KEYS ? step.row : own, head, entry};
          Writer<BiasTile, BIAS_STAGES>{rings.of[c], tiles.slots[c], next}.fill(
              [&](BiasTile& tile, Barrier& full) { tile.load(full, source); });
        }
        next.advance();
      });
  }
};

struct BiasReader {
  int consumer;
  Cursor<BIAS_STAGES> next;

  template <class Storage>
  INLINE void to_logits(Storage& tiles, BiasRings& rings, const Head& head, Slab<STEP>& scores,
                        SlabPlace<OWNS_KEYS> place, Slab<STEP>& cap_slopes) {
    if constexpr (STAGED_BIAS) {
      Reader<BiasTile, BIAS_STAGES> reader{rings.of[consumer], tiles.slots[consumer], next, next};
      const auto bias = reader.take().template slab<STEP, OWNS_KEYS>(threadIdx.x / 32 % 4 * 16);
      head.to_logits(scores, place, cap_slopes, [&](int e) {
        const float2 pair = unpack<Element>(bias.at[e / 2]);
        return e % 2 ? pair.y : pair.x;
      });
      fence_async_accesses();
      reader.release();
      next.advance();
    } else {
      head.to_logits(scores, place, cap_slopes);
    }
  }
};
