// dK and dV of heads so wide that a warpgroup has registers for only one of them. The block's two consumers own the
// same 64 keys, and each takes two of a step's four products:
//
//   consumer   keeps   finds            sums
//   first      K       Pᵀ from K·Qᵀ     dV += Pᵀ·dO
//   second     V       dSᵀ from V·dOᵀ   dK += dSᵀ·Q
//
// The first hands Pᵀ to the second through shared memory, in float32 and lane to lane. All else is as in backward.cu,
// which finds dQ, and whose kernels for dK and dV alone would each compute P.
#define CONSUMERS_SHARE_ROWS
#include "attention/sm90/backward_notes.cuh"
#include "attention/sm90/gradient_store.cuh"
#include "core/wgmma.cuh"

using KeysTile = Panels<64, HEAD_DIM>;
using ValuesTile = Panels<64, VALUE_DIM>;
using QueriesTile = Panels<STEP, HEAD_DIM>;
using DoutTile = Panels<STEP, VALUE_DIM>;
using HandedWeights = StoredFragments<STEP>;

struct Shared {
  KeysTile k[1];
  ValuesTile v[1];
  QueriesTile q[STAGES];
  DoutTile dout[VALUE_STAGES];
  HandedWeights weights[1];
  StepNotes notes[STAGES];
  Ring<1> k_ring, v_ring, weights_ring;
  StepRing<STAGES> q_ring;
  StepRing<VALUE_STAGES> dout_ring;
  WorkQueue queue;

  INLINE void init() {
    k_ring.init(1, 4), v_ring.init(1, 4), weights_ring.init(128, 4);
    q_ring.init(1 + 32), dout_ring.init(1);
  }
};

// They have one slot each, so L2 is asked for them ahead.
INLINE void fetch_own(const Params& p, OwnSource k, OwnSource v, Shared& shared) {
  prefetch_map(k.map), prefetch_map(v.map);
  Writer<KeysTile, 1> keys{shared.k_ring, shared.k};
  Writer<ValuesTile, 1> values{shared.v_ring, shared.v};
  shared.queue.for_each(p, [&](const Work& work) {
    if (work.walk.is_empty()) return;
    auto rows = [&](OwnSource source) { return source.at(work.sequence, work.head, work.first); };
    KeysTile::prefetch(rows(k)), ValuesTile::prefetch(rows(v));
    keys.fill([&](KeysTile& tile, Barrier& full) { tile.load(full, rows(k)); });
    values.fill([&](ValuesTile& tile, Barrier& full) { tile.load(full, rows(v)); });
  });
}

// ---- The two roles. Each starts a step's product, and turns that into the factors of its sum.

struct Role {
  const Params& p;
  Shared& shared;
  Reader<QueriesTile, STAGES> q_tiles{shared.q_ring, shared.q};
  Reader<DoutTile, VALUE_STAGES> dout_tiles{shared.dout_ring, shared.dout};
};

struct ValueGradients : Role {
  static constexpr int INDEX = 0, WIDTH = VALUE_DIM;
  Reader<KeysTile, 1> own{shared.k_ring, shared.k};
  Writer<HandedWeights, 1> handed{shared.weights_ring, shared.weights};

  INLINE void start_product(Fragment<STEP>& scores) {
    wgmma::start_times_transposed<Element, HEAD_DIM>(scores, own.held(), q_tiles.take());
  }
  INLINE const DoutTile& summed() { return dout_tiles.take(); }
  INLINE void release_summed() { dout_tiles.release(); }

  // What it hands over already has the score function's derivative in it.
  INLINE void to_factors(Fragment<STEP>& scores, const Work& work, const Step& tile, KeysByQueries place) {
    const StepNotes& notes = shared.notes[q_tiles.oldest.stage()];
    const Head head{p, work.sequence, head_of(work, tile)};
    const auto queries = QueryStates::of(p, work, 0);
    const auto final_weights = FinalWeights::of(p, notes.weights, place.row);
    Fragment<STEP> slopes = ScoreFunction::of(head).to_logits(scores, place);
    if (queries.is_partial(tile, notes)) {
      tile.hide(head, scores, place);
      if constexpr (MAY_REBASE) queries.rebase_logits(head, notes, scores, place);
    }
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      const float weight = weight_of(p, scores.at[e], queries.shift(notes, e));
      slopes.at[e] *= weight, scores.at[e] = final_weights.final_weight(weight, e);
    }
    handed.fill([&](HandedWeights& slot, Barrier& full) { slot.store(slopes), full.arrive(); });
    q_tiles.release();
  }
};

struct KeyGradients : Role {
  static constexpr int INDEX = 1, WIDTH = HEAD_DIM;
  Reader<ValuesTile, 1> own{shared.v_ring, shared.v};
  Reader<HandedWeights, 1> handed{shared.weights_ring, shared.weights};

  INLINE void start_product(Fragment<STEP>& dweights) {
    wgmma::start_times_transposed<Element, VALUE_DIM>(dweights, own.held(), dout_tiles.take());
  }
  INLINE const QueriesTile& summed() { return q_tiles.held(); }
  INLINE void release_summed() { q_tiles.release(); }

  INLINE void to_factors(Fragment<STEP>& dweights, const Work&, const Step&, KeysByQueries place) {
    dout_tiles.release();
    q_tiles.take();
    const StepNotes& notes = shared.notes[q_tiles.oldest.stage()];
    const auto final_weights = FinalWeights::of(p, notes.weights, place.row);
    Fragment<STEP> weights;
    handed.take().load(weights);
    UNROLL for (int e = 0; e < weights.SIZE; ++e) {
      const float weight = weights.at[e], final_weight = final_weights.final_weight(weight, e);
      dweights.at[e] = final_weights.dlogit(weight, final_weight, dweights.at[e], of_column(notes.delta, e));
    }
    handed.release();
  }
};

// ---- The walk, which is the same for both.

template <class Own> struct Consumer {
  Own role;
  PingPong<TAKE_TURNS ? CONSUMERS : 1> turns{Own::INDEX};
  Fragment<Own::WIDTH> sums;
  HalfFragment<STEP> factors;  // of the previous step, not yet in the sums

  INLINE void run(const Strided<Element>& gradient, const Strided<float>& parts, int columns, float factor) {
    role.shared.queue.for_each(role.p, [&](const Work& work) {
      const int first = work.first + warp_row(0);
      sums.fill(0);
      if (!work.walk.is_empty()) walk(work, first);
      store_own_rows(work, first, gradient, parts, sums, columns, factor);
    });
  }

  INLINE void walk(const Work& work, int first) {
    role.own.take();
    Step tile = from_first_lane_whole(work.walk.begin());  // which keeps the loop in uniform registers
    step<false>(work, first, tile);
    NO_UNROLL while ((tile = tile.next()).exists()) step<true>(work, first, tile);
    wgmma::start_adding<Element>(sums, factors, role.summed());
    wgmma::finish<0>(sums, factors), role.release_summed();
  }

  template <bool HAS_PREVIOUS> INLINE void step(const Work& work, int first, const Step& tile) {
    Fragment<STEP> product;
    turns.wait();
    if constexpr (HAS_PREVIOUS) wgmma::start_adding<Element>(sums, factors, role.summed());
    role.start_product(product);
    turns.pass();
    if constexpr (HAS_PREVIOUS) wgmma::finish<1>(sums, factors), role.release_summed();
    wgmma::finish<0>(product);
    if (tile.is_last()) role.own.release();
    role.to_factors(product, work, tile, KeysByQueries::of(first, tile.first));
    factors = to_half<Element>(product);
  }
};

KERNEL __launch_bounds__(THREADS, 1)
    attention_backward(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule,
                       const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                       const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap dout,
                       const __grid_constant__ TensorMap, const __grid_constant__ GradientParts parts) {
  auto produce = [&](Shared& shared, int warp) {
    if (warp == 0) fetch_own(p, {k}, {v}, shared);
    else if (warp == 1) fetch_steps<BESIDE_LEADER>(p, {dout}, shared.queue, shared.dout_ring, shared.dout);
    else fetch_steps_with_notes(p, {q}, shared.queue, shared.q_ring, shared.q, shared.notes);
  };
  auto consume = [&](Shared& shared, int index) {
    const float factor = ScoreFunction::weight_factor(p);
    if (index == 0) Consumer<ValueGradients>{{{p, shared}}}.run(p.dv, parts.of_p, p.value_dim, factor);
    else Consumer<KeyGradients>{{{p, shared}}}.run(p.dk, parts.of_ds, p.head_dim, p.scale * factor);
  };
  run_block<Shared>(p, schedule, produce, consume);
}
