// How a consumer goes through a sparse walk. Only the producer reads the mask's table: it leaves a note beside each tile
// that it fetches. The bits of a partly visible tile are looked up while the tile's product runs.
#pragma once
#include "attention/sm90/schedule.cuh"

struct alignas(8) StepNote {
  enum : int { IS_LAST = 1, CUT_BY_MASK = 2, CUT_BY_POSITION = 4, IS_PAST_THE_END = 8, FLAGS = 15 };
  int first_and_flags, head;

  static INLINE StepNote of(const SparseTile<STEP>& tile) {
    return with(tile, 0, tile.span.is_unmasked(tile.first, STEP) ? 0 : CUT_BY_POSITION);
  }
  static INLINE StepNote of(const SparseQueryTile<STEP>& tile) { return with(tile, tile.head, 0); }

 private:
  static INLINE StepNote with(const auto& tile, int head, int flags) {
    return {tile.first | flags | (tile.is_last() ? IS_LAST : 0) | (tile.own.is_unmasked() ? 0 : CUT_BY_MASK), head};
  }
};

// Which of a lane's scores the mask shows, in a word for each cell. It needs blocks that are whole cells.
struct ShownBits {
  static constexpr int CELLS = ceil_div(STEP, CELL), OCTETS = STEP / CELLS / 8;
  u32 words[CELLS];

  static INLINE ShownBits of(const Head& head, FragmentPlace<OWNS_KEYS> place) {
    const BlockMask& mask = *head.p.block_mask;
    ShownBits shown;
    int entries[CELLS];
    UNROLL for (int cell = 0; cell < CELLS; ++cell)
      entries[cell] = mask.entry_at(head.in_block_mask(), place.query(32 * cell), place.key(32 * cell));
    UNROLL for (int cell = 0; cell < CELLS; ++cell) {
      shown.words[cell] = entries[cell] > 0 ? ~0u : 0;
      if (mask.has_bits(entries[cell])) shown.words[cell] = word_of(mask.bits_of(entries[cell]), place);
    }
    return shown;
  }

  INLINE void hide(Fragment<STEP>& scores) const {
    UNROLL for (int e = 0; e < scores.SIZE; ++e)
      if (!(words[e / 32] >> bit_of(e % 32 / 4, scores.half_of(e), e % 2) & 1)) scores.at[e] = -INF;
  }

 private:
  // Of the lane's `odd` column among eight.
  static constexpr int bit_of(int octet, int half, int odd) {
    return OWNS_KEYS ? octet + 8 * half + 16 * odd : octet % 4 * 8 + octet / 4 * 2 + 4 * half + odd;
  }

  // A query's bits are one word, of which a lane keeps two in every eight.
  static INLINE u32 word_of(const u16* bits, QueriesByKeys place) {
    u32 word = 0;
    UNROLL for (int half = 0; half < 2; ++half) {
      const u64 row = __ldg(reinterpret_cast<const u64*>(bits) + place.row % 64u + 8 * half) >> place.column % 64u;
      word |= (u32(row) & 0x03030303 | (u32(row >> 32) & 0x03030303) << 2) << 4 * half;
    }
    return word;
  }

  // Each lane fetches the warp's 16 keys of two queries, and then collects its own from the others.
  static INLINE u32 word_of(const u16* bits, KeysByQueries place) {
    const u16* own = bits + 8 * lane_index() + place.row % 64u / 16;
    const u32 pair = __ldg(own) | __ldg(own + 4) << 16;
    u32 word = 0;
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      const u32 theirs = __shfl_sync(ALL_LANES, pair, place.column % 64u / 2 + 4 * octet);
      word |= (theirs >> lane_row_offset() & 0x01010101) << octet;
    }
    return word;
  }
};

// Stands for a step of a sparse walk. Until it has read its note, it knows only whether it exists.
struct NotedStep {
  int first, head, flags, flags_of_walk;

  INLINE void read(const StepNote& shared) {
    const StepNote note = shared;
    const int word = from_first_lane(note.first_and_flags);
    first = word & ~StepNote::FLAGS, flags = word | flags_of_walk;
    if constexpr (OWNS_KEYS) head = from_first_lane(note.head);
  }

  INLINE bool exists() const { return !(flags & StepNote::IS_PAST_THE_END); }
  INLINE bool is_last() const { return flags & StepNote::IS_LAST; }
  INLINE NotedStep next() const { return {0, 0, is_last() ? StepNote::IS_PAST_THE_END : 0, flags_of_walk}; }
  INLINE void make_walk_partial() { flags_of_walk = StepNote::CUT_BY_POSITION, flags |= flags_of_walk; }

  // These two leave the mask to `SparseHider`.
  INLINE bool is_partial() const { return flags & StepNote::CUT_BY_POSITION; }
  INLINE void hide(const Head& head, Fragment<STEP>& scores, FragmentPlace<OWNS_KEYS> place) const {
    Mask::hide_by_position(head, scores, place);
  }
};

// A step as a consumer knows it.
using OwnStep = Choose<SPARSE, NotedStep, Step>;

INLINE int head_of(const Work& work, const NotedStep& tile) { return OWNS_KEYS ? tile.head : work.head; }

template <class Own = OwnStep> INLINE Own first_step_of(const Work& work) {
  if constexpr (SPARSE) return Own{};
  else return work.walk.begin();
}

// Once the step's tile has landed.
INLINE void read_note(auto& tile, const StepNote& note) {
  if constexpr (SPARSE) tile.read(note);
}

// Hides what a sparse mask does. It is made before the wait for the scores.
struct SparseHider {
  bool is_cut;
  ShownBits shown;

  static INLINE SparseHider of(const auto& tile, const Head& head, FragmentPlace<OWNS_KEYS> place) {
    SparseHider hider{};
    if constexpr (SPARSE) hider.is_cut = tile.flags & StepNote::CUT_BY_MASK;
    if (BLOCKS_ARE_CELLS && hider.is_cut) hider.shown = ShownBits::of(head, place);
    return hider;
  }

  INLINE void hide(const Head& head, Fragment<STEP>& scores, FragmentPlace<OWNS_KEYS> place) const {
    if (!SPARSE || !is_cut) return;
    if constexpr (BLOCKS_ARE_CELLS) shown.hide(scores);
    else Mask::hide_by_blocks(head, scores, place);
  }
};
