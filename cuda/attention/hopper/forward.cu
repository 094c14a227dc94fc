// Attention forward on Hopper. A consumer warpgroup owns 64 queries and walks the keys STEP at a time.
//
// Shared memory holds a ring of Q tiles for each consumer, and one ring of K tiles and one of V tiles for all.
// In its turn a consumer starts this step's Q·Kᵀ and the previous step's P·V, and then
// does the softmax while those and the other consumers' products run. "Previous" reaches across tiles of queries: a
// tile's last P·V and its store happen in the first step of the next, so the tensor cores never drain.
#include "attention/hopper/bias.cuh"
#include "attention/hopper/store.cuh"
#include "attention/softmax.cuh"
#include "core/wgmma.cuh"

// Weights may reach 2^8 before the output is rescaled, which float16 holds easily. It takes the rescaling out of nearly
// every step, and is worth 6%.
constexpr int WEIGHT_HEADROOM = 8;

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

  INLINE void init() {
    UNROLL for (auto& ring : q_ring) ring.init(1, 4);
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

// With IN_PARTS the keys are split, and each run's results go here, dense, for a later kernel to merge.
struct Parts {
  Element* outs;
  float* lses;
  i64 rows;  // of one run
};

// Writes the lse of a lane's rows, the upper of which is query i, and says where their output goes.
INLINE ResultRows finish_rows(const Head& head, const OnlineSoftmax& softmax, int i, const Parts& parts, int split) {
  const Params& p = head.p;
  const i64 row = (IN_PARTS ? split * parts.rows : 0) + head.sequence.row_index(p, head.index, i);
  float* const lse = IN_PARTS ? parts.lses : p.lse;
  Element* const out = IN_PARTS ? parts.outs + row * p.value_dim : head.sequence.query_row(p.out, head.index, i);
  ResultRows rows{out, head.sequence.q_rows - i};
  UNROLL for (int half = 0; half < 2; ++half) {
    const RowEnd end = softmax.finish(head, half, i + 8 * half);
    rows.factor[half] = end.factor;
    if (lse && lane_index() % 4 == 0 && 8 * half < rows.rows_left) lse[row + 8 * half] = end.lse;
  }
  return rows;
}

INLINE void attend(const Params& p, const Parts& parts, Shared& shared, int consumer) {
  Reader<QueryTile, OWN_STAGES> queries{shared.q_ring[consumer], shared.q[consumer]};
  Reader<KeyTile, STAGES> keys{shared.k_ring, shared.k};
  Reader<ValueTile, VALUE_STAGES> values{shared.v_ring, shared.v};
  BiasReader bias{consumer};
  const Turns<CONSUMERS> turns(consumer);
  const int warp_row = threadIdx.x / 32 % 4 * 16;

  Slab<VALUE_DIM> out;
  HalfSlab<STEP> weights;  // of the previous step, not yet in `out`
  ResultRows previous_rows;
  bool started = false;
  auto store = [&](const ResultRows& rows, const Slab<VALUE_DIM>& sums) {
    rows.store(sums, IN_PARTS ? p.value_dim : p.out.strides[2], p.value_dim);
  };

  shared.queue.for_each(p, [&](const Work& work) {
    const Head head = Head::of(p, work.sequence, work.head);
    const int slab_row = work.first + 64 * consumer + warp_row;
    OnlineSoftmax softmax;
    auto finish = [&] { return finish_rows(head, softmax, slab_row + slab_first_row(), parts, work.split); };
    if (work.idle()) return store(finish(), {});

    const QueryTile& q_tile = queries.take();

    auto step = [&](int key, auto has_previous) {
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
      float shrink[2];
      const bool grew = softmax.update<WEIGHT_HEADROOM>(p, scores, shrink);
      head.drop(scores, place);

      if constexpr (has_previous.value) {
        wgmma::finish<0>(out, weights);
        values.release();
      }
      weights = to_half<Element>(scores);
      if (key == work.span.begin) {
        if constexpr (has_previous.value) store(previous_rows, out);
        out.fill(0);
      } else if (grew) {
        out.scale_rows(shrink);
      }
    };

    int key = work.span.begin;
    if (!started) step(key, Constant<false>()), key += STEP;
    started = true;
    NO_UNROLL for (; key < work.span.end; key += STEP) step(key, Constant<true>());
    previous_rows = finish();
  });

  if (!started) return;
  wgmma::start_adding<Element>(out, weights, values.take());
  wgmma::finish<0>(out);
  store(previous_rows, out);
}

KERNEL __launch_bounds__(THREADS, 1)
    attention_forward(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule,
                      const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
                      const __grid_constant__ TensorMap v_map, const __grid_constant__ TensorMap bias_map,
                      const __grid_constant__ Parts parts) {
  auto fetch = [&](Shared& shared, int fetcher) {
    if (fetcher == 0) fetch_queries(p, q_map, bias_map, shared);
    else if (fetcher == 1) fetch_steps(p, k_map, shared.queue, shared.k_ring, shared.k);
    else fetch_steps(p, v_map, shared.queue, shared.v_ring, shared.v);
  };
  run_block<Shared>(p, schedule, fetch, [&](Shared& shared, int consumer) { attend(p, parts, shared, consumer); });
}
