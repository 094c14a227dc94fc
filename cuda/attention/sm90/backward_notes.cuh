// What the backward pass needs to know about each query, and the producer warp that works it out for a step's columns.
#pragma once
#include "attention/common/backward_weights.cuh"
#include "attention/sm90/producer.cuh"
#include "attention/sm90/score_function.cuh"

// What the softmax left for one query. Past the sequence's end it makes every weight 0.
struct RowState {
  float shift, delta;

  static INLINE RowState of(const Params& p, const Sequence& sequence, int head, int i) {
    if (i >= sequence.q_len) return {INF, 0};
    const i64 row = sequence.row_index(p, head, i);
    return {weight_shift(p.lse[row]), FinalWeights::delta_for(p, p.delta[row])};
  }
};

// They travel with a step's tile of q or k, under the same barriers.
constexpr bool HAS_NOTES = OWNS_KEYS || ScoreFunction::CHANGES_WEIGHTS;
struct alignas(8) StepNotes {
  float shift[OWNS_KEYS ? STEP : 2], delta[OWNS_KEYS ? STEP : 2];
  WeightNotes weights;
  Range unmasked;    // OWNS_KEYS: the keys that all of the step's queries see; none if any of those is rebased
  int rebased_head;  // OWNS_KEYS: the step's head in that case, and otherwise -1
};

// A step's notes in the fetching warp's registers. They are looked up before the wait for a slot.
struct NotesInHand {
  static constexpr int PER_LANE = ceil_div(STEP, 32);
  ScoreFunction score_function;
  RowState rows[PER_LANE];
  Range unmasked;
  bool rebased;

  static INLINE NotesInHand of(const Params& p, const Work& work, const auto& step) {
    NotesInHand own{ScoreFunction::of({p, work.sequence, head_of(work, step)})};
    if constexpr (OWNS_KEYS) {
      UNROLL for (int n = 0; n < PER_LANE; ++n)
        own.rows[n] = RowState::of(p, work.sequence, step.head, step.first + 32 * n + lane_index());
      UNROLL for (const RowState& row : own.rows) own.rebased |= is_rebased(row.shift);
      own.rebased = __any_sync(ALL_LANES, own.rebased);
      if (!own.rebased) own.unmasked = step.by_position().unmasked_keys(p, work.sequence);
    }
    return own;
  }

  // Each lane then arrives on the barrier of the step's tile.
  INLINE void write(StepNotes& notes, Barrier& full, const Work& work, const Step& step) const {
    UNROLL for (int n = 0; n < PER_LANE; ++n) {
      const int column = 32 * n + lane_index();
      if (column >= STEP) continue;
      if constexpr (OWNS_KEYS) notes.shift[column] = rows[n].shift, notes.delta[column] = rows[n].delta;
      notes.weights.write(score_function, column, step.first + column);
    }
    if (OWNS_KEYS && lane_index() == 0)
      notes.unmasked = unmasked, notes.rebased_head = rebased ? head_of(work, step) : -1;
    full.arrive();
  }
};

// As `fetch_steps`, for the queue's leader.
template <class Tile, int STAGES>
INLINE void fetch_steps_with_notes(const Params& p, StepSource source, WorkQueue& queue, StepRing<STAGES>& ring,
                                   Tile (&slots)[STAGES], StepNotes (&notes_by_stage)[STAGES]) {
  prefetch_map(source.map);
  Writer<Tile, STAGES> writer{ring, slots};
  StepLoader loader{p, source, {ring.landed}};
  queue.for_all_steps<LEADING>(p, ring.full[0], [&](const Work& work, const Step& step) {
    const auto notes = NotesInHand::of(p, work, step);
    writer.fill([&](Tile& tile, Barrier& full) {
      ring.note(writer.next.stage(), step);
      loader.load(tile, full, work, step, loader.locate(work, step));
      notes.write(notes_by_stage[writer.next.stage()], full, work, step);
    });
  });
}

// Where a consumer finds the state of an element's query, and whether a step is partial. A step with a rebased query
// counts as partial, so that the others need only one test.

// Queries are the columns, and the notes have it all.
struct QueriesOnColumns {
  int own_keys;  // the consumer's first

  static INLINE QueriesOnColumns of(const Params&, const Work& work, int consumer) {
    return {work.first + 64 * consumer};
  }
  INLINE void note_rebased_rows(auto&) const {}
  INLINE bool is_partial(const auto&, const StepNotes& notes) const {
    return !from_first_lane(own_keys >= notes.unmasked.begin & own_keys + 64 <= notes.unmasked.end);
  }
  INLINE void rebase_logits(const Head& head, const StepNotes& notes, Fragment<STEP>& logits,
                            KeysByQueries place) const {
    if (notes.rebased_head >= 0) rebase({head.p, head.sequence, notes.rebased_head}, logits, place);
  }
  INLINE float shift(const StepNotes& notes, int e) const { return of_column(notes.shift, e); }
  INLINE float delta(const StepNotes& notes, int e) const { return of_column(notes.delta, e); }
};

// Queries are the rows, and a lane keeps the state of its two.
struct QueriesOnRows {
  RowState rows[2];

  static INLINE QueriesOnRows of(const Params& p, const Work& work, int consumer) {
    const int upper = work.first + warp_row(consumer) + lane_row_offset();
    return {{RowState::of(p, work.sequence, work.head, upper), RowState::of(p, work.sequence, work.head, upper + 8)}};
  }
  INLINE void note_rebased_rows(auto& tile) const {
    if (any_rebased()) tile.make_walk_partial();
  }
  INLINE bool is_partial(const auto& tile, const StepNotes&) const { return tile.is_partial(); }
  INLINE void rebase_logits(const Head& head, const StepNotes&, Fragment<STEP>& logits, QueriesByKeys place) const {
    if (any_rebased()) rebase(head, logits, place);
  }
  INLINE bool any_rebased() const {
    return __any_sync(ALL_LANES, is_rebased(rows[0].shift) | is_rebased(rows[1].shift));
  }
  INLINE float shift(const StepNotes&, int e) const { return rows[Fragment<STEP>::half_of(e)].shift; }
  INLINE float delta(const StepNotes&, int e) const { return rows[Fragment<STEP>::half_of(e)].delta; }
};

using QueryStates = Choose<OWNS_KEYS, QueriesOnColumns, QueriesOnRows>;
