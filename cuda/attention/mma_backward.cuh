// The gradients of attention on tensor cores. The file that includes this one brings the tiles and their products.
//
// A block owns BLOCK_KV keys of one KV head, and keeps their dk and dv in registers. It walks the queries that see
// them, BLOCK_Q of one head at a time, and adds its share of their dq to sums in global memory (mma_dq.cuh).
//
// Shared memory has the keys and values, the weights and the gradient of the scores, and STAGES tiles each of q and
// dout. As every operand is there, each of the five products shares its result among the warps in the way that suits
// its shape. A step's barriers say that q and dout have arrived and the last step is over; that the weights and their
// gradient are stored; and, with one stage, that q and dout are free, so that the next ones can arrive during the
// product for dq.
#pragma once
#include "attention/mma_gradients.cuh"
#include "attention/mma_walk.cuh"
#include "attention/results.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int HEAD_COLUMNS = tile_columns(HEAD_DIM), VALUE_COLUMNS = tile_columns(VALUE_DIM);
static_assert(DQ_COLUMNS == HEAD_COLUMNS);

struct Shared {
  OperandTile<BLOCK_KV, HEAD_COLUMNS> k;
  OperandTile<BLOCK_KV, VALUE_COLUMNS> v;
  OperandTile<BLOCK_Q, HEAD_COLUMNS> q[STAGES];
  OperandTile<BLOCK_Q, VALUE_COLUMNS> dout[STAGES];
  OperandTile<BLOCK_Q, BLOCK_KV> weights, dscores;
  float2 largest[WARPS];  // of each warp's weights and dscores, if they are to be split
  int number;
  Block block;  // kept here, as there are no registers to spare
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must mirror Shared");
extern __shared__ Shared shared_memory[];

// A warp's share of a ROWS x COLUMNS result.
template <int ROWS, int COLUMNS> struct Share {
  static constexpr ShareShape SHAPE = share_shape(ROWS, COLUMNS, WARPS);
  static constexpr int SLABS = SHAPE.slabs, WIDTH = 16 * SHAPE.pieces;
  static constexpr int DOWN = ROWS / 16 / SLABS, SHARES = DOWN * (COLUMNS / WIDTH);

  Slab<WIDTH> slabs[SLABS];

  static INLINE bool exists() { return SHARES == WARPS || threadIdx.x / 32 < SHARES; }
  static INLINE int row() { return threadIdx.x / 32 % DOWN * 16 * SLABS; }
  static INLINE int column() { return threadIdx.x / 32 % SHARES / DOWN * WIDTH; }

  template <class Tile> INLINE void store(Tile& tile, float unit) const {
    if (exists())
      UNROLL for (int s = 0; s < SLABS; ++s)
        tile.store({u32(row()), u32(column())}, 16 * s, Operand<WIDTH>::of(slabs[s], unit));
  }

  INLINE void write(Rows<Element> to, int dim, float factor) {
    if (exists())
      UNROLL for (int s = 0; s < SLABS; ++s) {
        slabs[s].scale_rows({factor, factor});
        write_slab(to, dim, row() + 16 * s, column(), slabs[s]);
      }
  }
};
using Scores = Share<BLOCK_Q, BLOCK_KV>;

// The units for two whole tiles. All threads call it together, and it is a barrier.
INLINE float2 units_of(const Scores& x, const Scores& y, Shared& shared) {
  auto largest_in = [](const Scores& share) {
    float largest = 0;
    if (Scores::exists())
      UNROLL for (const auto& slab : share.slabs)
        UNROLL for (float element : slab.at) largest = max(largest, abs(element));
    return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(largest)));
  };
  float2 largest{largest_in(x), largest_in(y)};
  if (lane_index() == 0) shared.largest[threadIdx.x / 32] = largest;
  __syncthreads();
  UNROLL for (const float2 other : shared.largest) largest = {max(largest.x, other.x), max(largest.y, other.y)};
  return {unit_for(largest.x), unit_for(largest.y)};
}

KERNEL __launch_bounds__(THREADS, BLOCKS_PER_SM)
mma_backward(const __grid_constant__ Params p, BlockOrder order, const __grid_constant__ Inputs split_inputs,
             DqSums dq_sums, DqTurns turns) {
  const bool publishes = threadIdx.x == THREADS - 1;
  Shared& shared = *shared_memory;
  const Inputs in = split_inputs.or_own(p);
  if (threadIdx.x == 0) {
    shared.number = turns.number_block();
    shared.block = key_block<BLOCK_KV, ORDERED>(p, order, shared.number);
  }
  __syncthreads();
  const Block& block = shared.block;
  const Sequence& sequence = block.sequence;
  const Range queries = sequence.queries_for(block.first, BLOCK_KV);

  Share<BLOCK_KV, HEAD_COLUMNS> dk{};
  Share<BLOCK_KV, VALUE_COLUMNS> dv{};
  Step step = Step::before(queries);
  auto fetch_queries = [&](int stage) {
    shared.q[stage].fetch<THREADS>(query_rows(sequence, in.q.parts, step.head(p, block), step.i), HEAD_DIM);
    shared.dout[stage].fetch<THREADS>(query_rows(sequence, in.dout.parts, step.head(p, block), step.i), VALUE_DIM);
  };
  auto load_terms = [&] { return RowTerms::of(p, sequence, step.head(p, block), step.i + Scores::row()); };

  if (queries.begin < queries.end && step.advance(p, block, queries.end)) {
    shared.k.fetch<THREADS>(key_rows(sequence, in.k.parts, block.head, block.first), HEAD_DIM);
    shared.v.fetch<THREADS>(key_rows(sequence, in.v.parts, block.head, block.first), VALUE_DIM);
    fetch_queries(0);
    RowTerms terms = load_terms();
    const float k_unit = in.k.key_unit(sequence, block.head, block.first);
    const float v_unit = in.v.key_unit(sequence, block.head, block.first);
    const auto channel_order = ChannelOrder::of(p, sequence, block.head);
    int added = 0, seen = 0, stage = 0;

    for (bool more = true; more; stage = (stage + 1) % STAGES) {
      const Step now = step;
      const Head head = Head::of(p, sequence, now.head(p, block));
      const float q_unit = in.q.query_unit(sequence, head.index, now.i);
      const float dout_unit = in.dout.query_unit(sequence, head.index, now.i);
      const auto& q = shared.q[stage];
      const auto& dout = shared.dout[stage];
      auto fetch_next = [&] {
        more = step.advance(p, block, queries.end);
        if (more) fetch_queries((stage + 1) % STAGES);
      };
      commit_copies();
      wait_for_copies();
      publish_tiles();

      Scores weights, dscores;
      const int row = Scores::row(), column = Scores::column();
      if (Scores::exists())
        multiply<ceil_div(VALUE_DIM, 16) * 16>(dscores.slabs, dout.rows(row), shared.v.rows(column),
                                               dout_unit * v_unit);
      // Only now, when the last step's additions have drained and this hardly waits for them.
      if (publishes && added) turns.publish(shared.number, added);
      if constexpr (STAGES > 1) fetch_next();
      if (Scores::exists()) {
        find_scores<ceil_div(HEAD_DIM, 16) * 16>(weights.slabs, q.rows(row), shared.k.rows(column), q_unit * k_unit,
                                                 channel_order);
        to_gradients<true>(head, weights.slabs, dscores.slabs, terms, now.i + row, block.first + column, now.solid);
      }
      const auto [weights_unit, dscores_unit] = SPLIT ? units_of(weights, dscores, shared) : float2{1, 1};
      weights.store(shared.weights, weights_unit);
      dscores.store(shared.dscores, dscores_unit);
      publish_tiles();

      if (dv.exists())
        add_product<BLOCK_Q>(dv.slabs, shared.weights.columns(dv.row()), dout.columns(dv.column()),
                             weights_unit * dout_unit);
      if (dk.exists())
        add_product<BLOCK_Q>(dk.slabs, shared.dscores.columns(dk.row()), q.columns(dk.column()), dscores_unit * q_unit);
      if constexpr (STAGES == 1) __syncthreads(), fetch_next();
      if (more) terms = load_terms();

      if (Share<BLOCK_Q, HEAD_COLUMNS> dq; dq.exists()) {
        multiply<BLOCK_KV>(dq.slabs, shared.dscores.rows(dq.row()), shared.k.columns(dq.column()),
                           dscores_unit * k_unit);
        const int i = now.i + dq.row();
        const i64 first_row = sequence.row_index(p, head.index, i);
        if (now.follows) turns.wait_for(block.earlier, now.mark(p), seen);
        if (ORDERED && !now.follows) dq_sums.add<true>(first_row, sequence.q_len - i, dq.column(), dq.slabs);
        else dq_sums.add<false>(first_row, sequence.q_len - i, dq.column(), dq.slabs);
      }
      added = now.mark(p);
    }
    __syncthreads();
  }
  if (publishes) turns.publish(shared.number, DqTurns::FINISHED);
  dk.write(key_results(sequence, p.dk, block.head, block.first), HEAD_DIM, p.scale);
  dv.write(key_results(sequence, p.dv, block.head, block.first), VALUE_DIM, p.keep_scale);
}
