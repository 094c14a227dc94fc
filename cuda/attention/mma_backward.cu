// The gradients of attention on mma.sync.
//
// A block owns BLOCK_KV keys of one KV head, and keeps their dk and dv in registers. It walks the queries that see them,
// BLOCK_Q of one head at a time, and adds its share of their dq to sums in global memory (mma_dq.cuh).
//
// Shared memory has the keys and values, and one tile each of q, dout, the weights and the gradient of the scores. As
// every operand is there, each of the five products shares its result among the warps in the way that suits its shape.
// A step has three barriers: q and dout have arrived, and the last step is over; the weights and their gradient are
// stored; q and dout are free, so that the next ones can arrive during the product for dq.
#include "attention/mma_dq.cuh"
#include "attention/mma_gradients.cuh"
#include "attention/mma_tiles.cuh"
#include "attention/results.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int HEAD_COLUMNS = tile_columns(HEAD_DIM), VALUE_COLUMNS = tile_columns(VALUE_DIM);
constexpr float WEIGHT_UNIT = 0x1p-14f;  // no weight is much above 1

struct Shared {
  OperandTile<BLOCK_KV, HEAD_COLUMNS> k;
  OperandTile<BLOCK_KV, VALUE_COLUMNS> v;
  OperandTile<BLOCK_Q, HEAD_COLUMNS> q;
  OperandTile<BLOCK_Q, VALUE_COLUMNS> dout[1 + SPARE];
  OperandTile<BLOCK_Q, BLOCK_KV> weights, dscores;
  float largest[WARPS];  // of each warp's dscores, if they are to be split
  int number;
};
static_assert(sizeof(Shared) + PAIRED * 4 * BLOCK_Q * BLOCK_KV == SHARED_BYTES, "mma_tiles.py must mirror Shared");
extern __shared__ Shared shared_memory[];

// A warp's share of a ROWS x COLUMNS result: as small as can be, and then as square, which takes the fewest loads.
// Its sides are such that it can start at a `SharedTile::Origin`.
template <int ROWS, int COLUMNS> struct Share {
  struct Shape { int slabs, pieces; };
  static constexpr Shape SHAPE = [] {
    Shape best{ROWS / 16, COLUMNS / 16};
    auto cost = [](Shape shape) { return 64 * shape.slabs * shape.pieces + shape.slabs + shape.pieces; };
    for (int slabs = 1; slabs <= ROWS / 16; ++slabs)
      for (int pieces = 1; pieces <= COLUMNS / 16; ++pieces) {
        auto divides = [](int part, int whole) { return whole % part == 0 && (part == whole || 4 % part == 0 || part % 4 == 0); };
        if (divides(slabs, ROWS / 16) && divides(pieces, COLUMNS / 16) && ROWS * COLUMNS <= 256 * slabs * pieces * WARPS && cost({slabs, pieces}) < cost(best)) best = {slabs, pieces};
      }
    return best;
  }();
  static constexpr int SLABS = SHAPE.slabs, WIDTH = 16 * SHAPE.pieces, DOWN = ROWS / 16 / SLABS, SHARES = DOWN * (COLUMNS / WIDTH);

  Slab<WIDTH> slabs[SLABS];

  static INLINE bool exists() { return SHARES == WARPS || threadIdx.x / 32 < SHARES; }
  static INLINE int row() { return threadIdx.x / 32 % DOWN * 16 * SLABS; }
  static INLINE int column() { return threadIdx.x / 32 % SHARES / DOWN * WIDTH; }

  template <class Tile> INLINE void store(Tile& tile, float unit) const {
    if (exists())
      UNROLL for (int s = 0; s < SLABS; ++s) tile.store({u32(row()), u32(column())}, 16 * s, Operand<WIDTH>::of(slabs[s], unit));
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
using Dq = Share<BLOCK_Q, HEAD_COLUMNS>;

// A block's walk: through the tiles of queries, and at each through the heads of the group.
struct Step {
  int i, member;
  bool solid, follows;  // all its queries see all of the block's keys; an earlier block has a share in their dq

  INLINE int head(const Params& p, const Block& block) const { return block.head * p.group + member; }
  INLINE int mark(const Params& p) const { return u32(i) / BLOCK_Q * p.group + member + 1; }

  // On to the next step that has a key to see, if there is one.
  INLINE bool advance(const Params& p, const Block& block, int end) {
    while (true) {
      if (++member == p.group) member = 0, i += BLOCK_Q;
      if (i >= end) return false;
      const KeySpan span = Head::of(p, block.sequence, head(p, block)).keys_for(i, BLOCK_Q);
      solid = span.is_solid(block.first, BLOCK_KV);
      follows = ORDERED && span.end > block.first + BLOCK_KV && block.earlier >= 0;
      if (!MASK || overlaps(span, block.first, BLOCK_KV)) return true;
    }
  }
};

// Leaves each warp's largest element where `unit_of_largest` finds it after a barrier.
INLINE void note_largest(Shared& shared, const Scores& x) {
  float largest = 0;
  if (Scores::exists())
    UNROLL for (const auto& slab : x.slabs)
      UNROLL for (float element : slab.at) largest = max(largest, abs(element));
  shared.largest[threadIdx.x / 32] = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(largest)));
}

INLINE float unit_of_largest(const Shared& shared) {
  float largest = 0;
  UNROLL for (float x : shared.largest) largest = max(largest, x);
  return unit_for(largest);
}

KERNEL __launch_bounds__(THREADS, BLOCKS_PER_SM)
mma_backward(const __grid_constant__ Params p, BlockOrder order, const __grid_constant__ Inputs split_inputs,
             DqSums<HEAD_COLUMNS> dq_sums, Turns turns) {
  const bool publishes = threadIdx.x == THREADS - 1;
  Shared& shared = *shared_memory;
  const Inputs in = split_inputs.or_own(p);
  const int number = turns.number_block(shared.number);
  const Block block = key_block<BLOCK_KV, ORDERED>(p, order, number);
  const Sequence& sequence = block.sequence;
  const Range queries = sequence.queries_for(block.first, BLOCK_KV);

  Share<BLOCK_KV, HEAD_COLUMNS> dk{};
  Share<BLOCK_KV, VALUE_COLUMNS> dv{};
  Step step{queries.begin / BLOCK_Q * BLOCK_Q, -1};
  RowTerms terms[Scores::SLABS];
  auto fetch_q = [&] {
    const int head = step.head(p, block);
    shared.q.fetch<THREADS>(query_rows(sequence, in.q.parts, head, step.i), HEAD_DIM);
    UNROLL for (int s = 0; s < Scores::SLABS; ++s) terms[s] = RowTerms::of(p, sequence, head, step.i + Scores::row() + 16 * s);
  };
  auto fetch_dout = [&](int stage) {
    shared.dout[stage].fetch<THREADS>(query_rows(sequence, in.dout.parts, step.head(p, block), step.i), VALUE_DIM);
  };

  if (queries.begin < queries.end && step.advance(p, block, queries.end)) {
    shared.k.fetch<THREADS>(key_rows(sequence, in.k.parts, block.head, block.first), HEAD_DIM);
    shared.v.fetch<THREADS>(key_rows(sequence, in.v.parts, block.head, block.first), VALUE_DIM);
    fetch_q();
    fetch_dout(0);
    const float k_unit = in.k.key_unit(sequence, block.head, block.first), v_unit = in.v.key_unit(sequence, block.head, block.first);
    int added = 0, stage = 0;
    if (SPARE) wait_for_all_copies();

    for (bool more = true; more; stage ^= SPARE) {
      const Step now = step;
      const Head head = Head::of(p, sequence, now.head(p, block));
      const float q_unit = in.q.query_unit(sequence, head.index, now.i), dout_unit = in.dout.query_unit(sequence, head.index, now.i);
      const auto& dout = shared.dout[stage];
      const int row = Scores::row(), column = Scores::column();
      Scores weights, dscores;
      if (!SPARE) wait_for_all_copies();
      if (PREFETCH == 2 || (PREFETCH == 1 && !now.follows)) {
        auto prefetch = [&](Rows<Half> rows, auto bytes) {
          constexpr int LINES = ceil_div(bytes.value, 128);
          UNROLL for (int n = 0; n < BLOCK_Q * LINES; n += THREADS)
            if (const int r = (n + threadIdx.x) / LINES; r < min(rows.count, BLOCK_Q))
              asm volatile("prefetch.global.L2 [%0];" ::"l"(rows[r] + (n + threadIdx.x) % LINES * 64));
        };
        prefetch(query_rows(sequence, in.q.parts, head.index, now.i + BLOCK_Q), Constant<HEAD_DIM * int(sizeof(Element))>());
        if (!SPARE) prefetch(query_rows(sequence, in.dout.parts, head.index, now.i + BLOCK_Q), Constant<VALUE_DIM * int(sizeof(Element))>());
      }
      if constexpr (PAIRED) {
        const int second = threadIdx.x / 32 % 2;
        Slab<Scores::WIDTH> both[2];
        auto left = (&shared.q + second)->rows(row - 16 * second);
        multiply<ceil_div(HEAD_DIM, 16) * 16>(both, left, (&shared.k + second)->rows(column), second ? dout_unit * v_unit : q_unit * k_unit);
        auto* swap = reinterpret_cast<float4*>(&shared + 1);
        auto &a = weights.slabs[0].at, &b = dscores.slabs[0].at;
        UNROLL for (int e = 0; e < Scores::WIDTH / 2; e += 4) {
          const float *x = both[0].at + e, *y = both[1].at + e;
          swap[e / 4 * THREADS + threadIdx.x] = second ? float4{x[0], x[1], x[2], x[3]} : float4{y[0], y[1], y[2], y[3]};
        }
        asm volatile("bar.sync %0, 64;" ::"r"(1 + threadIdx.x / 64) : "memory");
        UNROLL for (int e = 0; e < Scores::WIDTH / 2; e += 4) {
          const auto got = Vector<float>::load(&swap[e / 4 * THREADS + (threadIdx.x ^ 32)].x);
          UNROLL for (int n = 0; n < 4; ++n) a[e + n] = second ? got.at[n] : both[0].at[e + n], b[e + n] = second ? both[1].at[e + n] : got.at[n];
        }
      } else {
        if (Scores::exists()) multiply<ceil_div(VALUE_DIM, 16) * 16>(dscores.slabs, dout.rows(row), shared.v.rows(column), dout_unit * v_unit);
        if (SPARE) {
          wait_for_all_copies();
          if (PUBLISH_EARLY && publishes && added) turns.publish(number, added);
          more = step.advance(p, block, queries.end);
          if (more) fetch_dout(stage ^ 1);
        }
        if (Scores::exists()) multiply<ceil_div(HEAD_DIM, 16) * 16>(weights.slabs, shared.q.rows(row), shared.k.rows(column), q_unit * k_unit);
      }
      if (Scores::exists()) to_gradients<true>(head, weights.slabs, dscores.slabs, terms, now.i + row, block.first + column, now.solid);
      weights.store(shared.weights, WEIGHT_UNIT);
      float dscores_unit = 1;
      if constexpr (SPLIT) {
        note_largest(shared, dscores);
        __syncthreads();
        dscores_unit = unit_of_largest(shared);
      }
      dscores.store(shared.dscores, dscores_unit);
      __syncthreads();
      if (!PUBLISH_EARLY && publishes && added) turns.publish(number, added);

      if (dv.exists()) add_product<BLOCK_Q>(dv.slabs, shared.weights.columns(dv.row()), dout.columns(dv.column()), WEIGHT_UNIT * dout_unit);
      if (dk.exists()) add_product<BLOCK_Q>(dk.slabs, shared.dscores.columns(dk.row()), shared.q.columns(dk.column()), dscores_unit * q_unit);
      const int peeked = now.follows ? turns.peek(block.earlier) : Turns::FINISHED;
      if (SPARE) wait_for_all_copies();
      else __syncthreads();

      if (!SPARE) more = step.advance(p, block, queries.end);
      if (more) fetch_q();
      if (more && !SPARE) fetch_dout(0);
      if (Dq::exists()) {
        constexpr int WIDTH = Dq::WIDTH % DQ_WIDTH == 0 ? DQ_WIDTH : Dq::WIDTH;
        const int i = now.i + Dq::row();
        UNROLL for (int first = 0; first < Dq::WIDTH; first += WIDTH) {
          Slab<WIDTH> dq[Dq::SLABS];
          multiply<BLOCK_KV>(dq, shared.dscores.rows(Dq::row()), moved_down(shared.k.columns(Dq::column()), first), dscores_unit * k_unit);
          if (first == 0) turns.wait_for(block.earlier, now.mark(p), peeked);
          const i64 first_row = sequence.row_index(p, head.index, i);
          if (ORDERED && !now.follows) dq_sums.add<true>(first_row, sequence.q_len - i, Dq::column() + first, dq);
          else dq_sums.add<false>(first_row, sequence.q_len - i, Dq::column() + first, dq);
        }
      }
      added = now.mark(p);
    }
    __syncthreads();
  }
  if (publishes) turns.publish(number, Turns::FINISHED);
  dk.write(key_results(sequence, p.dk, block.head, block.first), HEAD_DIM, p.scale);
  dv.write(key_results(sequence, p.dv, block.head, block.first), VALUE_DIM, p.keep_scale);
}

// dq from its sums, or zeros where no block has been. A block takes the queries of one step, and a quad one of them.
KERNEL __launch_bounds__(4 * BLOCK_Q) finish_dq(const __grid_constant__ Params p, BlockOrder order, DqSums<HEAD_COLUMNS> dq_sums) {
  const Block block = query_block<BLOCK_Q>(p, order, blockIdx.x);
  const int i = block.first + threadIdx.x / 4;
  if (i >= block.sequence.q_rows) return;
  const KeySpan span = Head{p, block.sequence, block.head}.keys_for(block.first, BLOCK_Q);
  const bool summed = span.begin < span.end && i < block.sequence.q_len;
  const i64 row = block.sequence.row_index(p, block.head, i);
  Element* dq = block.sequence.query_row(p.dq, block.head, i);
  constexpr int WIDTH = Vector<Element>::SIZE, TURNS = ceil_div(HEAD_DIM, 32);
  float sums[TURNS][8] = {};
  auto column = [](int turn) { return 32 * turn + threadIdx.x % 4 * 8; };
  UNROLL for (int turn = 0; turn < TURNS; ++turn)
    if (summed && column(turn) < HEAD_DIM) dq_sums.read(row, column(turn), sums[turn]);
  UNROLL for (int turn = 0; turn < TURNS; ++turn)
    UNROLL for (int first = 0; first < 8; first += WIDTH) {
      Vector<Element> vector;
      UNROLL for (int e = 0; e < WIDTH; ++e) vector.at[e] = narrow<Element>(sums[turn][first + e] * p.scale);
      if (column(turn) + first < HEAD_DIM) vector.store(dq + column(turn) + first);
    }
}
