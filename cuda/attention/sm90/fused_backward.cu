// Attention backward on Hopper in one kernel, for long sequences: five products where backward.cu has seven.
//
// A block owns 128 keys, 64 for each of two consumers, and walks the queries STEP at a time. A consumer finds
// scores = K·Qᵀ and dweights = V·dOᵀ, and sums dV += Pᵀ·dO and dK += dSᵀ·Q in registers. It also leaves
// its dSᵀ in shared memory. From that of both, each finds half of the step's dS·K, which fused_dq.cuh adds to dQ.
//
// The consumers take turns at the tensor cores, half a step apart. A turn has dQ of two steps ago; dV and dK of the
// step before, during which that dQ is stored; and this step's scores and dweights. It ends with the step's only fence.
// So when a turn begins, both consumers' dSᵀ of two steps ago is there, and needs no barrier of its own.
//
// What limits a step is one consumer's own chain of waits, fences and arithmetic, and not the tensor cores.
//
// Of the producer's warps one schedules, one fetches everything, and two add to dQ.
#include "attention/sm90/backward_notes.cuh"
#include "attention/sm90/fused_dq.cuh"
#include "attention/sm90/gradient_store.cuh"
#include "core/wgmma.cuh"

constexpr int Q_STAGES = 3, DOUT_STAGES = 2;

using KeysTile = Panels<OWN_TILE, HEAD_DIM>;
using ValuesTile = Panels<OWN_TILE, VALUE_DIM>;
using QueriesTile = Panels<STEP, HEAD_DIM>;
using DoutTile = Panels<STEP, VALUE_DIM>;
using DscoresTile = Panels<OWN_TILE, STEP>;

struct Shared {
  KeysTile k[1];
  ValuesTile v[1];
  QueriesTile q[Q_STAGES];
  DoutTile dout[DOUT_STAGES];
  DscoresTile dscores[2];
  DqPart dq[DqSlots::COUNT];
  StepNotes notes[Q_STAGES];
  DqTurn dq_turns[DQ_TURNS];
  Ring<DQ_TURNS> turns_ring;
  Ring<1> k_ring, v_ring;
  Ring<Q_STAGES> q_ring;
  Ring<DOUT_STAGES> dout_ring;
  Barrier dscores_read[2];
  Ring<2 * DqSlots::COUNT> dq_ring;
  Barrier tile_landed;
  WorkQueue queue;

  INLINE void init() {
    k_ring.init(1, CONSUMER_WARPS), v_ring.init(1, CONSUMER_WARPS);
    q_ring.init(1 + 32, CONSUMER_WARPS), dout_ring.init(1, CONSUMER_WARPS);
    dscores_read[0].init(CONSUMER_WARPS), dscores_read[1].init(CONSUMER_WARPS), dq_ring.init(4, 1);
    queue.ring.init(1, CONSUMER_WARPS + 1), turns_ring.init(1, CONSUMERS), tile_landed.init(1);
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
  Writer<QueriesTile, Q_STAGES> q_tiles{shared.q_ring, shared.q};
  Writer<DoutTile, DOUT_STAGES> dout_tiles{shared.dout_ring, shared.dout};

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
  HalfFragment<STEP> weights, dscores;  // of the previous step, not yet in the sums
  Fragment<64> dq;                      // of the step before that
};

struct Consumer {
  const Params& p;
  Shared& shared;
  int index;
  NumberedSlots<KeysTile, 1> k_tiles{shared.k_ring, shared.k};
  NumberedSlots<ValuesTile, 1> v_tiles{shared.v_ring, shared.v};
  NumberedSlots<DoutTile, DOUT_STAGES> dout_tiles{shared.dout_ring, shared.dout};
  DqSlots dq_slots{shared.dq_ring, shared.dq, {u32(index)}};
  u32 walks = 0, n = 0;  // the number of this walk, and of this step among all of the block's
  Place<Q_STAGES> q_place;
  u32 previous_q;  // stage
  PingPong<CONSUMERS> turns{index};

  INLINE void run() {
    shared.queue.for_each(p, [&](const Work& work) {
      OwnKeys keys{work, work.first + warp_row(index)};
      if (!work.walk.is_empty()) walk(keys);
      const float factor = ScoreFunction::weight_factor(p);
      store_own_rows(work, keys.first, p.dv, {}, keys.dv, p.value_dim, factor);
      store_own_rows(work, keys.first, p.dk, {}, keys.dk, p.head_dim, p.scale * factor);
    });
  }

  INLINE void walk(OwnKeys& keys) {
    auto tile = from_first_lane_whole(FusedStep::first_of(p, keys.work));  // which keeps the loop in uniform registers
    v_tiles.take(walks), k_tiles.take(walks);
    step<false>(keys, tile, false);
    bool has_dq = false;
    NO_UNROLL for (; (tile = tile.next()).exists(); has_dq = true) step<true>(keys, tile, has_dq);
    finish_walk(keys, has_dq);
  }

  // Two more turns, for the products that trail the last step.
  INLINE void finish_walk(OwnKeys& keys, bool has_dq) {
    turns.wait();
    start_earlier_products(keys, has_dq);
    end_turn(has_dq);
    finish_dv<1>(keys), finish_dk<0>(keys);

    turns.wait();
    start_dq(keys.dq, n - 1);
    turns.pass();
    DqPart& slot = dq_slots.when_free();
    wgmma::finish<0>(keys.dq);
    k_tiles.release(walks++), shared.dscores_read[(n - 1) % 2].arrive_as_warp();
    slot.store(keys.dq);
    fence_async_accesses();
    hand_over_dq();
  }

  template <bool HAS_PREVIOUS> INLINE void step(OwnKeys& keys, const FusedStep& tile, bool has_dq) {
    Fragment<STEP> scores, dweights;
    shared.q_ring.full[q_place.stage].wait(q_place.phase);
    const QueriesTile& q = shared.q[q_place.stage];
    const StepNotes& notes = shared.notes[q_place.stage];
    const auto queries = QueriesOnColumns::of(p, keys.work, index);
    const bool is_partial = queries.is_partial(tile, notes);
    turns.wait();
    if constexpr (HAS_PREVIOUS) {
      start_earlier_products(keys, has_dq);
      share_registers(keys.dq, scores);
      finish_dv<1>(keys);
    }
    wgmma::start_times_transposed<Element, HEAD_DIM>(scores, shared.k[0].from(64 * index, 0), q);
    if constexpr (HAS_PREVIOUS) finish_dk<1>(keys);  // which frees the registers for dweights
    wgmma::start_times_transposed<Element, VALUE_DIM>(dweights, shared.v[0].from(64 * index, 0), dout_tiles.take(n));
    end_turn(has_dq);

    const Head head{p, keys.work.sequence, tile.head};
    const auto score_function = ScoreFunction::of(head);
    const auto place = KeysByQueries::of(keys.first, tile.first);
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
      const float weight = scores.at[e], delta = queries.delta(notes, e);
      scores.at[e] = final_weights.final_weight(weight, e);
      dweights.at[e] =
          score_function.dscore(final_weights.dlogit(weight, scores.at[e], dweights.at[e], delta), derivatives.at[e]);
    }
    keys.dscores = to_half<Element>(dweights), keys.weights = to_half<Element>(scores);
    if constexpr (STEP == 64) round_now(keys.weights);
    shared.dscores_read[n % 2].wait((n / 2 + 1) % 2);
    shared.dscores[n % 2].store(warp_row(index), keys.dscores);
    share_registers(scores, keys.dq);
    previous_q = q_place.stage, q_place.advance(1), ++n;
  }

  // ---- The products of earlier steps. RUNNING later ones may go on.

  // A walk's second step has no dQ yet. It multiplies all the same, as ptxas would serialise a product in a branch.
  INLINE void start_earlier_products(OwnKeys& keys, bool has_dq) {
    start_dq(keys.dq, n - 2);
    wgmma::start_adding<Element>(keys.dv, keys.weights, dout_tiles[n - 1]);
    DqPart& slot = dq_slots.when_free();
    wgmma::start_adding<Element>(keys.dk, keys.dscores, shared.q[previous_q]);
    wgmma::finish<2>(keys.dq);
    if (has_dq) slot.store(keys.dq), shared.dscores_read[n % 2].arrive_as_warp();
  }
  template <int RUNNING> INLINE void finish_dv(OwnKeys& keys) {
    wgmma::finish<RUNNING>(keys.dv, keys.weights), dout_tiles.release(n - 1);
  }
  template <int RUNNING> INLINE void finish_dk(OwnKeys& keys) {
    wgmma::finish<RUNNING>(keys.dk, keys.dscores), shared.q_ring.empty[previous_q].arrive_as_warp();
  }

  INLINE void start_dq(Fragment<64>& dq, u32 step) const {
    wgmma::start_transposed_times<Element, OWN_TILE>(dq, shared.dscores[step % 2].from(0, DqPart::first_query(index)),
                                                     shared.k[0].from(0, DqPart::first_column(index)));
  }

  // The fence lets wgmma read the last dSᵀ, and the copy engine the last dQ.
  INLINE void end_turn(bool has_dq) {
    fence_async_accesses();
    turns.pass();
    if (has_dq) hand_over_dq();
  }
  INLINE void hand_over_dq() { dq_slots.full().arrive_as_warp(), dq_slots.advance(); }

  // The copy is never read, but it makes ptxas give both the same registers. At head dim 128 no other choice fits.
  static INLINE void share_registers(const auto& from, auto& to) {
    if constexpr (STEP == 64) to = from;
  }

  // Stores that never happen. Without them ptxas rounds the weights later, which costs 1% at head dim 128.
  INLINE void round_now(const HalfFragment<STEP>& weights) const {
    UNROLL for (int r = 0; r < weights.SIZE; r += 4)
      asm volatile("{ .reg .pred never; setp.lt.s32 never, %0, 0; @never st.shared.v4.u32 [%0], {%1, %2, %3, %4}; }"
                   ::"r"(p.batch), "r"(weights.at[r]), "r"(weights.at[r + 1]), "r"(weights.at[r + 2]),
                   "r"(weights.at[r + 3]) : "memory");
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
    DqAdder{sums, {shared.turns_ring, shared.dq_turns}, {shared.dq_ring, shared.dq, {u32(warp - 2)}}, warp - 2}.run();
  };
  auto consume = [&](Shared& shared, int index) { Consumer{p, shared, index}.run(); };
  run_roles<Shared>([](Shared& shared) { shared.init(); }, produce, consume);
}
