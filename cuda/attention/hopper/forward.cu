// Attention forward on Hopper. A consumer warpgroup owns 64 queries and walks the keys STEP at a time.
//
// Shared memory holds a ring of Q tiles for each consumer, and one ring of K tiles and one of V tiles for all.
// In its turn a consumer starts this step's Q·Kᵀ and the previous step's P·V, and then
// does the softmax while those and the other consumers' products run. "Previous" reaches across tiles of queries: a
// tile's last P·V and its store happen in the first step of the next, so the tensor cores never drain.
//
// Once the first step has given each of a warp's rows a top, the warp is hopeful: it does not look for the largest
// logit, and sees from the sum of the weights whether it should have. If the top then has to move, it weighs that step
// again, and gives up hope for the tile. This is worth 8% at head dim 64. The top moves at the same keys with hope as
// without, so a row's bits do not depend on the warp's other rows, which may be padding.
#include "attention/hopper/bias.cuh"
#include "attention/hopper/output.cuh"
#include "core/wgmma.cuh"

// ALiBi's logits grow with every step. Dropout's arithmetic would move behind the test, where no exponentials hide it.
constexpr bool HOPES = !ALIBI && !DROPOUT;

// Headroom takes the rescaling out of nearly every step, and keeps hope alive. What it takes is missing at the other
// end of the range: for float16 weights beside an attention sink, and for products with the tiniest bfloat16 values.
using Softmax = OnlineSoftmax<SAME<Element, f16> ? 11 : 16>;

constexpr bool ONE_TILE = PAIRED || IN_PARTS;  // keys are split only where SMs are to spare

using QueryTile = Panels<64, HEAD_DIM>;
using KeyTile = Panels<STEP, HEAD_DIM>;
using ValueTile = Panels<STEP, VALUE_DIM>;

struct Shared {
  QueryTile q[CONSUMERS][OWN_STAGES];
  KeyTile k[STAGES];
  ValueTile v[VALUE_STAGES];
  BiasStorage bias;
  Ring<OWN_STAGES> q_ring[CONSUMERS];
  StepRing<STAGES> k_ring;
  StepRing<VALUE_STAGES> v_ring;
  BiasRings bias_rings;
  WorkQueue queue;
  Choose<PAIRED, Handover, NoHandover> handovers[CONSUMERS];

  INLINE void init() {
    UNROLL for (auto& ring : q_ring) ring.init(1, 4);
    UNROLL for (auto& handover : handovers) handover.init();
    k_ring.init(1), v_ring.init(1), bias_rings.init();
  }
};

INLINE void fetch_queries(const Params& p, const TensorMap& map, const TensorMap& bias_map, Shared& shared) {
  prefetch_map(map);
  Cursor<OWN_STAGES> next;
  BiasFetcher bias;
  shared.queue.for_each(p, [&](const Work& work) {
    fetch_own_rows(work, shared.q_ring, shared.q, next, map);
    bias.fetch(p, bias_map, shared.bias, shared.bias_rings, work);
  });
}

INLINE void attend(const Params& p, const Parts& parts, Shared& shared, int consumer) {
  Reader<QueryTile, OWN_STAGES> queries{shared.q_ring[consumer], shared.q[consumer]};
  Reader<KeyTile, STAGES> keys{shared.k_ring, shared.k};
  Reader<ValueTile, VALUE_STAGES> values{shared.v_ring, shared.v};
  BiasReader bias{consumer};
  const Turns<CONSUMERS> turns(consumer);
  const int warp_row = threadIdx.x / 32 % 4 * 16;

  Slab<VALUE_DIM> out = {};  // were either undefined at first, NVRTC 12 would serialise the products
  HalfSlab<STEP> weights = {};  // of the previous step, not yet in `out`
  OutputRows previous_rows;
  bool started = false;
  auto store = [&](OutputRows rows, Slab<VALUE_DIM> sums) {
    if (!shared.handovers[consumer].join(rows, sums)) return;
    if constexpr (PAIRED) rows.store_lse();
    rows.store_sums(p, sums);
  };

  shared.queue.for_each(p, [&](const Work& work) {
    const Head head = Head::of(p, work.sequence, work.head);
    const int slab_row = work.first + 64 * consumer + warp_row;
    Softmax softmax;
    auto finish = [&] {
      const auto rows = OutputRows::of(head, softmax, slab_row + slab_first_row(), parts, work.split);
      if constexpr (!PAIRED) rows.store_lse();
      return rows;
    };
    if (work.idle()) return store(finish(), {});

    const QueryTile& q_tile = queries.take();
    int key = work.span.begin;

    auto next_logits = [&](auto has_previous) {
      Slab<STEP> scores, cap_slopes;
      const KeyTile& k_tile = keys.take();
      turns.wait();
      wgmma::start_times_transposed<Element, HEAD_DIM>(scores, q_tile, k_tile);
      if constexpr (has_previous.value) wgmma::start_adding<Element>(out, weights, values.take());
      turns.pass();

      wgmma::finish<has_previous.value>(scores);
      keys.release();
      if (key + STEP >= work.span.end) queries.release();
      const auto place = QueriesByKeys::of(slab_row, key);
      bias.to_logits(shared.bias, shared.bias_rings, head, scores, place, cap_slopes);
      if (!work.span.is_solid(key, STEP)) head.hide(scores, place);
      return scores;
    };
    auto finish_previous = [&] { wgmma::finish<0>(out, weights), values.release(); };
    auto weigh = [&](const Slab<STEP>& logits, float (&sums)[2]) {
      Slab<STEP> exact = softmax.weigh(p, logits, sums);
      head.drop(exact, QueriesByKeys::of(slab_row, key));
      weights = to_half<Element>(exact);
      wgmma::pin(weights);  // or the rounding moves behind the test of hope, where no exponentials hide it
    };

    auto first_step = [&](auto has_previous) {
      Slab<STEP> logits = next_logits(has_previous);
      float unused[2];
      softmax.follow(p, logits, unused);
      if constexpr (has_previous.value) finish_previous(), store(previous_rows, out);
      out.fill(0);
      weigh(logits, softmax.sum);
    };
    if (!ONE_TILE && started) first_step(Constant<true>());
    else first_step(Constant<false>());
    started = true;

    bool hopeful = HOPES && softmax.is_steady(p);
    NO_UNROLL while ((key += STEP) < work.span.end) {
      Slab<STEP> logits = next_logits(Constant<true>());
      float shrink[2], sums[2] = {-0.f, -0.f};  // the zero that adds nothing
      const bool grew = !hopeful && softmax.follow(p, logits, shrink);
      finish_previous();
      weigh(logits, sums);
      const bool suspect = softmax.needs_following(0, sums[0]) | softmax.needs_following(1, sums[1]);
      if (HOPES && __any_sync(ALL_LANES, suspect) && hopeful && softmax.follow(p, logits, shrink)) {
        hopeful = false;
        sums[0] = sums[1] = -0.f;
        weigh(logits, sums);
        softmax.sum[0] += sums[0], softmax.sum[1] += sums[1];
      } else {
        softmax.sum[0] += sums[0], softmax.sum[1] += sums[1];
        if (!grew) continue;
      }
      out.scale_rows(shrink);
    }
    previous_rows = finish();
  });

  if (!started) return;
  wgmma::start_adding<Element>(out, weights, values.take());
  wgmma::finish<0>(out);
  store(previous_rows, out);
}

KERNEL __launch_bounds__(THREADS, 1) __cluster_dims__(PAIRED ? 2 : 1, 1, 1)
    attention_forward(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule,
                      const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
                      const __grid_constant__ TensorMap v_map, const __grid_constant__ TensorMap bias_map,
                      const __grid_constant__ Parts parts) {
  auto fetch = [&](Shared& shared, int fetcher) {
    if (fetcher == 0) fetch_queries(p, q_map, bias_map, shared);
    else if (fetcher == 1) fetch_steps(p, k_map, shared.queue, shared.k_ring, shared.k);
    else fetch_steps(p, v_map, shared.queue, shared.v_ring, shared.v);
  };
  run_block<Shared, true, PAIRED>(p, schedule, fetch,
                                  [&](Shared& shared, int consumer) { attend(p, parts, shared, consumer); });
}
