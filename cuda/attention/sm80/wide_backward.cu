// The gradients of attention on mma.sync for wide heads of 16-bit elements, in under 99 KB of shared memory.
//
// As in backward.cuh, a block owns BLOCK_KV keys and walks their queries. Its warps have two jobs, so that none
// needs registers for both. The first four each hold the values of 16 keys, find those keys' weights and the gradient
// of their scores, and then a share of dq. Each of the others sums one panel of columns of dk or dv, and fetches that
// panel of q or dout: nobody reads it later than this warp, which can therefore refill it without a barrier.
//
// Shared memory has the keys, two stages of q and one of dout, and the weights and the gradient of the scores. A step's
// first barrier says that dout has arrived and the last step is over; its second, that the weights and their gradient
// are stored and the next q has arrived. So dq and the next q·k are found while dk and dv are, and while dout travels.
#include "attention/common/store.cuh"
#include "attention/sm80/dq.cuh"
#include "attention/sm80/gradients.cuh"
#include "attention/sm80/key_gradients.cuh"
#include "attention/sm80/tiles.cuh"

constexpr int THREADS = 32 * WARPS, SCORE_WARPS = BLOCK_KV / 16, FRAGMENTS = BLOCK_Q / 16;
constexpr int PANEL = 64;  // with 64 keys its sums take 128 registers, of the 168 that a thread of twelve warps has
constexpr int HEAD_PANELS = ceil_div(HEAD_DIM, PANEL), VALUE_PANELS = ceil_div(VALUE_DIM, PANEL);
constexpr int HEAD_DEPTH = ceil_div(HEAD_DIM, 16) * 16, VALUE_DEPTH = ceil_div(VALUE_DIM, 16) * 16;
static_assert(!F16X2 && STAGES == 2 && WARPS == SCORE_WARPS + HEAD_PANELS + VALUE_PANELS);
static_assert(DQ_COLUMNS == HEAD_PANELS * PANEL);
using Panel = OperandTile<BLOCK_Q, PANEL>;

struct StepPanels { Panel odd_q[HEAD_PANELS], dout[VALUE_PANELS]; };

struct Shared {
  OperandTile<BLOCK_KV, HEAD_PANELS * PANEL> k;
  Panel even_q[HEAD_PANELS];
  union {
    OperandTile<BLOCK_KV, VALUE_PANELS * PANEL> v;  // on its way to the registers, before the first step
    StepPanels steps;
  };
  OperandTile<BLOCK_Q, BLOCK_KV> weights, dscores;
  int number;
  Block block;  // kept here, as there are no registers to spare
  Range queries;

  INLINE Panel* q(int stage) { return stage ? steps.odd_q : even_q; }
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must mirror Shared");
extern __shared__ Shared shared_memory[];

// A barrier of the whole block that, unlike `__syncthreads`, warps may reach in different places.
INLINE void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Panels side by side, as a factor for `multiply`.
INLINE auto rows_of(const Panel* panels) {
  return [=](auto right, int row, int depth) { return panels[depth / PANEL].rows()(right, row, depth % PANEL); };
}

// The warps take turns at the columns, 32 at a time.
INLINE void add_dq(const Params& p, const Shared& shared, const Walk& tile, DqAccumulator accumulator,
                   DqSemaphores semaphores, int& seen) {
  const auto turn = DqTurn::of(p, shared.block, shared.number, tile, 0);
  UNROLL for (int first = 0; first < HEAD_DIM; first += 32 * SCORE_WARPS) {
    const int column = first + threadIdx.x / 32 * 32;
    if (first + 32 * SCORE_WARPS > HEAD_DIM && column >= HEAD_DIM) break;
    Fragment<32> dq[FRAGMENTS];
    multiply<BLOCK_KV>(dq, shared.dscores.rows(), shared.k.columns(column), 1);
    if (first == 0) turn.wait(semaphores, seen);
    turn.add(accumulator, column, dq);
  }
}

INLINE void score_keys(const Params& p, Shared& shared, Walk walk, DqAccumulator dq_accumulator,
                       DqSemaphores semaphores, const GradientParts& parts) {
  const Block& block = shared.block;
  const Sequence& sequence = block.sequence;
  const u32 own_keys = threadIdx.x / 32 * 16;
  auto load_terms = [&] { return RowTerms::of(p, sequence, walk.head(p, block), walk.first); };

  const KvSource kv{p, sequence, kv_head_of(block, parts)};
  shared.k.fetch<32 * SCORE_WARPS>(kv.keys(block.first), HEAD_DIM);
  shared.v.fetch<32 * SCORE_WARPS>(kv.values(block.first), VALUE_DIM);
  commit_copies();
  RowTerms terms = load_terms();
  wait_for_copies();
  meet();  // k, v and the first q have arrived
  Operand<16> v[VALUE_DEPTH / 16];
  UNROLL for (int d = 0; d < VALUE_DEPTH; d += 16) v[d / 16] = shared.v.rows(own_keys)(Constant<true>(), 0, d);
  meet();  // the place of v is free

  bool more = true;
  for (int stage = 0, seen = 0; more; stage ^= 1) {
    const Walk tile = walk;
    const Head head{p, sequence, tile.head(p, block)};
    Fragment<16> weights[FRAGMENTS], dscores[FRAGMENTS];
    multiply<HEAD_DEPTH>(weights, rows_of(shared.q(stage)), shared.k.rows(own_keys), 1);
    meet();
    multiply<VALUE_DEPTH>(dscores, rows_of(shared.steps.dout), [&](auto, int, int d) { return v[d / 16]; }, 1);
    to_gradients(head, tile, weights, dscores, terms, tile.first, block.first + own_keys);
    UNROLL for (int s = 0; s < FRAGMENTS; ++s) {
      shared.weights.store({0, own_keys}, 16 * s, Operand<16>::of(weights[s], 1));
      shared.dscores.store({0, own_keys}, 16 * s, Operand<16>::of(dscores[s], 1));
    }
    meet();
    more = walk.advance(p, block, shared.queries.end);
    if (more) terms = load_terms();
    add_dq(p, shared, tile, dq_accumulator, semaphores, seen);
  }
}

// `warp` counts the panels of dk and then those of dv. Unless `more`, the block has no step at all.
INLINE void sum_panel(const Params& p, Shared& shared, int warp, Walk walk, bool more, DqSemaphores semaphores,
                      const GradientParts& parts) {
  const Block& block = shared.block;
  const bool for_dk = warp < HEAD_PANELS;
  const int n = for_dk ? warp : warp - HEAD_PANELS, columns = (for_dk ? HEAD_DIM : VALUE_DIM) - n * PANEL;
  auto panel = [&](int stage) -> Panel& { return (for_dk ? shared.q(stage) : shared.steps.dout)[n]; };
  auto fetch = [&](int stage) {
    const auto rows = query_rows(block.sequence, for_dk ? p.q : p.dout, walk.head(p, block), walk.first);
    panel(stage).fetch<32>(rows.from_column(n * PANEL), columns, lane_index());
    commit_copies();
  };

  if (more) {
    if (for_dk) fetch(0);
    wait_for_copies();
    meet();
    meet();
  }
  Fragment<PANEL> sums[BLOCK_KV / 16] = {};
  for (int stage = 0, added = 0; more; stage ^= 1) {
    if (!for_dk) fetch(stage);
    const int mark = walk.number(p);
    more = walk.advance(p, block, shared.queries.end);
    if (!for_dk) wait_for_copies();
    else if (more) fetch(stage ^ 1);
    meet();
    // This waits until the additions to dq have drained, and the block with it, so only every other step does it.
    if (threadIdx.x == THREADS - 1 && stage == 1) semaphores.publish(shared.number, added);
    added = mark;
    wait_for_copies();
    meet();
    multiply_add<BLOCK_Q>(sums, (for_dk ? shared.dscores : shared.weights).columns(), panel(stage).columns());
    __syncwarp();
  }
  meet();  // all additions to dq have been made

  const auto to = key_gradients(p, block, parts, for_dk).from_column(n * PANEL);
  const float factor = for_dk ? p.scale : ScoreFunction::weight_factor(p);
  UNROLL for (int s = 0; s < BLOCK_KV / 16; ++s) store_rows(to.from_row(16 * s), columns, sums[s], {factor, factor});
}

KERNEL __launch_bounds__(THREADS, BLOCKS_PER_SM)
mma_backward(const __grid_constant__ Params p, BlockOrder order, const __grid_constant__ F16x2Inputs,
             DqAccumulator dq_accumulator, DqSemaphores semaphores, const __grid_constant__ GradientParts parts) {
  Shared& shared = *shared_memory;
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    shared.number = semaphores.number_block();
    shared.block = key_block<BLOCK_KV, ORDERED>(p, order, shared.number);
    shared.queries = Walk::queries_for(shared.block);
  }
  __syncthreads();
  Walk walk = Walk::before(shared.queries);
  const bool walks = walk.advance(p, shared.block, shared.queries.end);
  if (warp >= SCORE_WARPS) return sum_panel(p, shared, warp - SCORE_WARPS, walk, walks, semaphores, parts);
  if (walks) score_keys(p, shared, walk, dq_accumulator, semaphores, parts);
  meet();
  if (threadIdx.x == 0) semaphores.publish(shared.number, DqSemaphores::FINISHED);
}
