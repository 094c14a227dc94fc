// Attention backward on Hopper. Every gradient row is summed by one warpgroup, in registers and in a fixed order, so
// there are no atomics, no float32 buffer and no waiting between blocks. The price is that P and dS are computed twice:
//
//              own pair   other pair   scores      dweights     sums of dS (WITH_DS)   sums of P (WITH_P)
//   queries    Q, dO      K, V         Q·Kᵀ        dO·Vᵀ        dQ += dS·K             -
//   OWNS_KEYS  K, V       Q, dO        K·Qᵀ        V·dOᵀ        dK += dSᵀ·Q            dV += Pᵀ·dO
//
// So one kernel serves both. In each pair the "score" tile is HEAD_DIM wide and the "value" tile VALUE_DIM. A consumer
// keeps its 64 rows of the own pair in shared memory, while the other pair passes through two rings, STEP rows at a
// time. Barriers are as in forward.cu.
//
// Where tiles are too few to fill the GPU, several blocks each take a part of a tile's walk (SPLIT_KV).
#include "attention/sm90/backward_notes.cuh"
#include "attention/sm90/captured_gradients.cuh"
#include "attention/sm90/gradient_store.cuh"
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

struct Shared {
  OwnTiles own[CONSUMERS][OWN_STAGES];
  ScoreTile score[STAGES];
  ValueTile value[VALUE_STAGES];
  ScoreData data;
  CapturedGradients::Shared captured;
  StepNotes notes[STAGES];
  Ring<OWN_STAGES> own_ring[CONSUMERS];
  StepRing<STAGES> score_ring;
  StepRing<VALUE_STAGES> value_ring;
  ScoreDataRings data_rings;
  WorkQueue queue;

  INLINE void init() {
    UNROLL for (auto& ring : own_ring) ring.init(1 + WITH_DS, 4);
    score_ring.init(HAS_NOTES ? 1 + 32 : 1), value_ring.init(1), data_rings.init();
  }
};

INLINE void fetch_own(const Params& p, OwnSource score, OwnSource value, const TensorMap& data_map, Shared& shared) {
  prefetch_map(score.map), prefetch_map(value.map);
  Cursor<OWN_STAGES> next;
  ScoreDataFetcher data_fetcher;
  shared.queue.for_each(p, [&](const Work& work) {
    fetch_own_rows(work, shared.own_ring, shared.own, next, score, value);
    data_fetcher.fetch(p, data_map, shared.data, shared.data_rings, work);
  });
}

// A warp's 16 own rows, while it works on them.
struct OwnRows {
  const Work& work;
  int first;
  Fragment<HEAD_DIM> ds_sums = {};
  Fragment<VALUE_DIM> p_sums = {};
  HalfFragment<STEP> weights, dscores;  // of the previous step, not yet in the sums
  CapturedGradients captured;
};

struct Consumer {
  const Params& p;
  Shared& shared;
  int index;
  const GradientParts& parts;
  Reader<OwnTiles, OWN_STAGES> own_tiles{shared.own_ring[index], shared.own[index]};
  Reader<ScoreTile, STAGES> score_tiles{shared.score_ring, shared.score};
  Reader<ValueTile, VALUE_STAGES> value_tiles{shared.value_ring, shared.value};
  ScoreDataReader data_reader{shared.data, shared.data_rings, index};
  PingPong<TAKE_TURNS ? CONSUMERS : 1> turns{index};

  INLINE void run() {
    shared.queue.for_each(p, [&](const Work& work) {
      OwnRows rows{work, work.first + warp_row(index)};
      if (!work.walk.is_empty()) walk(rows, first_step_of(work));
      const float factor = ScoreFunction::weight_factor(p);
      if constexpr (WITH_P) store_own_rows(work, rows.first, p.dv, parts.of_p, rows.p_sums, p.value_dim, factor);
      if constexpr (WITH_DS)
        store_own_rows(work, rows.first, OWNS_KEYS ? p.dk : p.dq, parts.of_ds, rows.ds_sums, p.head_dim,
                       p.scale * factor);
    });
  }

  template <class Tile> INLINE void walk(OwnRows& rows, Tile tile) {
    const auto queries = QueryStates::of(p, rows.work, index);
    const OwnTiles& own = own_tiles.take();
    tile = from_first_lane_whole(tile);  // which keeps the loop in uniform registers
    step<false>(rows, own, queries, tile);
    NO_UNROLL while ((tile = tile.next()).exists()) step<true>(rows, own, queries, tile);
    start_sums(rows);
    rows.captured.finish(p);
    finish_sums<0>(rows);
  }

  // Adds the previous step to the sums, and finds this step's weights and dscores.
  template <bool HAS_PREVIOUS, class Own>
  INLINE void step(OwnRows& rows, const Own& own, const QueryStates& queries, OwnStep& tile) {
    Fragment<STEP> scores, dweights, dlogits;
    const int stage = score_tiles.next.stage();
    const StepNotes& notes = shared.notes[stage];
    turns.wait();
    if constexpr (HAS_PREVIOUS) start_sums(rows);
    wgmma::start_times_transposed<Element, HEAD_DIM>(scores, own.score, score_tiles.take());
    turns.pass();
    if constexpr (HAS_PREVIOUS) finish_sums<1>(rows);  // which frees the registers for dweights
    if constexpr (WITH_DS) wgmma::start_times_transposed<Element, VALUE_DIM>(dweights, own.value, value_tiles.take());

    read_note(tile, shared.score_ring.sparse_notes[stage]);
    const Head head{p, rows.work.sequence, head_of(rows.work, tile)};
    const auto score_function = ScoreFunction::of(head);
    const auto place = FragmentPlace<OWNS_KEYS>::of(rows.first, tile.first);
    if constexpr (!HAS_PREVIOUS) queries.note_rebased_rows(tile);
    const bool is_partial = queries.is_partial(tile, notes);
    const auto final_weights = FinalWeights::of(p, notes.weights, place.row);
    const auto sparse = SparseHider::of(tile, head, place);

    wgmma::finish<WITH_DS>(scores);
    const Fragment<STEP> products = scores;
    const auto derivatives = data_reader.to_logits(score_function, scores, place);
    sparse.hide(head, scores, place);
    if (is_partial) {
      tile.hide(head, scores, place);
      if constexpr (MAY_REBASE) queries.rebase_logits(head, notes, scores, place);
    }
    UNROLL for (int e = 0; e < scores.SIZE; ++e) scores.at[e] = weight_of(p, scores.at[e], queries.shift(notes, e));

    if constexpr (WITH_DS) wgmma::finish<0>(dweights);
    if constexpr (!WITH_P) value_tiles.release();
    if (tile.is_last()) own_tiles.release();  // this branch also keeps dS apart from the exponentials: 5% faster
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      const float weight = scores.at[e];
      scores.at[e] = final_weights.final_weight(weight, e);
      if constexpr (WITH_DS) {
        dlogits.at[e] = final_weights.dlogit(weight, scores.at[e], dweights.at[e], queries.delta(notes, e));
        dweights.at[e] = score_function.dscore(dlogits.at[e], derivatives.at[e]);
      }
    }
    if constexpr (WITH_DS) rows.dscores = to_half<Element>(dweights);
    if constexpr (WITH_P) rows.weights = to_half<Element>(scores);
    rows.captured.add(shared.captured, score_function, products, dlogits, rows.first, tile.first);
  }

  INLINE void start_sums(OwnRows& rows) {
    if constexpr (WITH_P)
      wgmma::start_adding<Element>(rows.p_sums, rows.weights, WITH_DS ? value_tiles.held() : value_tiles.take());
    if constexpr (WITH_DS) wgmma::start_adding<Element>(rows.ds_sums, rows.dscores, score_tiles.held());
  }

  // RUNNING later products may go on.
  template <int RUNNING> INLINE void finish_sums(OwnRows& rows) {
    if constexpr (WITH_P) wgmma::finish<RUNNING + WITH_DS>(rows.p_sums, rows.weights), value_tiles.release();
    if constexpr (WITH_DS) wgmma::finish<RUNNING>(rows.ds_sums, rows.dscores);
    score_tiles.release();
  }
};

// The kernels of one backward pass need nothing of each other: only the FIRST must wait for what came before.
KERNEL __launch_bounds__(THREADS, 1)
    attention_backward(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule,
                       const __grid_constant__ TensorMap own_score, const __grid_constant__ TensorMap own_value,
                       const __grid_constant__ TensorMap score, const __grid_constant__ TensorMap value,
                       const __grid_constant__ TensorMap data_map, const __grid_constant__ GradientParts parts) {
  auto produce = [&](Shared& shared, int warp) {
    if (warp == 0) fetch_own(p, {own_score}, {own_value}, data_map, shared);
    else if (warp == 1) fetch_steps<BESIDE_LEADER>(p, {value}, shared.queue, shared.value_ring, shared.value);
    else if constexpr (!HAS_NOTES) fetch_steps<LEADING>(p, {score}, shared.queue, shared.score_ring, shared.score);
    else fetch_steps_with_notes(p, {score}, shared.queue, shared.score_ring, shared.score, shared.notes);
  };
  auto consume = [&](Shared& shared, int index) { Consumer{p, shared, index, parts}.run(); };
  run_block<Shared, FIRST>(p, schedule, produce, consume);
}
