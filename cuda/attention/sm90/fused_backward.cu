// Attention backward on Hopper in one kernel, for long sequences: five products where backward.cu has seven.
//
// A block owns 128 keys, 64 for each of two consumers, and walks the queries STEP at a time. A consumer finds
// scores = K·Qᵀ and dweights = V·dOᵀ, and sums dV += Pᵀ·dO and dK += dSᵀ·Q in registers. It also leaves
// its dSᵀ in shared memory. From that of both, each finds half of the step's dS·K, which fused_dq.cuh adds to dQ.
//
// The consumers take turns at the tensor cores, half a step apart. A turn has dV and dK of the step before, and this
// step's scores and dweights. A step ends with dQ of the step before, for which the other's dSᵀ has long been there.
//
// Of the producer's warps one schedules, one fetches everything, and two add to dQ.
#include "attention/sm90/backward_notes.cuh"
#include "attention/sm90/fused_dq.cuh"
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
  Ring<2> dscores_ring;
  Ring<2 * DqSlots::COUNT> dq_ring;
  Barrier tile_landed;
  WorkQueue queue;

  INLINE void init() {
    k_ring.init(1, CONSUMER_WARPS), v_ring.init(1, CONSUMER_WARPS);
    q_ring.init(1 + 32, CONSUMER_WARPS), dout_ring.init(1, CONSUMER_WARPS);
    dscores_ring.init(CONSUMER_WARPS, CONSUMER_WARPS), dq_ring.init(4, 1);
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
  Fragment<64> dq;                      // the last part that was handed over
};

struct Consumer {
  const Params& p;
  Shared& shared;
  int index;
  NumberedSlots<KeysTile, 1> k_tiles{shared.k_ring, shared.k};
  NumberedSlots<ValuesTile, 1> v_tiles{shared.v_ring, shared.v};
  NumberedSlots<QueriesTile, Q_STAGES> q_tiles{shared.q_ring, shared.q};
  NumberedSlots<DoutTile, DOUT_STAGES> dout_tiles{shared.dout_ring, shared.dout};
  NumberedSlots<DscoresTile, 2> dscores_tiles{shared.dscores_ring, shared.dscores};
  DqSlots dq_slots{shared.dq_ring, shared.dq, index};
  u32 walks = 0, n = 0;  // the number of this walk, and of this step among all of the block's
  PingPong<CONSUMERS> turns{index};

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
    step<false>(keys, tile);
    NO_UNROLL while ((tile = tile.next()).exists()) step<true>(keys, tile);
    start_sums(keys);
    finish_dv<1>(keys), finish_dk<0>(keys);
    DqPart& part = find_dq(keys.dq);
    k_tiles.release(walks++), dscores_tiles.release(n - 1);
    part.store(keys.dq), publish(dq_slots.full(n - 1));
  }

  template <bool HAS_PREVIOUS> INLINE void step(OwnKeys& keys, const FusedStep& tile) {
    Fragment<STEP> scores, dweights;
    const QueriesTile& q = q_tiles.take(n);
    const StepNotes& notes = shared.notes[n % Q_STAGES];
    const auto queries = QueriesOnColumns::of(p, keys.work, index);
    const bool is_partial = queries.is_partial(tile, notes);
    turns.wait();
    if constexpr (HAS_PREVIOUS) {
      start_sums(keys);
      // Never read, but it makes ptxas give both the same registers. No other choice fits.
      if constexpr (STEP == 64) UNROLL for (int e = 0; e < scores.SIZE; ++e) scores.at[e] = keys.dq.at[e];
      finish_dv<1>(keys);
    }
    wgmma::start_times_transposed<Element, HEAD_DIM>(scores, shared.k[0].from(64 * index, 0), q);
    turns.pass();
    if constexpr (HAS_PREVIOUS) finish_dk<1>(keys);  // which frees the registers for dweights
    wgmma::start_times_transposed<Element, VALUE_DIM>(dweights, shared.v[0].from(64 * index, 0), dout_tiles.take(n));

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
      const float weight = scores.at[e];
      scores.at[e] = final_weights.final_weight(weight, e);
      dweights.at[e] = score_function.dscore(
          final_weights.dlogit(weight, scores.at[e], dweights.at[e], queries.delta(notes, e)), derivatives.at[e]);
    }
    keys.dscores = to_half<Element>(dweights), keys.weights = to_half<Element>(scores);
    if constexpr (STEP == 64) keep_packed(keys.weights);
    dscores_tiles.fill(n, [&](DscoresTile& both, Barrier& full) {
      both.store(warp_row(index), keys.dscores);
      if constexpr (!HAS_PREVIOUS) publish(full);
    });

    if constexpr (HAS_PREVIOUS) {
      find_dq(keys.dq).store(keys.dq);
      publish(dq_slots.full(n - 1));
      if (elected()) shared.dscores_ring.full[n % 2].arrive();  // behind the same fence
      dscores_tiles.release(n - 1);
    }
    ++n;
  }

  // ---- The products of the previous step. RUNNING later ones may go on.

  INLINE void start_sums(OwnKeys& keys) {
    wgmma::start_adding<Element>(keys.dv, keys.weights, dout_tiles[n - 1]);
    wgmma::start_adding<Element>(keys.dk, keys.dscores, q_tiles[n - 1]);
  }
  template <int RUNNING> INLINE void finish_dv(OwnKeys& keys) {
    wgmma::finish<RUNNING>(keys.dv, keys.weights), dout_tiles.release(n - 1);
  }
  template <int RUNNING> INLINE void finish_dk(OwnKeys& keys) {
    wgmma::finish<RUNNING>(keys.dk, keys.dscores), q_tiles.release(n - 1);
  }

  // Returns the slot for it.
  INLINE DqPart& find_dq(Fragment<64>& result) const {
    Fragment<64> dq;
    wgmma::start_transposed_times<Element, OWN_TILE>(dq, dscores_tiles.take(n - 1).from(0, DqPart::first_query(index)),
                                                     shared.k[0].from(0, DqPart::first_column(index)));
    DqPart& slot = dq_slots.when_free(n - 1);
    wgmma::finish<0>(dq);
    result = dq;
    return slot;
  }

  // A store that never happens. Without it ptxas rounds the weights only behind the product for dQ, and spills.
  INLINE void keep_packed(const HalfFragment<STEP>& weights) const {
    UNROLL for (int r = 0; r < weights.SIZE; r += 4)
      asm volatile("{ .reg .pred never; setp.lt.s32 never, %0, 0; @never st.shared.v4.u32 [%0], {%1, %2, %3, %4}; }"
                   ::"r"(p.batch), "r"(weights.at[r]), "r"(weights.at[r + 1]), "r"(weights.at[r + 2]),
                   "r"(weights.at[r + 3]) : "memory");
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
    store_rows(key_results(work.sequence, gradient, work.head, keys.first), columns, sums,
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
    DqAdder{sums, {shared.turns_ring, shared.dq_turns}, {shared.dq_ring, shared.dq, warp - 2}}.run();
  };
  auto consume = [&](Shared& shared, int index) { Consumer{p, shared, index}.run(); };
  run_roles<Shared>([](Shared& shared) { shared.init(); }, produce, consume);
}
