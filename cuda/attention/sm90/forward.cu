// Attention forward on Hopper. A consumer warpgroup owns 64 queries and walks their keys, STEP at a time.
//
// Shared memory holds a ring of Q tiles for each consumer, and one ring of K tiles and one of V tiles for all. A slot's
// `full` barrier says that its copy has landed, and its `empty` barrier that the products which read it are over.
//
// In its turn a consumer starts this step's Q·Kᵀ and the previous step's P·V, and then does the softmax while those and
// the other consumers' products run. "Previous" reaches across tiles of queries: a tile's last P·V and its store happen
// in the first step of the next, so the tensor cores never drain.
//
// After the first step a warp speculates that its rows' maxima will stay: it does not look for the largest logit, and
// sees from the sum of the weights whether it should have. If so, it weighs that step again, and takes maxima for the
// rest of the tile. This is worth 8% at head dim 64. The maxima move at the same keys either way, so a row's bits do
// not depend on the warp's other rows, which may be padding.
#include "attention/sm90/pair.cuh"
#include "attention/sm90/producer.cuh"
#include "attention/sm90/score_function.cuh"
#include "attention/sm90/staged_store.cuh"
#include "core/wgmma.cuh"

// Rising logits would always fail. Work on the weights would move behind the test, where no exponentials hide it.
constexpr bool SPECULATES = !ScoreFunction::RISES_WITH_KEYS && !ScoreFunction::CHANGES_WEIGHTS;

// Speculation needs much headroom. What that takes is missing at the other end of the range: for float16 weights beside
// an attention sink, and for the tiniest bfloat16 values.
using Softmax = OnlineSoftmax<!SPECULATES ? SAFE_HEADROOM : SAME<Element, f16> ? 11 : 16>;

using QTile = Panels<64, HEAD_DIM>;
using KTile = Panels<STEP, HEAD_DIM>;
using VTile = Panels<STEP, VALUE_DIM>;

struct Shared : Choose<STAGED_OUT, OutputStages<CONSUMER_WARPS>, NoStages> {
  QTile q[CONSUMERS][OWN_STAGES];
  KTile k[STAGES];
  VTile v[VALUE_STAGES];
  ScoreData data;
  Ring<OWN_STAGES> q_ring[CONSUMERS];
  StepRing<STAGES> k_ring;
  StepRing<VALUE_STAGES> v_ring;
  ScoreDataRings data_rings;
  WorkQueue queue;
  Choose<PAIRED, PairExchange<VALUE_DIM>, NoExchange> exchanges[CONSUMERS];

  INLINE void init() {
    UNROLL for (auto& ring : q_ring) ring.init(1, 4);
    UNROLL for (auto& exchange : exchanges) exchange.init();
    k_ring.init(1), v_ring.init(1), data_rings.init();
  }
};

INLINE void fetch_queries(const Params& p, OwnSource q, const TensorMap& data_map, Shared& shared) {
  prefetch_map(q.map);
  Cursor<OWN_STAGES> next;
  ScoreDataFetcher data_fetcher;
  shared.queue.for_each(p, [&](const Work& work) {
    fetch_own_rows(work, shared.q_ring, shared.q, next, q);
    data_fetcher.fetch(p, data_map, shared.data, shared.data_rings, work);
  });
}

// A warp's 16 queries, while it works on them.
struct Queries {
  Head head;
  int first;
  ScoreFunction score_function = ScoreFunction::of(head);
  Softmax softmax;

  INLINE QueriesByKeys place(const OwnStep& tile) const { return QueriesByKeys::of(first, tile.first); }
  INLINE OutputRows finish() const { return OutputRows::finish(head, softmax, first); }
};

struct Consumer {
  const Params& p;
  Shared& shared;
  int index;
  Reader<QTile, OWN_STAGES> q_tiles{shared.q_ring[index], shared.q[index]};
  Reader<KTile, STAGES> k_tiles{shared.k_ring, shared.k};
  Reader<VTile, VALUE_STAGES> v_tiles{shared.v_ring, shared.v};
  ScoreDataReader data_reader{shared.data, shared.data_rings, index};
  PingPong<CONSUMERS> turns{index};

  Fragment<VALUE_DIM> out = {};     // were this or the next undefined at first, NVRTC 12 would serialise the products
  HalfFragment<STEP> weights = {};  // of the previous step, not yet in `out`
  OutputRows previous_rows;         // of the previous tile of queries, if it is `unfinished`
  bool unfinished = false;

  // ---- The kernel: all of the block's work, or its only KV split of one tile.

  INLINE void run() {
    shared.queue.for_each(p, [&](const Work& work) {
      Queries queries = queries_of(work);
      if (work.walk.is_empty()) return store(queries.finish(), {});
      attend(queries, work);
      previous_rows = queries.finish();
      unfinished = true;
    });
    if (unfinished) add_last_values(), store(previous_rows, out);
  }

  INLINE void run_split(const KvSplits& splits) {
    shared.queue.for_each<PAIRED>(p, [&](const Work& work) {
      Queries queries = queries_of(work);
      out.fill(0);
      if (!work.walk.is_empty()) attend(queries, work), add_last_values();
      hand_over(queries, shared.exchanges[index], splits, work.split);
    });
  }

  // ---- One tile of queries. Its last weights are left in `weights`.

  INLINE Queries queries_of(const Work& work) const {
    return {{p, work.sequence, work.head}, from_first_lane(work.first + warp_row(index))};
  }

  INLINE void attend(Queries& queries, const Work& work) {
    const QTile& q = q_tiles.take();
    OwnStep tile = first_step_of(work);
    if (unfinished) first_step<true>(queries, q, tile);
    else first_step<false>(queries, q, tile);

    bool speculating = SPECULATES && queries.softmax.may_speculate(p);
    NO_UNROLL while ((tile = tile.next()).exists()) later_step(queries, q, tile, speculating);
  }

  template <bool HAS_PREVIOUS> INLINE void first_step(Queries& queries, const QTile& q, OwnStep& tile) {
    Fragment<STEP> logits = find_logits<HAS_PREVIOUS>(queries, q, tile);
    float unused[2];
    queries.softmax.update_max<true>(p, logits, unused);
    if constexpr (HAS_PREVIOUS) {
      wgmma::finish<0>(out, weights);
      v_tiles.release();
      store(previous_rows, out);
    }
    out.fill(0);
    find_weights(queries, logits, tile, queries.softmax.sum);
  }

  INLINE void later_step(Queries& queries, const QTile& q, OwnStep& tile, bool& speculating) {
    Softmax& softmax = queries.softmax;
    Fragment<STEP> logits = find_logits<true>(queries, q, tile);
    float rescale[2];
    const bool max_moved = !speculating && softmax.update_max(p, logits, rescale);
    const float limits[2] = {softmax.speculation_limit(0), softmax.speculation_limit(1)};
    wgmma::finish<0>(out, weights);
    float sums[2] = {-0.f, -0.f};  // unlike 0 + x, -0 + x is always x, so the first addition is left out
    find_weights(queries, logits, tile, sums);
    v_tiles.release();

    const bool past_limit = sums[0] > limits[0] | sums[1] > limits[1];
    const bool in_doubt = SPECULATES && __any_sync(ALL_LANES, past_limit) & speculating;
    if (!in_doubt & !max_moved) return softmax.add_to_sums(sums);  // most steps end here, after one test

    if (SPECULATES && speculating) {
      if (!softmax.update_max(p, logits, rescale)) return softmax.add_to_sums(sums);
      speculating = false;
      sums[0] = sums[1] = -0.f;
      find_weights(queries, logits, tile, sums);
    }
    softmax.add_to_sums(sums);
    out.scale_rows(rescale);
  }

  // ---- The parts of a step.

  // With HAS_PREVIOUS it also starts the previous step's P·V, which is still running when it returns.
  template <bool HAS_PREVIOUS> INLINE Fragment<STEP> find_logits(Queries& queries, const QTile& q, OwnStep& tile) {
    Fragment<STEP> scores;
    const int stage = k_tiles.next.stage();
    const KTile& k = k_tiles.take();
    turns.wait();
    wgmma::start_times_transposed<Element, HEAD_DIM>(scores, q, k);
    if constexpr (HAS_PREVIOUS) wgmma::start_adding<Element>(out, weights, v_tiles.take());
    turns.pass();

    read_note(tile, shared.k_ring.sparse_notes[stage]);
    const auto sparse = SparseHider::of(tile, queries.head, queries.place(tile));
    wgmma::finish<HAS_PREVIOUS>(scores);
    k_tiles.release();
    if (!SCORE_MOD && tile.is_last()) q_tiles.release();
    data_reader.to_logits(queries.score_function, scores, queries.place(tile));
    if (SCORE_MOD && tile.is_last()) q_tiles.release();  // any sooner, this branch keeps its indices behind the wait
    sparse.hide(queries.head, scores, queries.place(tile));
    if (tile.is_partial()) tile.hide(queries.head, scores, queries.place(tile));
    return scores;
  }

  INLINE void find_weights(const Queries& queries, const Fragment<STEP>& logits, const OwnStep& tile,
                           float (&sums)[2]) {
    Fragment<STEP> exact = queries.softmax.weights_of(p, logits, sums);
    queries.score_function.to_final_weights(exact, queries.place(tile));
    weights = to_half<Element>(exact);
  }

  // The block's last product. Nobody waits for its tile of V, and releasing that would make NVRTC 13.5 serialise them
  // all.
  INLINE void add_last_values() {
    wgmma::start_adding<Element>(out, weights, v_tiles.take());
    wgmma::finish<0>(out);
  }

  INLINE void store(const OutputRows& to, const Fragment<VALUE_DIM>& sums) {
    shared.store(threadIdx.x / 32 - 4, p, to, sums);
  }

  // ---- Where a split's result goes: to the other block of a pair, or to the workspace.

  INLINE void hand_over(const Queries& queries, PairExchange<VALUE_DIM>& exchange, const KvSplits&, int) {
    auto partial = PartialOutput<Softmax, VALUE_DIM>::of(queries.softmax, out);
    if (exchange.merge(p, partial)) store(OutputRows::finish(queries.head, partial, queries.first), partial.out);
  }

  INLINE void hand_over(const Queries& queries, NoExchange&, const KvSplits& splits, int split) {
    const auto partial = PartialOutput<Softmax, VALUE_DIM>::of(queries.softmax, out);
    const Sequence& sequence = queries.head.sequence;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int i = queries.first + lane_row_offset() + 8 * half;
      partial.store(p, splits, split, half, sequence.row_index(p, queries.head.index, i), i < sequence.q_rows);
    }
  }
};

KERNEL __launch_bounds__(THREADS, 1) __cluster_dims__(PAIRED ? 2 : 1, 1, 1)
    attention_forward(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule,
                      const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
                      const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap data_map,
                      const __grid_constant__ KvSplits splits) {
  auto produce = [&](Shared& shared, int warp) {
    if (warp == 0) fetch_queries(p, {q}, data_map, shared);
    else if (warp == 1) fetch_steps<LEADING>(p, {k}, shared.queue, shared.k_ring, shared.k);
    else fetch_steps<AFTER_LEADER>(p, {v}, shared.queue, shared.v_ring, shared.v);
  };
  auto consume = [&](Shared& shared, int index) {
    __builtin_assume(p.value_dim > VALUE_DIM - 16);  // which spares the stores most tests of their columns
    Consumer consumer{p, shared, index};
    if constexpr (SPLIT_KV) consumer.run_split(splits);
    else consumer.run();
  };
  run_block<Shared, true, PAIRED>(p, schedule, produce, consume);
}

KERNEL __launch_bounds__(MERGE_THREADS) merge_single_splits(const __grid_constant__ Params p, const KvSplits splits) {
  if constexpr (SPLIT_KV && !PAIRED)
    merge_splits<Softmax, VALUE_DIM, 1>(p, splits, [&](const Head&, int) { return splits.blocks; });
}
