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
#include "attention/softmax.cuh"
#include "core/wgmma.cuh"

using OwnScoreTile = Panels<64, HEAD_DIM>;
using OwnValueTile = Panels<64, VALUE_DIM>;
using ScoreTile = Panels<STEP, HEAD_DIM>;
using ValueTile = Panels<STEP, VALUE_DIM>;

struct OwnPair {
  OwnScoreTile score;
  OwnValueTile value;
};
struct OwnScoreAlone { OwnScoreTile score; };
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
  Range solid;  // OWNS_KEYS: the keys that all of the step's queries see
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
  Ring<STAGES> score_ring;
  Ring<VALUE_STAGES> value_ring;
  BiasRings bias_rings;
  WorkQueue queue;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Maps { const TensorMap &own_score, &own_value, &score, &value, &bias; };

// A tile of keys meets the queries of each head in its group; a tile of queries meets one head's keys.
struct Steps {
  const Work& work;
  int head, row, left;

  INLINE Steps(const Params& p, const Work& work)
      : work(work), head(OWNS_KEYS ? work.head * p.group : work.head), row(work.span.begin),
        left(from_first_lane(ceil_div(work.span.end - row, STEP) * (OWNS_KEYS ? p.group : 1))) {}

  INLINE bool last() const { return left == 1; }
  INLINE bool advance() {
    row += STEP;
    if (OWNS_KEYS && row >= work.span.end) row = work.span.begin, ++head;
    return --left > 0;
  }
  INLINE TileSource source(const Params& p, const TensorMap& map) const {
    return OWNS_KEYS ? query_rows(p, map, work.sequence, head, row) : key_rows(p, map, work.sequence, head / p.group, row);
  }
};

template <class Do> INLINE void for_each_step(const Params& p, const Work& work, Do body) {
  if (work.idle()) return;
  Steps steps(p, work);
  NO_UNROLL do body(steps);
  while (steps.advance());
}

INLINE void fetch_own(const Params& p, const Maps& maps, Shared& shared) {
  Cursor<OWN_STAGES> next;
  BiasFetcher bias;
  shared.queue.for_each(p, [&](const Work& work) {
    if (work.idle()) return;
    auto rows = [&](const TensorMap& map, int consumer) {
      return (OWNS_KEYS ? key_rows : query_rows)(p, map, work.sequence, work.head, work.first + 64 * consumer);
    };
    if constexpr (OWN_STAGES == 1)
      UNROLL for (int c = 0; c < CONSUMERS; ++c) {
        rows(maps.own_score, c).template prefetch<OwnScoreTile>();
        if constexpr (WITH_DS) rows(maps.own_value, c).template prefetch<OwnValueTile>();
      }
    UNROLL for (int c = 0; c < CONSUMERS; ++c)
      Writer<OwnTiles, OWN_STAGES>{shared.own_ring[c], shared.own[c], next}.fill([&](auto& tiles, Barrier& full) {
        rows(maps.own_score, c)(tiles.score, full);
        if constexpr (WITH_DS) rows(maps.own_value, c)(tiles.value, full);
      });
    next.advance();
    if constexpr (STAGED_BIAS)
      for_each_step(p, work, [&](const Steps& step) { bias.fetch(p, maps.bias, shared.bias, shared.bias_rings, work, step.head, step.row); });
  });
}

INLINE void fetch_score_tiles(const Params& p, const Maps& maps, Shared& shared) {
  Writer<ScoreTile, STAGES> writer{shared.score_ring, shared.score};
  shared.queue.for_each(p, [&](const Work& work) {
    for_each_step(p, work, [&](const Steps& step) {
      if constexpr (!HAS_NOTES) return writer.fill(step.source(p, maps.score));
      constexpr int PER_LANE = ceil_div(STEP, 32);
      const Head head = Head::of(p, work.sequence, step.head);
      RowState rows[PER_LANE];
      KeySpan keys;
      if constexpr (OWNS_KEYS) {
        UNROLL for (int n = 0; n < PER_LANE; ++n) rows[n] = RowState::of(p, work.sequence, step.head, step.row + 32 * n + lane_index());
        keys = step.row + STEP <= work.sequence.q_len ? head.keys_for(step.row, STEP) : KeySpan{};
      }
      StepNotes& notes = shared.notes[writer.next.stage()];
      writer.fill([&](ScoreTile& tile, Barrier& full) {
        step.source(p, maps.score)(tile, full);
        UNROLL for (int n = 0; n < PER_LANE; ++n) {
          const int column = 32 * n + lane_index(), row = step.row + column;
          if (column >= STEP) continue;
          if constexpr (OWNS_KEYS) notes.shift[column] = rows[n].shift, notes.delta[column] = rows[n].delta;
          if constexpr (DROPOUT) notes.column_bits[column] = OWNS_KEYS ? head.bits.of_query(row) : head.bits.of_key(row);
        }
        if (DROPOUT && lane_index() == 0) notes.bits = head.bits;
        if (OWNS_KEYS && lane_index() == 0) notes.solid = {keys.solid_begin, keys.solid_end};
        full.arrive();
      });
    });
  });
}

INLINE void fetch_value_tiles(const Params& p, const Maps& maps, Shared& shared) {
  Writer<ValueTile, VALUE_STAGES> writer{shared.value_ring, shared.value};
  shared.queue.for_each(p, [&](const Work& work) {
    for_each_step(p, work, [&](const Steps& step) { writer.fill(step.source(p, maps.value)); });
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
      if constexpr (!OWNS_KEYS) UNROLL for (int half = 0; half < 2; ++half) own_states[half] = RowState::of(p, sequence, work.head, lane_row + 8 * half);
      const OwnTiles& own_rows = own_tiles.take();
      HalfSlab<STEP> weights, dscores;  // of the previous step, not yet in the sums

      auto start_sums = [&] {
        if constexpr (WITH_P) wgmma::start_adding<Element>(p_sums, weights, WITH_DS ? value_tiles.held() : value_tiles.take());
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
        if constexpr (WITH_DS) wgmma::start_times_transposed<Element, VALUE_DIM>(dweights, own.value, value_tiles.take());

        const Head head = Head::of(p, sequence, steps.head);
        const auto place = SlabPlace<OWNS_KEYS>::of(own_row + warp_row, steps.row);
        const bool solid = OWNS_KEYS ? from_first_lane(own_row >= notes.solid.begin & own_row + 64 <= notes.solid.end)
                                     : work.span.is_solid(steps.row, STEP);
        u32 row_bits[2];
        if constexpr (DROPOUT)
          UNROLL for (int half = 0; half < 2; ++half)
            row_bits[half] = OWNS_KEYS ? notes.bits.of_key(lane_row + 8 * half) : notes.bits.of_query(lane_row + 8 * half);

        wgmma::finish<WITH_DS>(scores);
        bias.to_logits(shared.bias, shared.bias_rings, head, scores, place, cap_slopes);
        if (!solid) head.hide(scores, place);
        UNROLL for (int e = 0; e < scores.SIZE; ++e)
          scores.at[e] = weight_of(p, scores.at[e], OWNS_KEYS ? of_column(notes.shift, e) : own_states[scores.half_of(e)].shift);

        if constexpr (WITH_DS) wgmma::finish<0>(dweights);
        if constexpr (!WITH_P) value_tiles.release();
        if (steps.last()) own_tiles.release();
        UNROLL for (int e = 0; e < scores.SIZE; ++e) {
          const int half = scores.half_of(e);
          const float weight = scores.at[e], delta = OWNS_KEYS ? of_column(notes.delta, e) : own_states[half].delta;
          if constexpr (DROPOUT) scores.at[e] = row_bits[half] * of_column(notes.column_bits, e) >= p.drop_below ? weight : 0;
          if constexpr (WITH_DS) {
            const float dlogit = DROPOUT ? fmaf(scores.at[e], dweights.at[e], -weight * delta) : weight * (dweights.at[e] - delta);
            dweights.at[e] = SOFTCAP ? dlogit * cap_slopes.at[e] : dlogit;
          }
        }
        if constexpr (WITH_DS) dscores = to_half<Element>(dweights);
        if constexpr (WITH_P) weights = to_half<Element>(scores);
      };

      step(own_rows, Constant<false>());
      NO_UNROLL while (steps.advance()) step(own_rows, Constant<true>());
      start_sums();
      finish_sums(Constant<0>());
    }

    auto store = [&](const Strided<Element>& gradient, const auto& sums, int columns, float factor) {
      const int length = OWNS_KEYS ? sequence.kv_len : sequence.q_len;
      const ResultRows rows{OWNS_KEYS ? sequence.key_row(gradient, work.head, lane_row) : sequence.query_row(gradient, work.head, lane_row),
                            work.end - lane_row,
                            {lane_row < length ? factor : 0, lane_row + 8 < length ? factor : 0}};
      rows.store(sums, gradient.strides[2], columns);
    };
    if constexpr (WITH_P) store(p.dv, p_sums, p.value_dim, p.keep_scale);
    if constexpr (WITH_DS) store(OWNS_KEYS ? p.dk : p.dq, ds_sums, p.head_dim, p.scale * p.keep_scale);
  });
}

// The kernels of one backward pass need nothing of each other, so each but the FIRST moves onto SMs as the one before
// leaves them. It waits for that one only at its end, so that whatever comes next finds all of them done.
KERNEL __launch_bounds__(THREADS, 1) attention_backward(
    const __grid_constant__ Params p, const __grid_constant__ Schedule schedule, const __grid_constant__ TensorMap own_score,
    const __grid_constant__ TensorMap own_value, const __grid_constant__ TensorMap score, const __grid_constant__ TensorMap value,
    const __grid_constant__ TensorMap bias) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const Maps maps{own_score, own_value, score, value, bias};
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    UNROLL for (auto& ring : shared.own_ring) ring.init(1 + WITH_DS, 4);
    shared.score_ring.init(HAS_NOTES ? 1 + 32 : 1, CONSUMER_WARPS);
    shared.value_ring.init(1, CONSUMER_WARPS);
    shared.bias_rings.init();
    shared.queue.init();
    publish_barriers();
  }
  if (threadIdx.x == 32) prefetch_map(own_score), prefetch_map(own_value), prefetch_map(score), prefetch_map(value);
  __syncthreads();
  if constexpr (FIRST) wait_for_earlier_grid();
  let_next_grid_start();

  if (warp < 4) {
    if constexpr (CONSUMERS > 1) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) shared.queue.run_scheduler(p, schedule), wait_for_earlier_grid();
    else if (warp == 1) fetch_own(p, maps, shared);
    else if (warp == 2) fetch_score_tiles(p, maps, shared);
    else fetch_value_tiles(p, maps, shared);
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMER_REGISTERS>();
    differentiate(p, shared, warp / 4 - 1);
  }
}
