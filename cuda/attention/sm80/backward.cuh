// The gradients of attention on tensor cores. The file that includes this one brings the tiles and their products.
//
// A block owns BLOCK_KV keys of one KV head, and keeps their dk and dv in registers. It walks the queries that see
// them, BLOCK_Q of one head at a time, and adds its share of their dq to sums in global memory (dq.cuh).
//
// Shared memory has the keys and values, the weights and the gradient of the scores, and STAGES tiles each of q and
// dout. As every operand is there, each of the five products shares its result among the warps in the way that suits
// its shape. A step's barriers say that q and dout have arrived and the last step is over; that the weights and their
// gradient are stored; and, with one stage, that q and dout are free, so that the next ones can arrive during the
// product for dq.
#pragma once
#include "attention/common/store.cuh"
#include "attention/sm80/dq.cuh"
#include "attention/sm80/gradients.cuh"
#include "attention/sm80/key_gradients.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int HEAD_COLUMNS = tile_columns(HEAD_DIM), VALUE_COLUMNS = tile_columns(VALUE_DIM);
static_assert(DQ_COLUMNS == HEAD_COLUMNS);

struct Shared {
  OperandTile<BLOCK_KV, HEAD_COLUMNS> k;
  OperandTile<BLOCK_KV, VALUE_COLUMNS> v;
  OperandTile<BLOCK_Q, HEAD_COLUMNS> q[STAGES];
  OperandTile<BLOCK_Q, VALUE_COLUMNS> dout[STAGES];
  OperandTile<BLOCK_Q, BLOCK_KV> weights, dscores;
  float2 largest[WARPS];  // of each warp's weights and dscores, for f16x2
  int number;
  Block block;  // kept here, as there are no registers to spare
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must mirror Shared");
extern __shared__ Shared shared_memory[];

// A warp's share of a ROWS x COLUMNS result.
template <int ROWS, int COLUMNS> struct Share {
  static constexpr ShareShape SHAPE = share_shape(ROWS, COLUMNS, WARPS);
  static constexpr int FRAGMENTS = SHAPE.fragments, WIDTH = 16 * SHAPE.pieces;
  static constexpr int DOWN = ROWS / 16 / FRAGMENTS, SHARES = DOWN * (COLUMNS / WIDTH);

  Fragment<WIDTH> fragments[FRAGMENTS];

  static INLINE bool exists() { return SHARES == WARPS || threadIdx.x / 32 < SHARES; }
  static INLINE int row() { return threadIdx.x / 32 % DOWN * 16 * FRAGMENTS; }
  static INLINE int column() { return threadIdx.x / 32 % SHARES / DOWN * WIDTH; }

  template <class Tile> INLINE void store(Tile& tile, float descale) const {
    if (exists())
      UNROLL for (int s = 0; s < FRAGMENTS; ++s)
        tile.store({u32(row()), u32(column())}, 16 * s, Operand<WIDTH>::of(fragments[s], descale));
  }

  INLINE void write(auto to, int dim, float factor) const {
    if (exists())
      UNROLL for (int s = 0; s < FRAGMENTS; ++s)
        store_rows(to.from_row(row() + 16 * s).from_column(column()), dim - column(), fragments[s], {factor, factor});
  }
};
using Scores = Share<BLOCK_Q, BLOCK_KV>;

// The descales for two whole tiles. All threads call it together, and it is a barrier.
INLINE float2 descales_of(const Scores& x, const Scores& y, Shared& shared) {
  auto largest_in = [](const Scores& share) {
    float largest = 0;
    if (Scores::exists())
      UNROLL for (const auto& fragment : share.fragments)
        UNROLL for (float element : fragment.at) largest = max(largest, abs(element));
    return largest_in_warp(largest);
  };
  float2 largest{largest_in(x), largest_in(y)};
  if (lane_index() == 0) shared.largest[threadIdx.x / 32] = largest;
  __syncthreads();
  UNROLL for (const float2 other : shared.largest) largest = {max(largest.x, other.x), max(largest.y, other.y)};
  return {descale_for(largest.x), descale_for(largest.y)};
}

KERNEL __launch_bounds__(THREADS, BLOCKS_PER_SM)
mma_backward(const __grid_constant__ Params p, BlockOrder order, const __grid_constant__ F16x2Inputs in,
             DqAccumulator dq_accumulator, DqSemaphores semaphores, const __grid_constant__ GradientParts parts) {
  const bool publishes = threadIdx.x == THREADS - 1;
  Shared& shared = *shared_memory;
  if (threadIdx.x == 0) {
    shared.number = semaphores.number_block();
    shared.block = key_block<BLOCK_KV, ORDERED>(p, order, shared.number);
  }
  __syncthreads();
  const Block& block = shared.block;
  const Sequence& sequence = block.sequence;
  const Range queries = Walk::queries_for(block);
  const QueryOperand q_operand{p.q, in.q}, dout_operand{p.dout, in.dout};

  Share<BLOCK_KV, HEAD_COLUMNS> dk{};
  Share<BLOCK_KV, VALUE_COLUMNS> dv{};
  Walk walk = Walk::before(queries);  // it runs ahead of the tile that is being worked on
  auto fetch_queries = [&](int stage) {
    shared.q[stage].fetch<THREADS>(q_operand.rows(sequence, walk.head(p, block), walk.first), HEAD_DIM);
    shared.dout[stage].fetch<THREADS>(dout_operand.rows(sequence, walk.head(p, block), walk.first), VALUE_DIM);
  };
  auto load_terms = [&] { return RowTerms::of(p, sequence, walk.head(p, block), walk.first + Scores::row()); };

  if (walk.advance(p, block, queries.end)) {
    const auto kv = operand_source(p, in, sequence, kv_head_of(block, parts));
    shared.k.fetch<THREADS>(kv.keys(block.first), HEAD_DIM);
    shared.v.fetch<THREADS>(kv.values(block.first), VALUE_DIM);
    fetch_queries(0);
    RowTerms terms = load_terms();
    const float k_descale = kv.key_descale(block.first), v_descale = kv.value_descale(block.first);
    Params unsplit = p;
    if constexpr (SPLIT_HEADS) unsplit.kv_heads /= parts.count;
    const auto channel_order = ChannelOrder::of(unsplit, sequence, kv_head_of(block, parts));
    int added = 0, seen = 0, stage = 0;

    for (bool more = true; more; stage = (stage + 1) % STAGES) {
      const Walk tile = walk;
      const Head head{p, sequence, tile.head(p, block)};
      const float q_descale = q_operand.descale(sequence, head.index, tile.first);
      const float dout_descale = dout_operand.descale(sequence, head.index, tile.first);
      const auto& q = shared.q[stage];
      const auto& dout = shared.dout[stage];
      auto fetch_next = [&] {
        more = walk.advance(p, block, queries.end);
        if (more) fetch_queries((stage + 1) % STAGES);
      };
      commit_copies();
      wait_for_copies();
      publish_tiles();

      // P and dS.
      Scores weights, dscores;
      const int row = Scores::row(), column = Scores::column();
      if (Scores::exists())
        multiply<ceil_div(VALUE_DIM, 16) * 16>(dscores.fragments, dout.rows(row), shared.v.rows(column),
                                               dout_descale * v_descale);
      // Only now, when the last step's additions have drained and this hardly waits for them.
      if (publishes && added) semaphores.publish(shared.number, added);
      if constexpr (STAGES > 1) fetch_next();
      if (Scores::exists()) {
        find_scores<ceil_div(HEAD_DIM, 16) * 16>(weights.fragments, q.rows(row), shared.k.rows(column),
                                                 q_descale * k_descale, channel_order);
        to_gradients(head, tile, weights.fragments, dscores.fragments, terms, tile.first + row, block.first + column);
      }
      const auto [weights_descale, dscores_descale] = F16X2 ? descales_of(weights, dscores, shared) : float2{1, 1};
      weights.store(shared.weights, weights_descale);
      dscores.store(shared.dscores, dscores_descale);
      publish_tiles();

      // dV += Pᵀ·dO and dK += dSᵀ·Q.
      if (dv.exists())
        add_product<BLOCK_Q>(dv.fragments, shared.weights.columns(dv.row()), dout.columns(dv.column()),
                             weights_descale * dout_descale);
      if (dk.exists())
        add_product<BLOCK_Q>(dk.fragments, shared.dscores.columns(dk.row()), q.columns(dk.column()),
                             dscores_descale * q_descale);
      if constexpr (STAGES == 1) __syncthreads(), fetch_next();
      if (more) terms = load_terms();

      // dQ += dS·K.
      if (Share<BLOCK_Q, HEAD_COLUMNS> dq; dq.exists()) {
        multiply<BLOCK_KV>(dq.fragments, shared.dscores.rows(dq.row()), shared.k.columns(dq.column()),
                           dscores_descale * k_descale);
        const auto turn = DqTurn::of(p, block, shared.number, tile, dq.row());
        turn.wait(semaphores, seen);
        turn.add(dq_accumulator, dq.column(), dq.fragments);
      }
      added = tile.number(p);
    }
    __syncthreads();
  }
  if (publishes) semaphores.publish(shared.number, DqSemaphores::FINISHED);
  dk.write(key_gradients(p, block, parts, true), HEAD_DIM, p.scale);
  dv.write(key_gradients(p, block, parts, false), VALUE_DIM, ScoreFunction::weight_factor(p));
}
