// What the producer's fetching warps do: copy the consumers' own rows, and the other side's rows step by step.
#pragma once
#include "attention/sm90/block.cuh"
#include "attention/sm90/kv_source.cuh"
#include "attention/sm90/sparse_steps.cuh"

using OwnSource = Choose<OWNS_KEYS, TmaKvSource, TmaQuerySource>;
using StepSource = Choose<OWNS_KEYS, TmaQuerySource, TmaKvSource>;

// Each consumer has a ring of its own for its rows, as they finish with them at different times. A slot holds a tile
// from each of `sources`. With one slot the copy cannot start until it is wanted soon, so L2 is asked for it ahead.
// Own rows past the sequence's end may hold anything: they reach only their own results, which are not kept.
template <class Slot, int STAGES, class... Sources>
INLINE void fetch_own_rows(const Work& work, Ring<STAGES> (&rings)[CONSUMERS], Slot (&slots)[CONSUMERS][STAGES],
                           Cursor<STAGES>& next, Sources... sources) {
  if (work.walk.is_empty()) return;
  auto rows = [&](OwnSource source, int consumer) {
    return source.at(work.sequence, work.head, work.first + 64 * consumer);
  };
  if constexpr (STAGES == 1) UNROLL for (int c = 0; c < CONSUMERS; ++c) Slot::prefetch(rows(sources, c)...);
  UNROLL for (int c = 0; c < CONSUMERS; ++c)
    Writer<Slot, STAGES>{rings[c], slots[c], next}.fill(
        [&](Slot& slot, Barrier& full) { slot.load(full, rows(sources, c)...); });
  next.advance();
}

// A ring for the other side's rows.
template <int STAGES> struct StepRing : Ring<STAGES> {
  Barrier landed;  // for the fetching warp alone
  StepNote sparse_notes[SPARSE ? STAGES : 1];

  // By the fetching warp, before it fills that slot.
  INLINE void note(int stage, const auto& step) {
    if constexpr (SPARSE) sparse_notes[stage] = StepNote::of(step), __syncwarp();
  }

  INLINE void init(int writers) { Ring<STAGES>::init(writers, CONSUMER_WARPS), landed.init(1); }
};

// For rows that are summed over. A weight of 0 does not cancel a NaN, so those past the sequence's end must be zeros.
// The copy engine sees to that at the array's end; elsewhere the tile is cleared before it is handed over.
// (Moving the map's edge onto the sequence's end would need a base outside the array, which the copy engine faults on.)
struct ClearingLoader {
  Barrier& landed;
  u32 phase = 0;

  // The sequence has `rows` from the tile's first on. `start(barrier)` starts the copy.
  template <int ROWS, int COLUMNS> INLINE void load(Panels<ROWS, COLUMNS>& tile, Barrier& full, int rows, auto start) {
    if (!RAGGED || rows >= ROWS) return start(full);
    start(landed);
    landed.wait(phase);
    phase ^= 1;
    tile.clear_from(rows);
    fence_async_accesses();
    full.arrive_as_warp();
  }
};

struct StepLoader {
  const Params& p;
  StepSource source;
  ClearingLoader loader;

  // Before the wait for a slot, which then hides the look-up of pages.
  INLINE TileSource locate(const Work& work, const Step& step) const {
    const int head = source.head_for(p, head_of(work, step));
    return PAGED ? part_in_page(p, source.map, work.sequence, head, step.first)
                 : source.at(work.sequence, head, step.first);
  }

  template <class Tile>
  INLINE void load(Tile& tile, Barrier& full, const Work& work, const Step& step, const TileSource& from) {
    loader.load(tile, full, source.length(work.sequence) - step.first, [&](Barrier& barrier) {
      if constexpr (PAGED) tile.template load_in_parts<PAGE_ROWS>(barrier, from);
      else tile.load(barrier, from);
    });
  }
};

// All that a warp does which fetches one array of the other side. One such warp leads the queue.
template <StepsOrder ORDER, class Tile, int STAGES>
INLINE void fetch_steps(const Params& p, StepSource source, WorkQueue& queue, StepRing<STAGES>& ring,
                        Tile (&slots)[STAGES]) {
  prefetch_map(source.map);
  Writer<Tile, STAGES> writer{ring, slots};
  StepLoader loader{p, source, {ring.landed}};
  queue.for_all_steps<ORDER>(p, ring.full[0], [&](const Work& work, const Step& step) {
    const TileSource from = loader.locate(work, step);
    writer.fill([&](Tile& tile, Barrier& full) {
      ring.note(writer.next.stage(), step);
      loader.load(tile, full, work, step, from);
    });
  });
}
