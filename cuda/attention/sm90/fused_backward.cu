// Attention backward on Hopper in one kernel, for long sequences: five products where backward.cu has seven.
//
// A block owns 128 keys, 64 for each of two consumers, and walks the queries STEP at a time. A consumer finds
// scores = K·Qᵀ and dweights = V·dOᵀ, and sums dV += Pᵀ·dO and dK += dSᵀ·Q in registers. It also leaves its dSᵀ in
// shared memory. From that of both, each finds half of the step's dS·K, which fused_dq.cuh adds to dQ.
//
// The consumers take turns at the tensor cores, half a step apart. So that neither waits for the other's dSᵀ, a turn
// has dQ of two steps ago, dV and dK of the step before, and this step's scores and dweights.
//
// Of the producer's warps one schedules, one fetches everything, and two add to dQ.
#include "attention/sm90/backward_notes.cuh"
#include "attention/sm90/fused_dq.cuh"
#include "core/wgmma.cuh"

static_assert(CONSUMERS == 2 && (STEP == 64 || (STEP == 128 && HEAD_DIM <= 64)), "dQ must come in two parts");

using KeysTile = Panels<OWN_TILE, HEAD_DIM>;
using ValuesTile = Panels<OWN_TILE, VALUE_DIM>;
using QueriesTile = Panels<STEP, HEAD_DIM>;
using DoutTile = Panels<STEP, VALUE_DIM>;
using DscoresTile = Panels<OWN_TILE, STEP>;

struct Shared {
  KeysTile k[1];
  ValuesTile v[1];
  QueriesTile q[STAGES];
  DoutTile dout[VALUE_STAGES];
  DscoresTile dscores[2];
  DqPart dq[DQ_SLOTS];
  StepNotes notes[STAGES];
  DqTurn dq_turns[DQ_TURNS];
  Ring<DQ_TURNS> turns_ring;
  Ring<1> k_ring, v_ring;
  Ring<STAGES> q_ring;
  Ring<VALUE_STAGES> dout_ring;
  Ring<2> dscores_ring;
  Ring<2 * DQ_SLOTS> dq_ring;
  Barrier tile_landed, sums_landed[CONSUMERS];
  WorkQueue queue;

  INLINE void init() {
    k_ring.init(1, CONSUMER_WARPS), v_ring.init(1, CONSUMER_WARPS);
    q_ring.init(1 + 32, CONSUMER_WARPS), dout_ring.init(1, CONSUMER_WARPS);
    dscores_ring.init(CONSUMER_WARPS, CONSUMER_WARPS), tile_landed.init(1);
    queue.ring.init(1, CONSUMER_WARPS + 1), turns_ring.init(1, CONSUMERS);
    dq_ring.init(4, 1);
    UNROLL for (Barrier& landed : sums_landed) landed.init(1);
  }
};

// Work that lay waiting would hold up other blocks, so the next is taken only when the adders near the end of this.
INLINE void run_scheduler(const Params& p, const FusedSchedule& schedule, const DqSums& sums, Shared& shared) {
  Writer<Work, 1> works{shared.queue.ring, shared.queue.slots};
  Writer<DqTurn, DQ_TURNS> turns{shared.turns_ring, shared.dq_turns};
  while (true) {
    const Work work = schedule.take_work(p);
    works.put(work);
    if (work.head < 0) return turns.put({.tile = -1});
    NO_UNROLL for (auto step = FusedStep::first_of(p, work); step.exists(); step = step.next())
      turns.put(sums.turn_at(p, work, step));
    if (work.first == 0) clear_unvisited_dq(p, work);
  }
}

struct Fetcher {
  const Params& p;
  Shared& shared;
  TmaQuerySource q, dout;
  TmaKvSource k, v;
  ClearingLoader loader{shared.tile_landed};
  Writer<KeysTile, 1> k_tiles{shared.k_ring, shared.k};
  Writer<ValuesTile, 1> v_tiles{shared.v_ring, shared.v};
  Writer<QueriesTile, STAGES> q_tiles{shared.q_ring, shared.q};
  Writer<DoutTile, VALUE_STAGES> dout_tiles{shared.dout_ring, shared.dout};

  INLINE void run() {
    prefetch_map(q.map), prefetch_map(dout.map);
    shared.queue.for_each(p, [&](const Work& work) {
      if (!work.walk.is_empty()) walk(work);
    });
  }

  // The keys and values have one slot each, which is free only after those of the first step. L2 is asked ahead.
  INLINE void walk(const Work& work) {
    const Sequence& sequence = work.sequence;
    KeysTile::prefetch(k.at(sequence, work.head, work.first));
    ValuesTile::prefetch(v.at(sequence, work.head, work.first));
    NO_UNROLL for (auto step = FusedStep::first_of(p, work); step.exists(); step = step.next()) {
      if (PF) DoutTile::prefetch(dout.at(sequence, step.head, step.first));
      const auto notes = NotesInHand::of(p, work, step);
      q_tiles.fill([&](QueriesTile& tile, Barrier& full) {
        load(tile, full, q, sequence, step.head, step.first);
        notes.write(shared.notes[q_tiles.next.stage()], full, work, step);
      });
      dout_tiles.fill([&](DoutTile& tile, Barrier& full) { load(tile, full, dout, sequence, step.head, step.first); });
      if (step.left != work.walk.tiles) continue;
      v_tiles.fill([&](ValuesTile& tile, Barrier& full) { load(tile, full, v, sequence, work.head, work.first); });
      k_tiles.fill([&](KeysTile& tile, Barrier& full) { load(tile, full, k, sequence, work.head, work.first); });
    }
  }

  INLINE void load(auto& tile, Barrier& full, auto source, const Sequence& sequence, int head, int first) {
    loader.load(tile, full, source.length(sequence) - first,
                [&](Barrier& barrier) { tile.load(barrier, source.at(sequence, head, first)); });
  }
};

// A warp's 16 keys, while it works on them.
struct OwnKeys {
  const Work& work;
  int first;
  Fragment<HEAD_DIM> dk = {};
  Fragment<VALUE_DIM> dv = {};
  Fragment<DqPart::COLUMNS> spare;
  HalfFragment<STEP> weights, dscores;  // of the previous step, not yet in the sums
};

struct Consumer {
  const Params& p;
  Shared& shared;
  int index;
  NumberedSlots<KeysTile, 1> k_tiles{shared.k_ring, shared.k};
  NumberedSlots<ValuesTile, 1> v_tiles{shared.v_ring, shared.v};
  NumberedSlots<QueriesTile, STAGES> q_tiles{shared.q_ring, shared.q};
  NumberedSlots<DoutTile, VALUE_STAGES> dout_tiles{shared.dout_ring, shared.dout};
  NumberedSlots<DscoresTile, 2> dscores_tiles{shared.dscores_ring, shared.dscores};
  DqParts dq_parts{shared.dq_ring, shared.dq, index};
  u32 walks = 0, n = 0;  // the number of this walk, and of this step among all of the block's
  PingPong<TURNS ? CONSUMERS : 1> turns{index};

  INLINE void run() {
    shared.queue.for_each(p, [&](const Work& work) {
      OwnKeys keys{work, work.first + warp_row(index)};
      if (!work.walk.is_empty()) walk(keys);
      const float factor = ScoreFunction::weight_factor(p);
      store(keys, p.dv, keys.dv, p.value_dim, factor);
      store(keys, p.dk, keys.dk, p.head_dim, p.scale * factor);
      __syncwarp();  // or ptxas takes the warp for divergent from here on, and uses no uniform registers
    });
  }

  INLINE void walk(OwnKeys& keys) {
    auto tile = from_first_lane_whole(FusedStep::first_of(p, keys.work));  // which keeps the loop in uniform registers
    v_tiles.take(walks), k_tiles.take(walks);
    step<false>(keys, tile, false);
    bool has_dq = false;
    NO_UNROLL for (; (tile = tile.next()).exists(); has_dq = true) step<true>(keys, tile, has_dq);
    start_sums(keys);
    finish_sums<0>(keys);
    NO_UNROLL for (int ago = 1 + (MODE == 1 && has_dq); ago > 0; --ago) {
      Fragment<DqPart::COLUMNS> dq;
      start_dq(dq, dscores_tiles.take(n - ago));
      DqPart& part = dq_parts.free_slot(n - ago);
      wgmma::finish<0>(dq);
      if (ago == 1) k_tiles.release(walks);
      dscores_tiles.release(n - ago);
      part.store(dq), publish(dq_parts.full(n - ago));
    }
    ++walks;
  }

  template <bool HAS_PREVIOUS> INLINE void step(OwnKeys& keys, const FusedStep& tile, bool has_dq) {
    Fragment<STEP> scores, dweights;
    Fragment<DqPart::COLUMNS> dq;
    const StepNotes& notes = shared.notes[n % STAGES];
    const auto queries = QueriesOnColumns::of(p, keys.work, index);
    bool is_partial;
    if (STAGES == 3) q_tiles.take(n), is_partial = queries.is_partial(tile, notes);
    if (VALUE_STAGES == 3) dout_tiles.take(n);
    DqPart* part;
    if (MODE == 1 && HAS_PREVIOUS) {
      if (has_dq) dscores_tiles.take(n - 2);
      if (DQ_SLOTS > 2) part = &dq_parts.free_slot(n - 1 - has_dq);
    }
    turns.wait();
    if constexpr (HAS_PREVIOUS && MODE == 1) {
      start_dq(dq, dscores_tiles[n - 2]);
      wgmma::start_adding<Element>(keys.dv, keys.weights, dout_tiles[n - 1]);
      if (DQ_SLOTS == 2) part = &dq_parts.free_slot(n - 1 - has_dq);
      wgmma::finish<1>(dq);
      wgmma::pin(keys.dk), wgmma::pin(keys.dscores), wgmma::begin();
      UNROLL for (int k = 0; k < STEP / 16; ++k) {
        wgmma::step<Element, true>(keys.dk, wgmma::columns(keys.dscores, k), wgmma::rows(q_tiles[n - 1], k), true);
        if (k + 1 == STEP / 16) wgmma::commit();
        asm volatile("" ::: "memory");
        UNROLL for (int m = 0; m < DqPart::COLUMNS / 8; ++m)
          if (m * (STEP / 16 - 1) / (DqPart::COLUMNS / 8) == k) part->fours[m][threadIdx.x % 128] = dq.four(m);
        if (k == 0 && has_dq) dscores_tiles.release(n - 2);
        asm volatile("" ::: "memory");
      }
      if (TURNS == 3) turns.pass();
      if (COPY) UNROLL for (int e = 0; e < dq.SIZE; ++e) scores.at[e] = dq.at[e];
    }
    if constexpr (HAS_PREVIOUS && MODE == 2) { start_sums(keys); if (TURNS == 3) turns.pass(); if (COPY) UNROLL for (int e = 0; e < dq.SIZE; ++e) scores.at[e] = keys.spare.at[e]; }
    if (HAS_PREVIOUS && WAIT == 2) finish_sums<0>(keys);
    if (HAS_PREVIOUS && WAIT == 1) wgmma::finish<1>(keys.dv, keys.weights), dout_tiles.release(n - 1);
    if (STAGES < 3) q_tiles.take(n);
    wgmma::start_times_transposed<Element, HEAD_DIM>(scores, shared.k[0].from(64 * index, 0), q_tiles[n]);
    if (TURNS == 1 || (TURNS == 3 && !HAS_PREVIOUS)) turns.pass();
    if (DQ_SLOTS == 2 && MODE == 1 && HAS_PREVIOUS && has_dq) publish(dq_parts.full(n - 2));
    if (HAS_PREVIOUS && WAIT == 1) wgmma::finish<1>(keys.dk, keys.dscores), q_tiles.release(n - 1);
    if constexpr (HAS_PREVIOUS && WAIT == 0) finish_sums<1>(keys);  // which frees the registers for dweights
    if (VALUE_STAGES < 3) dout_tiles.take(n);
    wgmma::start_times_transposed<Element, VALUE_DIM>(dweights, shared.v[0].from(64 * index, 0), dout_tiles[n]);
    if (TURNS == 2) turns.pass();
    if (DQ_SLOTS > 2 && MODE == 1 && HAS_PREVIOUS && has_dq) publish(dq_parts.full(n - 2));

    const Head head{p, keys.work.sequence, tile.head};
    const auto score_function = ScoreFunction::of(head);
    const auto place = KeysByQueries::of(keys.first, tile.first);
    if (STAGES < 3) is_partial = queries.is_partial(tile, notes);
    const auto final_weights = FinalWeights::of(p, notes.weights, place.row);

    wgmma::finish<1>(scores);
    const auto derivatives = score_function.to_logits(scores, place);
    if (is_partial) {
      auto own = place;
      asm volatile("" : "+r"(own.row), "+r"(own.column));  // or the tests are made ahead, and their results spill
      tile.hide(head, scores, own);
      if constexpr (MAY_REBASE) queries.rebase_logits(head, notes, scores, place);
    }
    UNROLL for (int e = 0; e < scores.SIZE; ++e) scores.at[e] = weight_of(p, scores.at[e], queries.shift(notes, e));

    wgmma::finish<0>(dweights);
    if (tile.is_last()) v_tiles.release(walks);  // this branch also keeps dS apart from the exponentials
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      const float weight = scores.at[e];
      scores.at[e] = final_weights.final_weight(weight, e);
      dweights.at[e] = score_function.dscore(
          final_weights.dlogit(weight, scores.at[e], dweights.at[e], queries.delta(notes, e)), derivatives.at[e]);
    }
    keys.dscores = to_half<Element>(dweights), keys.weights = to_half<Element>(scores);
    if (MODE == 2 && STEP == 64) UNROLL for (int r = 0; r < keys.weights.SIZE; r += 4) asm volatile("{ .reg .pred q; setp.lt.s32 q, %0, 0; @q st.shared.v4.u32 [%0], {%1,%2,%3,%4}; }" :: "r"(p.batch), "r"(keys.weights.at[r]), "r"(keys.weights.at[r+1]), "r"(keys.weights.at[r+2]), "r"(keys.weights.at[r+3]) : "memory");
    dscores_tiles.fill(n, [&](DscoresTile& both, Barrier& full) {
      both.store(warp_row(index), keys.dscores);
      if (MODE == 1 || !HAS_PREVIOUS) publish(full);
    });
    if constexpr (MODE == 2 && HAS_PREVIOUS) {
      start_dq(dq, dscores_tiles.take(n - 1));
      part = &dq_parts.free_slot(n - 1);
      wgmma::finish<0>(dq);
      part->store(dq); if (COPY) keys.spare = dq;
      publish(dq_parts.full(n - 1));
      if (elected()) shared.dscores_ring.full[n % 2].arrive();
      dscores_tiles.release(n - 1);
    }
    ++n;
  }

  INLINE void start_sums(OwnKeys& keys) {
    wgmma::start_adding<Element>(keys.dv, keys.weights, dout_tiles[n - 1]);
    wgmma::start_adding<Element>(keys.dk, keys.dscores, q_tiles[n - 1]);
  }

  // RUNNING later products may go on.
  template <int RUNNING> INLINE void finish_sums(OwnKeys& keys) {
    wgmma::finish<RUNNING + 1>(keys.dv, keys.weights), dout_tiles.release(n - 1);
    wgmma::finish<RUNNING>(keys.dk, keys.dscores), q_tiles.release(n - 1);
  }

  INLINE void start_dq(Fragment<DqPart::COLUMNS>& dq, const DscoresTile& dscores) const {
    wgmma::start_transposed_times<Element, OWN_TILE>(dq, dscores.from(0, DqPart::first_query(index)),
                                                     shared.k[0].from(0, DqPart::first_column(index)));
  }

  // What the warp has stored, for wgmma or the copy engine to read.
  static INLINE void publish(Barrier& full) {
    fence_async_accesses();
    __syncwarp();
    if (elected()) full.arrive();
  }

  // Rows past the length get zeros.
  template <int N>
  INLINE void store(const OwnKeys& keys, const Strided<Element>& gradient, const Fragment<N>& sums, int columns,
                    float factor) const {
    const Work& work = keys.work;
    const int rows_left = work.sequence.kv_len - keys.first - lane_row_offset();
    store_rows<STORE>(key_results(work.sequence, gradient, work.head, keys.first), columns, sums,
               {rows_left > 0 ? factor : 0, rows_left > 8 ? factor : 0});
  }
};

KERNEL __launch_bounds__(THREADS, 1)
    fused_backward(const __grid_constant__ Params p, const __grid_constant__ FusedSchedule schedule,
                   const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap dout,
                   const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                   const __grid_constant__ DqSums sums) {
  auto produce = [&](Shared& shared, int warp) {
    if (warp == 0) return run_scheduler(p, schedule, sums, shared);
    if (warp == 1) return Fetcher{p, shared, {q}, {dout}, {k}, {v}}.run();
    const int c = warp - 2;
    DqAdder{p, sums, c, {shared.turns_ring, shared.dq_turns}, {shared.dq_ring, shared.dq, c}, shared.sums_landed[c]}
        .run();
  };
  auto consume = [&](Shared& shared, int index) { Consumer{p, shared, index}.run(); };
  run_roles<Shared>([](Shared& shared) { shared.init(); }, produce, consume);
}
