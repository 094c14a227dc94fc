// How the blocks of the mma.sync backward pass, which own keys, add up dq between them.
#pragma once
#include "attention/common/tile_walk.cuh"
#include "attention/common/transposed_walk.cuh"
#include "core/fragment.cuh"

using Walk = InterleavedTileWalk<BLOCK_Q, BLOCK_KV>;

// float32 sums for all rows of dq, in the order of `row_index`. Each 8 rows lie together, as lines of
// 8 x 4 that hold what the lanes of a warp have in one register of a fragment.
struct DqAccumulator {
  DQ_ACCUMULATOR_FIELDS

  INLINE float* row(i64 index) const { return data + index / 8 * (8 * DQ_COLUMNS) + index % 8 * 4; }

  // Adds the first `rows` rows of fragments that lie one below the other; or stores them, if they BEGIN their sums.
  template <bool BEGIN, int FRAGMENTS, int N>
  INLINE void add(i64 first_row, int rows, int column, const Fragment<N> (&fragments)[FRAGMENTS]) const {
    float* own = row(first_row + lane_row_offset()) + 8 * column + lane_index() % 4;
    asm("" : "+l"(own));  // or each address is computed afresh
    UNROLL for (int half = 0; half < 2 * FRAGMENTS; ++half) {
      if (lane_row_offset() + 8 * half >= rows) break;
      UNROLL for (int line = 0; line < N / 4; ++line) {
        float* sum = own + half * 8 * DQ_COLUMNS + 32 * line;
        const float x = fragments[half / 2].at[line / 2 * 4 + half % 2 * 2 + line % 2];
        if constexpr (BEGIN) asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(sum), "f"(x) : "memory");
        else asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(sum), "f"(x) : "memory");
      }
    }
  }

  // Columns `column` to `column + 7` of a row.
  INLINE void read(i64 index, int column, float (&to)[8]) const {
    const auto even = Vector<float>::load(row(index) + 8 * column);
    const auto odd = Vector<float>::load(row(index) + 8 * column + 32);
    UNROLL for (int e = 0; e < 8; ++e) to[e] = (e % 2 ? odd : even).at[e / 2];
  }
};

// Makes the sums repeat bit for bit: a block adds to a tile of dq only after the block with the next keys that it
// sees has. Under a causal mask that one is a step ahead from the start.
// All blocks pass the tiles in one order, and each publishes the number of the last that it has added to, its mark. The
// first to reach a tile begins its sums, which unless ORDERED must start as zeros.
//
// Blocks are numbered as they start, wait only for a lower number, and end by publishing the highest mark. So whatever
// else shares the GPU, and whatever the lengths hold, the block that is waited for is running or done.
struct DqSemaphores {
  static constexpr int FINISHED = 0x7fffffff;
  DQ_SEMAPHORES_FIELDS

  // Called by one thread of each block.
  INLINE int number_block() const { return ORDERED ? atomicAdd(counters, 1) : blockIdx.x; }

  // Between all threads' additions and this there must be a barrier.
  INLINE void publish(int block, int mark) const {
    if constexpr (ORDERED)
      asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(counters + 1 + block), "r"(mark) : "memory");
  }

  // Until the block has published `mark`. `seen` is the last mark that this thread has read: each read waits for the L2
  // cache, and a block that is several steps ahead needs only one for all of them.
  INLINE void wait_for(int block, int mark, int& seen) const {
    while (seen < mark) seen = acquired(counters + 1 + block);
  }
};

// A block's turn at one tile of dq, from the tile's `row` on.
struct DqTurn {
  i64 first_row;
  int rows, earlier_block, mark;
  bool waits;  // for another block to add first

  // For the block of that `number`. Those of one head are numbered at even distances.
  static INLINE DqTurn of(const Params& p, const Block& block, int number, const Walk& tile, int row) {
    const int i = tile.first + row;
    const int earlier =
        WALKS_HAVE_HOLES ? number - tile.blocks_to_later_keys * (number - block.earlier) : block.earlier;
    return {block.sequence.row_index(p, tile.head(p, block), i), block.sequence.q_len - i, earlier, tile.number(p),
            ORDERED && tile.sees_later_keys && block.earlier >= 0};
  }

  INLINE void wait(DqSemaphores semaphores, int& seen) const {
    if (WALKS_HAVE_HOLES) seen = 0;  // it may have been another block's mark
    if (waits) semaphores.wait_for(earlier_block, mark, seen);
  }

  template <int FRAGMENTS, int N>
  INLINE void add(DqAccumulator accumulator, int column, const Fragment<N> (&dq)[FRAGMENTS]) const {
    if (ORDERED && !waits) accumulator.add<true>(first_row, rows, column, dq);
    else accumulator.add<false>(first_row, rows, column, dq);
  }
};

// dq from its sums, or zeros where no block has been. A block takes the queries of one step, and a quad one of them.
KERNEL __launch_bounds__(4 * BLOCK_Q)
finish_dq(const __grid_constant__ Params p, BlockOrder order, DqAccumulator dq_accumulator) {
  const Block block = query_block<BLOCK_Q>(p, order, blockIdx.x);
  const int i = block.first + threadIdx.x / 4;
  if (i >= block.sequence.q_rows) return;
  const auto walk = TileWalk<BLOCK_KV>::of({p, block.sequence, block.head}, block.first, BLOCK_Q);
  const bool summed = !walk.is_empty() && i < block.sequence.q_len;
  const i64 row = block.sequence.row_index(p, block.head, i);
  Element* dq = block.sequence.query_row(p.dq, block.head, i);
  constexpr int WIDTH = Vector<Element>::SIZE, TURNS = ceil_div(HEAD_DIM, 32);
  float sums[TURNS][8] = {};
  auto column = [](int turn) { return 32 * turn + threadIdx.x % 4 * 8; };
  UNROLL for (int turn = 0; turn < TURNS; ++turn)
    if (summed && column(turn) < HEAD_DIM) dq_accumulator.read(row, column(turn), sums[turn]);
  UNROLL for (int turn = 0; turn < TURNS; ++turn)
    UNROLL for (int first = 0; first < 8; first += WIDTH) {
      Vector<Element> vector;
      UNROLL for (int e = 0; e < WIDTH; ++e) vector.at[e] = narrow<Element>(sums[turn][first + e] * p.scale);
      if (column(turn) + first < HEAD_DIM) vector.store(dq + column(turn) + first);
    }
}
