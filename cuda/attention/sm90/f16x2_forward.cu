// float32 attention forward on Hopper's 16-bit tensor cores, as f16x2 (common/f16x2.cuh).
//
// A consumer warpgroup owns 64 queries. Keys and values come already converted, SCALE_TOKENS at a time, through a ring
// each. Queries come as they are, and each warp converts its own 16 in place. A tile's row is its high parts and then
// its low ones. Products are so long that ping-pong alone hides the softmax, so a consumer waits for each at once.
#include "attention/common/forward_weights.cuh"
#include "attention/common/store.cuh"
#include "attention/sm90/f16x2_product.cuh"
#include "attention/sm90/producer.cuh"

static_assert(STEP == SCALE_TOKENS);
constexpr int HEAD_COLUMNS = part_columns(HEAD_DIM), VALUE_COLUMNS = part_columns(VALUE_DIM);
using Softmax = OnlineSoftmax<SAFE_HEADROOM>;
using QTile = Panels<64, 2 * HEAD_COLUMNS>;
using KTile = Panels<STEP, 2 * HEAD_COLUMNS>;
using VTile = Panels<STEP, 2 * VALUE_COLUMNS>;

struct Shared {
  QTile q[CONSUMERS][1];
  KTile k[STAGES];
  VTile v[STAGES];
  Ring<1> q_ring[CONSUMERS];
  StepRing<STAGES> k_ring, v_ring;
  WorkQueue queue;

  INLINE void init() {
    UNROLL for (auto& ring : q_ring) ring.init(1, 4);
    k_ring.init(1), v_ring.init(1);
  }
};

// A row's parts take the bytes that it had. The quad that will hold the row's scores converts it, and gets its descale.
INLINE float convert_row(QTile& tile, int row) {
  auto vector = [&](int column) {
    return reinterpret_cast<u8*>(&tile) + (tile.address(row, column) - shared_address(&tile));
  };
  constexpr int TURNS = HEAD_COLUMNS / 32;
  const int own_column = lane_index() % 4 * 8;
  Vector<float> values[TURNS][2];
  float largest = 0;
  UNROLL for (int turn = 0; turn < TURNS; ++turn)
    UNROLL for (int n = 0; n < 2; ++n) {
      values[turn][n] = Vector<float>::load(reinterpret_cast<float*>(vector(2 * (32 * turn + own_column + 4 * n))));
      UNROLL for (int e = 0; e < 4; ++e) largest = larger_finite(largest, values[turn][n].at[e]);
    }
  const float descale = descale_for(reduce_lanes<4>(largest, Max())), factor = inverse_of(descale);
  __syncwarp();
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    Vector<u32> parts[PARTS];
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const float* x = values[turn][pair / 2].at + pair % 2 * 2;
      UNROLL for (int n = 0; n < PARTS; ++n) parts[n].at[pair] = PairOfParts::of(x[0] * factor, x[1] * factor).part[n];
    }
    UNROLL for (int n = 0; n < PARTS; ++n)
      parts[n].store(reinterpret_cast<u32*>(vector(n * HEAD_COLUMNS + 32 * turn + own_column)));
  }
  return descale;
}

struct Consumer {
  const Params& p;
  const F16x2Inputs& in;
  Shared& shared;
  int index;
  Reader<QTile, 1> q_tiles{shared.q_ring[index], shared.q[index]};
  Reader<KTile, STAGES> k_tiles{shared.k_ring, shared.k};
  Reader<VTile, STAGES> v_tiles{shared.v_ring, shared.v};
  PingPong<CONSUMERS> turns{index};

  INLINE void run() {
    shared.queue.for_each(p, [&](const Work& work) {
      const Head head{p, work.sequence, work.head};
      const int first = work.first + warp_row(index);
      Fragment<VALUE_COLUMNS> out{};
      Softmax softmax;
      if (!work.walk.is_empty()) attend(head, first, work.walk, softmax, out);
      OutputRows::finish(head, softmax, first).store(p, out, VALUE_DIM);
    });
  }

  // For the warp's 16 queries from query `first`.
  INLINE void attend(const Head& head, int first, const TileWalk<STEP>& walk, Softmax& softmax,
                     Fragment<VALUE_COLUMNS>& out) {
    const auto score_function = ScoreFunction::of(head);
    const F16x2KvSource kv{in, head.sequence, head.kv_index()};
    const auto order = ChannelOrder::of(p, head.sequence, kv.head);
    QTile& q = q_tiles.take();
    const int upper_row = warp_row(0) + lane_row_offset();
    const float q_descales[2] = {convert_row(q, upper_row), convert_row(q, upper_row + 8)};
    fence_async_accesses();  // the barrier that must follow is that of the next turn

    NO_UNROLL for (const Step tile : walk) {
      const float k_descale = kv.key_descale(tile.first);
      const auto forward_weights = ForwardWeights<STEP, F16x2KvSource>::of(kv, tile.first);
      Fragment<STEP> scores = times_keys(q, order);
      if (tile.is_last()) q_tiles.release();

      const auto place = QueriesByKeys::of(first, tile.first);
      score_function.to_logits_descaled(scores, place, {q_descales[0] * k_descale, q_descales[1] * k_descale});
      if (tile.is_partial()) tile.hide(head, scores, place);
      float rescale[2], descales[2];
      if (softmax.update_max(p, scores, rescale)) out.scale_rows(rescale);
      const auto fresh = times_values(forward_weights.operand(score_function, softmax, scores, place, descales));
      UNROLL for (int e = 0; e < out.SIZE; ++e) out.at[e] += fresh.at[e] * descales[out.half_of(e)];
    }
  }

  INLINE Fragment<STEP> times_keys(const QTile& q, ChannelOrder order) {
    auto columns_of = [](const auto& tile) {
      return [&tile](int part, int k) { return wgmma::columns(tile, part * HEAD_COLUMNS / 16 + k); };
    };
    const KTile& k = k_tiles.take();
    F16x2Scores<STEP> product;
    turns.wait();
    product.start(columns_of(q), columns_of(k), order);
    turns.pass();
    const Fragment<STEP> scores = product.finish();
    k_tiles.release();
    return scores;
  }

  INLINE Fragment<VALUE_COLUMNS> times_values(Operand<STEP> weights) {
    wgmma::pin(weights.part[0]), wgmma::pin(weights.part[1]);
    Fragment<VALUE_COLUMNS> product;
    const VTile& v = v_tiles.take();
    turns.wait();
    start_f16x2_product<STEP, true>(
        product, [&](int part, int k) { return wgmma::columns(weights.part[part], k); },
        [&](int part, int k) { return wgmma::describe(v, part * VTile::BYTES / 2 + k * 16 * 128); });
    turns.pass();
    wgmma::finish<0>(product);
    wgmma::pin(weights.part[0]), wgmma::pin(weights.part[1]);
    v_tiles.release();
    return product;
  }
};

KERNEL __launch_bounds__(THREADS, 1)
    f16x2_forward(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule,
                  const __grid_constant__ F16x2Inputs in, const __grid_constant__ TensorMap q,
                  const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v) {
  auto produce = [&](Shared& shared, int warp) {
    Cursor<1> next;
    auto fetch_queries = [&](const Work& work) { fetch_own_rows(work, shared.q_ring, shared.q, next, OwnSource{q}); };
    if (warp == 0) shared.queue.for_each(p, fetch_queries);
    else if (warp == 1) fetch_steps<LEADING>(p, {k}, shared.queue, shared.k_ring, shared.k);
    else fetch_steps<AFTER_LEADER>(p, {v}, shared.queue, shared.v_ring, shared.v);
  };
  run_block<Shared>(p, schedule, produce, [&](Shared& shared, int index) { Consumer{p, in, shared, index}.run(); });
}
