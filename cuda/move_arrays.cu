// The first and last step of a plan on MLX's arrays: clears workspaces, and copies operands and results.
#include "core/operands.cuh"

using namespace wrapper;

struct Move { MOVE_FIELDS };
struct RowsMove { ROWS_MOVE_FIELDS };
struct Moves { MOVES_FIELDS };

using Bytes = Vector<u8>;

template <class Visit> INLINE void for_each_index(i64 count, Visit visit) {
  const i64 first = i64(blockIdx.x) * THREADS + threadIdx.x;
  NO_UNROLL for (i64 index = first; index < count; index += i64(gridDim.x) * THREADS) visit(index);
}

template <class Read> INLINE void fill(u8* to, i64 vectors, Read read) {
  for_each_index(vectors, [&](i64 index) { read(16 * index).store(to + 16 * index); });
}

INLINE void clear(const Move& move) {
  fill(move.to, ceil_div(move.bytes, 16ll), [](i64) { return Bytes{}; });
}

template <bool ALIGNED> INLINE void copy(const Move& move) {
  const i64 whole = move.bytes / 16 * 16;
  fill(move.to, whole / 16, [&](i64 at) {
    if constexpr (ALIGNED) return Bytes::load(move.from + at);
    Bytes vector;
    UNROLL for (int n = 0; n < 16; ++n) vector.at[n] = move.from[at + n];
    return vector;
  });
  for_each_index(move.bytes - whole, [&](i64 n) { move.to[whole + n] = move.from[whole + n]; });
}

INLINE void copy_unless_it_fits(const RowsMove& move) {
  const int shift = move.element_shift;
  const i64 dense[3] = {move.dense[0], move.dense[1], move.dense[2]};
  if (Rows::of(move.from, move.strides, move.to, dense, 1 << shift).data == move.from) return;
  fill(move.to, move.bytes / 16, [&](i64 at) {
    i64 column = at >> shift, start = 0;
    UNROLL for (int axis = 0; axis < 3; ++axis)
      if (dense[axis]) start += column / dense[axis] * move.strides[axis], column %= dense[axis];
    Bytes vector;
    UNROLL for (int n = 0; n < 16; ++n)
      vector.at[n] = move.from[((start + (column + (n >> shift)) * move.strides[3]) << shift) + (n & (1 << shift) - 1)];
    return vector;
  });
}

// MLX copies and hashes a kernel's code at each launch, so `act` is not repeated. An index would need local memory.
template <int COUNT, class Item, class Act> INLINE void for_each(const Item* items, Act act) {
  if constexpr (COUNT > 0)
    NO_UNROLL for (int n = 0; n < COUNT; ++n) {
      Item item = items[0];
      UNROLL for (int other = 1; other < COUNT; ++other)
        if (other == n) item = items[other];
      act(item);
    }
}

KERNEL __launch_bounds__(THREADS) move_arrays(const Moves moves) {
  for_each<WORKSPACES>(moves.workspaces, [](const Move& move) { clear(move); });
  for_each<DENSE>(moves.dense, [](const Move& move) {
    if (!is_aligned_operand(move.from)) copy<false>(move);
  });
  for_each<ROWS>(moves.rows, [](const RowsMove& move) { copy_unless_it_fits(move); });
  for_each<RESULTS>(moves.results, [](const Move& move) { copy<true>(move); });
}
