// Attention backward on Hopper. Every gradient row is summed by one warpgroup, in registers and in a fixed order, so
// there are no atomics, no float32 buffer and no waiting between blocks. The price is that P and dS are computed twice:
//
//              own pair   other pair   scores      dweights     sums of dS (WITH_DS)   sums of P (WITH_P)
//   queries    Q, dO      K, V         Q·Kᵀ        dO·Vᵀ        dQ += dS·K             -
//   OWNS_KEYS  K, V       Q, dO        K·Qᵀ        V·dOᵀ        dK += dSᵀ·Q            dV += Pᵀ·dO
//
// So one kernel serves both. In each pair the "score" tile is HEAD_DIM wide and the "value" tile VALUE_DIM. A consumer
// keeps its 64 rows of the own pair in shared memory, while the other pair passes through two rings, STEP rows at a
// time. A step's notes travel with its score tile, under the same barriers.
#include "attention/hopper/bias.cuh"
#include "attention/hopper/store.cuh"
#include "attention/weights.cuh"
#include "core/wgmma.cuh"

using OwnScoreTile = Panels<64, HEAD_DIM>;
using OwnValueTile = Panels<64, VALUE_DIM>;
using ScoreTile = Panels<STEP, HEAD_DIM>;
using ValueTile = Panels<STEP, VALUE_DIM>;

struct OwnPair {
  OwnScoreTile score;
  OwnValueTile value;

  INLINE void load(Barrier& full, const TileSource& a, const TileSource& b) {
    score.load(full, a), value.load(full, b);
  }
  static INLINE void prefetch(const TileSource& a, const TileSource& b) {
    OwnScoreTile::prefetch(a), OwnValueTile::prefetch(b);
  }
};

struct OwnScoreAlone {
  OwnScoreTile score;

  INLINE void load(Barrier& full, const TileSource& a, const TileSource&) { score.load(full, a); }
  static INLINE void prefetch(const TileSource& a, const TileSource&) { OwnScoreTile::prefetch(a); }
};

using OwnTiles = Choose<WITH_DS, OwnPair, OwnScoreAlone>;

// What the softmax left for one query. Past the sequence's end it makes every weight 0.
// With dropout, dS is summed without the factor `keep_scale`, which joins the result's.
struct RowState {
  float shift, delta;

  static INLINE RowState of(const Params& p, const Sequence& sequence, int head, int i) {
    if (i >= sequence.q_len) return {INF, 0};
    const i64 row = sequence.row_index(p, head, i);
    return {weight_shift(p.lse[row]), DROPOUT ? p.delta[row] * fast_reciprocal(p.keep_scale) : p.delta[row]};
  }
};

// What consumers need for each column of a step, worked out once by the warp that fetches it.
constexpr bool HAS_NOTES = OWNS_KEYS || DROPOUT;
struct alignas(8) StepNotes {
  float shift[OWNS_KEYS ? STEP : 2], delta[OWNS_KEYS ? STEP : 2];
  u32 column_bits[DROPOUT ? STEP : 2];
  DropoutBits bits;
  Range solid;  // OWNS_KEYS: the keys that all of the step's queries see; none if it is `rebased`
  bool rebased;
};

// The value for the column of a slab's element e.
template <class T> INLINE T of_column(const T* values, int e) {
  struct alignas(8) Pair { T at[2]; };
  const Pair pair = *reinterpret_cast<const Pair*>(values + e / 4 * 8 + slab_first_column());
  return pair.at[e % 2];
}

struct Shared {
  OwnTiles own[CONSUMERS][OWN_STAGES];
  ScoreTile score[STAGES];
  ValueTile value[VALUE_STAGES];
  BiasStorage bias;
  StepNotes notes[STAGES];
  Ring<OWN_STAGES> own_ring[CONSUMERS];
  StepRing<STAGES> score_ring;
  StepRing<VALUE_STAGES> value_ring;
  BiasRings bias_rings;
  WorkQueue queue;

  INLINE void init() {
    UNROLL for (auto& ring : own_ring) ring.init(1 + WITH_DS, 4);
    score_ring.init(HAS_NOTES ? 1 + 32 : 1), value_ring.init(1), bias_rings.init();
  }
};

INLINE void fetch_own(const Params& p, const TensorMap& score_map, const TensorMap& value_map,
                      const TensorMap& bias_map, Shared& shared) {
  prefetch_map(score_map), prefetch_map(value_map);
  Cursor<OWN_STAGES> next;
  BiasFetcher bias;
  shared.queue.for_each(p, [&](const Work& work) {
    fetch_own_rows(work, shared.own_ring, shared.own, next, score_map, value_map);
    bias.fetch(p, bias_map, shared.bias, shared.bias_rings, work);
  });
}

// Each lane arrives on the score tile's barrier once it has written its notes.
INLINE void fetch_scores_with_notes(const Params& p, const TensorMap& map, Shared& shared) {
  prefetch_map(map);
  Writer<ScoreTile, STAGES> writer{shared.score_ring, shared.score};
  StepLoader loader{p, map, shared.score_ring.landed};
  shared.queue.for_each(p, [&](const Work& work) {
    for_each_step(p, work, [&](const Steps& step) {
      constexpr int PER_LANE = ceil_div(STEP, 32);
      const Head head = Head::of(p, work.sequence, step.head);
      RowState rows[PER_LANE];
      KeySpan keys;
      bool rebased = false;
      if constexpr (OWNS_KEYS) {
        UNROLL for (int n = 0; n < PER_LANE; ++n)
          rows[n] = RowState::of(p, work.sequence, step.head, step.row + 32 * n + lane_index());
        UNROLL for (const RowState& row : rows) rebased |= is_rebased(row.shift);
        rebased = __any_sync(ALL_LANES, rebased);
        keys = step.row + STEP <= work.sequence.q_len && !rebased ? head.keys_for(step.row, STEP) : KeySpan{};
      }
      StepNotes& notes = shared.notes[writer.next.stage()];
      writer.fill([&](ScoreTile& tile, Barrier& full) {
        loader.load(tile, full, step);
        UNROLL for (int n = 0; n < PER_LANE; ++n) {
          const int column = 32 * n + lane_index(), row = step.row + column;
          if (column >= STEP) continue;
          if constexpr (OWNS_KEYS) notes.shift[column] = rows[n].shift, notes.delta[column] = rows[n].delta;
          if constexpr (DROPOUT)
            notes.column_bits[column] = OWNS_KEYS ? head.bits.of_query(row) : head.bits.of_key(row);
        }
        if (DROPOUT && lane_index() == 0) notes.bits = head.bits;
        if (OWNS_KEYS && lane_index() == 0) notes.solid = {keys.solid_begin, keys.solid_end}, notes.rebased = rebased;
        full.arrive();
      });
    });
  });
}

INLINE void differentiate(const Params& p, Shared& shared, int consumer) {
  Reader<OwnTiles, OWN_STAGES> own_tiles{shared.own_ring[consumer], shared.own[consumer]};
  Reader<ScoreTile, STAGES> score_tiles{shared.score_ring, shared.score};
  Reader<ValueTile, VALUE_STAGES> value_tiles{shared.value_ring, shared.value};
  BiasReader bias{consumer};
  const Turns<TAKE_TURNS ? CONSUMERS : 1> turns(consumer);
  const int warp_row = threadIdx.x / 32 % 4 * 16;

  shared.queue.for_each(p, [&](const Work& work) {
    const Sequence& sequence = work.sequence;
    const int own_row = work.first + 64 * consumer, lane_row = own_row + warp_row + slab_first_row();
    Slab<HEAD_DIM> ds_sums{};
    Slab<VALUE_DIM> p_sums{};

    if (!work.idle()) {
      Steps steps(p, work);
      RowState own_states[2];
      if constexpr (!OWNS_KEYS)
        UNROLL for (int half = 0; half < 2; ++half)
          own_states[half] = RowState::of(p, sequence, work.head, lane_row + 8 * half);
      auto own_rows_rebased = [&] {
        return __any_sync(ALL_LANES, is_rebased(own_states[0].shift) | is_rebased(own_states[1].shift));
      };
      KeySpan span = work.span;
      const OwnTiles& own_pair = own_tiles.take();
      HalfSlab<STEP> weights, dscores;  // of the previous step, not yet in the sums

      auto start_sums = [&] {
        if constexpr (WITH_P)
          wgmma::start_adding<Element>(p_sums, weights, WITH_DS ? value_tiles.held() : value_tiles.take());
        if constexpr (WITH_DS) wgmma::start_adding<Element>(ds_sums, dscores, score_tiles.held());
      };
      auto finish_sums = [&](auto running) {
        if constexpr (WITH_P) wgmma::finish<running.value + WITH_DS>(p_sums, weights), value_tiles.release();
        if constexpr (WITH_DS) wgmma::finish<running.value>(ds_sums, dscores);
        score_tiles.release();
      };

      auto step = [&](const auto& own, auto has_previous) {
        Slab<STEP> scores, dweights, cap_slopes;
        const StepNotes& notes = shared.notes[score_tiles.next.stage()];
        turns.wait();
        if constexpr (has_previous.value) start_sums();
        wgmma::start_times_transposed<Element, HEAD_DIM>(scores, own.score, score_tiles.take());
        turns.pass();
        if constexpr (has_previous.value) finish_sums(Constant<1>());  // which frees the registers for dweights
        if constexpr (WITH_DS)
          wgmma::start_times_transposed<Element, VALUE_DIM>(dweights, own.value, value_tiles.take());

        const Head head = Head::of(p, sequence, steps.head);
        const auto place = SlabPlace<OWNS_KEYS>::of(own_row + warp_row, steps.row);
        if (!OWNS_KEYS && !has_previous.value && own_rows_rebased()) span.solid_end = 0;  // one test in a solid step
        const bool solid = OWNS_KEYS ? from_first_lane(own_row >= notes.solid.begin & own_row + 64 <= notes.solid.end)
                                     : span.is_solid(steps.row, STEP);
        u32 row_bits[2];
        if constexpr (DROPOUT)
          UNROLL for (int half = 0; half < 2; ++half)
            row_bits[half] =
                OWNS_KEYS ? notes.bits.of_key(lane_row + 8 * half) : notes.bits.of_query(lane_row + 8 * half);

        wgmma::finish<WITH_DS>(scores);
        bias.to_logits(shared.bias, shared.bias_rings, head, scores, place, cap_slopes);
        if (!solid) {
          head.hide(scores, place);
          if (MAY_REBASE && (OWNS_KEYS ? notes.rebased : own_rows_rebased())) rebase(head, scores, place);
        }
        UNROLL for (int e = 0; e < scores.SIZE; ++e)
          scores.at[e] =
              weight_of(p, scores.at[e], OWNS_KEYS ? of_column(notes.shift, e) : own_states[scores.half_of(e)].shift);

        if constexpr (WITH_DS) wgmma::finish<0>(dweights);
        if constexpr (!WITH_P) value_tiles.release();
        if (steps.last()) own_tiles.release();  // this branch also keeps dS apart from the exponentials: 5% faster
        UNROLL for (int e = 0; e < scores.SIZE; ++e) {
          const int half = scores.half_of(e);
          const float weight = scores.at[e], delta = OWNS_KEYS ? of_column(notes.delta, e) : own_states[half].delta;
          if constexpr (DROPOUT)
            scores.at[e] = row_bits[half] * of_column(notes.column_bits, e) >= p.drop_below ? weight : 0;
          if constexpr (WITH_DS) {
            const float dlogit =
                DROPOUT ? fmaf(scores.at[e], dweights.at[e], -weight * delta) : weight * (dweights.at[e] - delta);
            dweights.at[e] = SOFTCAP ? dlogit * cap_slopes.at[e] : dlogit;
          }
        }
        if constexpr (WITH_DS) dscores = to_half<Element>(dweights);
        if constexpr (WITH_P) weights = to_half<Element>(scores);
      };

      step(own_pair, Constant<false>());
      NO_UNROLL while (steps.advance()) step(own_pair, Constant<true>());
      start_sums();
      finish_sums(Constant<0>());
    }

    auto store = [&](const Strided<Element>& gradient, const auto& sums, int columns, float factor) {
      const int length = OWNS_KEYS ? sequence.kv_len : sequence.q_len;
      const ResultRows rows{OWNS_KEYS ? sequence.key_row(gradient, work.head, lane_row)
                                      : sequence.query_row(gradient, work.head, lane_row),
                            work.end - lane_row,
                            {lane_row < length ? factor : 0, lane_row + 8 < length ? factor : 0}};
      rows.store(sums, gradient.strides[2], columns);
    };
    if constexpr (WITH_P) store(p.dv, p_sums, p.value_dim, p.keep_scale);
    if constexpr (WITH_DS) store(OWNS_KEYS ? p.dk : p.dq, ds_sums, p.head_dim, p.scale * p.keep_scale);
  });
}

// The kernels of one backward pass need nothing of each other: only the FIRST must wait for what came before.
KERNEL __launch_bounds__(THREADS, 1)
    attention_backward(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule,
                       const __grid_constant__ TensorMap own_score, const __grid_constant__ TensorMap own_value,
                       const __grid_constant__ TensorMap score, const __grid_constant__ TensorMap value,
                       const __grid_constant__ TensorMap bias) {
  auto fetch = [&](Shared& shared, int fetcher) {
    if (fetcher == 0) fetch_own(p, own_score, own_value, bias, shared);
    else if (fetcher == 1) fetch_steps(p, value, shared.queue, shared.value_ring, shared.value);
    else if constexpr (HAS_NOTES) fetch_scores_with_notes(p, score, shared);
    else fetch_steps(p, score, shared.queue, shared.score_ring, shared.score);
  };
  run_block<Shared, FIRST>(p, schedule, fetch,
                           [&](Shared& shared, int consumer) { differentiate(p, shared, consumer); });
}
