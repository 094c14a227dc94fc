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
  OperandTile<BLOCK_Q, VALUE_COLUMNS> dout;
  OperandTile<BLOCK_Q, BLOCK_KV> weights, dscores;
  float largest[WARPS];  // of each warp's dscores, if they are to be split
  int number;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "mma_tiles.py must mirror Shared");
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
  auto fetch_queries = [&] {
    const int head = step.head(p, block);
    shared.q.fetch<THREADS>(query_rows(sequence, in.q.parts, head, step.i), HEAD_DIM);
    shared.dout.fetch<THREADS>(query_rows(sequence, in.dout.parts, head, step.i), VALUE_DIM);
    UNROLL for (int s = 0; s < Scores::SLABS; ++s) terms[s] = RowTerms::of(p, sequence, head, step.i + Scores::row() + 16 * s);
  };

  if (queries.begin < queries.end && step.advance(p, block, queries.end)) {
    shared.k.fetch<THREADS>(key_rows(sequence, in.k.parts, block.head, block.first), HEAD_DIM);
    shared.v.fetch<THREADS>(key_rows(sequence, in.v.parts, block.head, block.first), VALUE_DIM);
    fetch_queries();
    const float k_unit = in.k.key_unit(sequence, block.head, block.first), v_unit = in.v.key_unit(sequence, block.head, block.first);
    int added = 0;

    for (bool more = true; more;) {
      const Step now = step;
      const Head head = Head::of(p, sequence, now.head(p, block));
      const float q_unit = in.q.query_unit(sequence, head.index, now.i), dout_unit = in.dout.query_unit(sequence, head.index, now.i);
      wait_for_all_copies();

      Scores weights, dscores;
      if (Scores::exists()) {
        const int row = Scores::row(), column = Scores::column();
        multiply<ceil_div(HEAD_DIM, 16) * 16>(weights.slabs, shared.q.rows(row), shared.k.rows(column), q_unit * k_unit);
        multiply<ceil_div(VALUE_DIM, 16) * 16>(dscores.slabs, shared.dout.rows(row), shared.v.rows(column), dout_unit * v_unit);
        to_gradients<true>(head, weights.slabs, dscores.slabs, terms, now.i + row, block.first + column, now.solid);
      }
      weights.store(shared.weights, WEIGHT_UNIT);
      float dscores_unit = 1;
      if constexpr (SPLIT) {
        note_largest(shared, dscores);
        __syncthreads();
        dscores_unit = unit_of_largest(shared);
      }
      dscores.store(shared.dscores, dscores_unit);
      __syncthreads();
      if (publishes && added) turns.publish(number, added);

      if (dv.exists()) add_product<BLOCK_Q>(dv.slabs, shared.weights.columns(dv.row()), shared.dout.columns(dv.column()), WEIGHT_UNIT * dout_unit);
      if (dk.exists()) add_product<BLOCK_Q>(dk.slabs, shared.dscores.columns(dk.row()), shared.q.columns(dk.column()), dscores_unit * q_unit);
      const int peeked = now.follows ? turns.peek(block.earlier) : Turns::FINISHED;
      __syncthreads();

      more = step.advance(p, block, queries.end);
      if (more) fetch_queries();
      if (Dq::exists()) {
        constexpr int WIDTH = Dq::WIDTH % DQ_WIDTH == 0 ? DQ_WIDTH : Dq::WIDTH;
        const int i = now.i + Dq::row();
        UNROLL for (int first = 0; first < Dq::WIDTH; first += WIDTH) {
          Slab<WIDTH> dq[Dq::SLABS];
          multiply<BLOCK_KV>(dq, shared.dscores.rows(Dq::row()), moved_down(shared.k.columns(Dq::column()), first), dscores_unit * k_unit);
          if (first == 0) turns.wait_for(block.earlier, now.mark(p), peeked);
          dq_sums.add(sequence.row_index(p, head.index, i), sequence.q_len - i, Dq::column() + first, dq);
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

// dq from its sums. A warp takes 8 rows.
KERNEL finish_dq(const __grid_constant__ Params p, DqSums<HEAD_COLUMNS> dq_sums) {
  const i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 4, head = row / p.q_len;
  if (head >= i64(PACKED ? 1 : p.batch) * p.heads) return;
  Element* dq = p.dq.row(head / p.heads, head % p.heads, row % p.q_len);
  constexpr int WIDTH = Vector<Element>::SIZE, TURNS = ceil_div(HEAD_DIM, 32);
  float sums[TURNS][8];
  auto column = [](int turn) { return 32 * turn + threadIdx.x % 4 * 8; };
  UNROLL for (int turn = 0; turn < TURNS; ++turn)
    if (column(turn) < HEAD_DIM) dq_sums.read(row, column(turn), sums[turn]);
  UNROLL for (int turn = 0; turn < TURNS; ++turn)
    UNROLL for (int first = 0; first < 8; first += WIDTH) {
      Vector<Element> vector;
      UNROLL for (int e = 0; e < WIDTH; ++e) vector.at[e] = narrow<Element>(sums[turn][first + e] * p.scale);
      if (column(turn) + first < HEAD_DIM) vector.store(dq + column(turn) + first);
    }
}
