// float32 attention on Hopper's 16-bit tensor cores, with the split operands of operands.cuh.
//
// Work is divided as schedule.cuh says. Keys and values come already split, SPLIT_TOKENS at a time, through a ring
// each. Queries come as they are, and each warp splits its own 16 in place. A tile's row is its high parts and then its
// low ones. Products are so long that taking turns at them hides the softmax, so a consumer waits for each at once.
#include "attention/forward_weights.cuh"
#include "attention/hopper/block.cuh"
#include "attention/hopper/split_product.cuh"
#include "attention/results.cuh"

static_assert(STEP == SPLIT_TOKENS);
constexpr int HEAD_COLUMNS = part_columns(HEAD_DIM), VALUE_COLUMNS = part_columns(VALUE_DIM);
constexpr int WEIGHT_HEADROOM = 4;
using QueryTile = Panels<64, 2 * HEAD_COLUMNS>;
using KeyTile = Panels<STEP, 2 * HEAD_COLUMNS>;
using ValueTile = Panels<STEP, 2 * VALUE_COLUMNS>;

struct Shared {
  QueryTile q[CONSUMERS][1];
  KeyTile k[STAGES];
  ValueTile v[STAGES];
  Ring<1> q_ring[CONSUMERS];
  StepRing<STAGES> k_ring, v_ring;
  WorkQueue queue;

  INLINE void init() {
    UNROLL for (auto& ring : q_ring) ring.init(1, 4);
    k_ring.init(1), v_ring.init(1);
  }
};

// A row's parts take the bytes that it had. The quad that will hold the row's scores splits it, and gets its unit.
INLINE float split_row(QueryTile& tile, int row) {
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
  const float unit = unit_for(reduce_lanes<4>(largest, Max())), factor = inverse_of(unit);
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
  return unit;
}

template <int DEPTH, bool BY_ROWS, int N, class Turns, class Left, class Right, class Order = NaturalOrder>
INLINE void multiply(const Turns& turns, Slab<N>& sums, Left left, Right right, Order order = {}) {
  turns.wait();
  start_split_product<DEPTH, BY_ROWS>(sums, left, right, order);
  turns.pass();
  wgmma::finish<0>(sums);
}

INLINE void attend(const Params& p, const Inputs& in, Shared& shared, int consumer) {
  Reader<QueryTile, 1> queries{shared.q_ring[consumer], shared.q[consumer]};
  Reader<KeyTile, STAGES> keys{shared.k_ring, shared.k};
  Reader<ValueTile, STAGES> values{shared.v_ring, shared.v};
  const Turns<CONSUMERS> turns(consumer);
  const int warp_row = threadIdx.x / 32 % 4 * 16;

  shared.queue.for_each(p, [&](const Work& work) {
    const Head head = Head::of(p, work.sequence, work.head);
    const int slab_row = work.first + 64 * consumer + warp_row;
    Slab<VALUE_COLUMNS> out{};
    OnlineSoftmax<WEIGHT_HEADROOM> softmax;

    if (!work.idle()) {
      const auto order = ChannelOrder::of(p, work.sequence, head.kv_index());
      QueryTile& q = queries.take();
      const float q_units[2] = {split_row(q, warp_row + slab_first_row()),
                                split_row(q, warp_row + slab_first_row() + 8)};
      fence_async_accesses();  // the barrier that must follow is that of the next turn

      NO_UNROLL for (int j = work.span.begin; j < work.span.end; j += STEP) {
        const float k_unit = in.k.key_unit(work.sequence, head.kv_index(), j);
        const auto weigher = Weigher<STEP>::of(in.v, work.sequence, head.kv_index(), j);
        auto columns_of = [](const auto& tile) {
          return [&tile](int part, int k) { return wgmma::columns(tile, part * HEAD_COLUMNS / 16 + k); };
        };
        Slab<STEP> scores;
        multiply<HEAD_DIM, false>(turns, scores, columns_of(q), columns_of(keys.take()), order);
        keys.release();
        if (j + STEP >= work.span.end) queries.release();

        const auto place = QueriesByKeys::of(slab_row, j);
        if constexpr (ADJUSTED_LOGITS) {
          scores.scale_rows({q_units[0] * k_unit, q_units[1] * k_unit});
          head.to_logits(scores, place);
        } else {  // units are powers of two, so one product rounds as the two would
          UNROLL for (int e = 0; e < scores.SIZE; ++e)
            scores.at[e] = rounded_product(scores.at[e], q_units[scores.half_of(e)] * k_unit * p.scale);
        }
        if (!work.span.is_solid(j, STEP)) head.hide(scores, place);
        float shrink[2];
        if (softmax.follow(p, scores, shrink)) out.scale_rows(shrink);
        float units[2];
        auto weights = weigher.weigh(head, softmax, scores, place, units);
        wgmma::pin(weights.part[0]), wgmma::pin(weights.part[1]);

        Slab<VALUE_COLUMNS> fresh;
        const ValueTile& v = values.take();
        multiply<STEP, true>(
            turns, fresh, [&](int part, int k) { return wgmma::columns(weights.part[part], k); },
            [&](int part, int k) { return wgmma::describe(v, part * ValueTile::BYTES / 2 + k * 16 * 128); });
        wgmma::pin(weights.part[0]), wgmma::pin(weights.part[1]);
        values.release();
        UNROLL for (int e = 0; e < out.SIZE; ++e) out.at[e] += fresh.at[e] * units[out.half_of(e)];
      }
    }
    write_output(head, softmax, slab_row, out, VALUE_DIM);
  });
}

KERNEL __launch_bounds__(THREADS, 1)
    split_forward(const __grid_constant__ Params p, const __grid_constant__ Schedule schedule,
                  const __grid_constant__ Inputs in, const __grid_constant__ TensorMap q_map,
                  const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map) {
  auto fetch = [&](Shared& shared, int fetcher) {
    Cursor<1> next;
    if (fetcher == 0)
      shared.queue.for_each(p, [&](const Work& work) { fetch_own_rows(work, shared.q_ring, shared.q, next, q_map); });
    else if (fetcher == 1) fetch_steps(p, k_map, shared.queue, shared.k_ring, shared.k);
    else fetch_steps(p, v_map, shared.queue, shared.v_ring, shared.v);
  };
  run_block<Shared>(p, schedule, fetch, [&](Shared& shared, int consumer) { attend(p, in, shared, consumer); });
}
