// Splits float32 q, k, v and dout into the parts and units that operands.cuh describes.
//
// A block takes SPLIT_TOKENS tokens of one head of one array, and holds them in registers while it finds their unit.
// What lies past the lengths is neither read nor written.
#include "attention/operands.cuh"

// The rows of a block of keys from the first to the last that any query may see. All threads call it together.
INLINE Range rows_in_sight(const Params& p, const Block& block) {
  if constexpr (!SPANS && !BOUND_LEFT && !BOUND_RIGHT) return {0, SPLIT_TOKENS};
  KeySpan seen{p.kv_len, 0};
  if constexpr (SPANS) {
    for (int head = block.head * p.group; head < (block.head + 1) * p.group; ++head)
      for (int i = threadIdx.x * SPAN_ROWS; i < block.sequence.q_len; i += THREADS * SPAN_ROWS) {
        const KeySpan span = Head{p, block.sequence, head}.keys_for(i, SPAN_ROWS);
        if (overlaps(span, block.first, SPLIT_TOKENS)) seen = {min(seen.begin, span.begin), max(seen.end, span.end)};
      }
    seen = {reduce_block<THREADS>(seen.begin, Min()), reduce_block<THREADS>(seen.end, Max())};
  } else {
    seen = Head{p, block.sequence}.keys_for(0, block.sequence.q_len);
  }
  return {seen.begin - block.first, seen.end - block.first};
}

// Rows outside `used` become zeros, so that rubbish in them, as in the unused end of a cache, cannot set the unit.
template <int DIM>
INLINE void split_tile(Rows<float> from, Rows<Half> parts, Rows<float> units, Range used = {0, SPLIT_TOKENS}) {
  constexpr int VECTORS = part_columns(DIM) / 4, TURNS = ceil_div(SPLIT_TOKENS * VECTORS, THREADS);
  const int rows = min(from.count, SPLIT_TOKENS);
  auto each = [&](auto visit) {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const int n = turn * THREADS + threadIdx.x;
      if (n / VECTORS < rows) visit(turn, n / VECTORS, n % VECTORS * 4);
    }
  };
  Vector<float> values[TURNS] = {};
  each([&](int turn, int row, int d) {
    if (d < DIM && row >= used.begin && row < used.end) values[turn] = Vector<float>::load(from[row] + d);
  });

  float largest = 0;
  UNROLL for (const Vector<float>& vector : values)
    UNROLL for (float x : vector.at) largest = larger_finite(largest, x);
  const float unit = unit_for(reduce_block<THREADS>(largest, Max())), factor = inverse_of(unit);

  if (int(threadIdx.x) < rows) *units[threadIdx.x] = unit;
  each([&](int turn, int row, int d) {
    const float* x = values[turn].at;
    const auto left = PairOfParts::of(x[0] * factor, x[1] * factor);
    const auto right = PairOfParts::of(x[2] * factor, x[3] * factor);
    UNROLL for (int n = 0; n < PARTS; ++n)
      *reinterpret_cast<uint2*>(parts[row] + n * part_columns(DIM) + d) = {left.part[n], right.part[n]};
  });
}

// The blocks for k come first, then those for v, q and dout. The grid ends after the last array that is wanted.
KERNEL __launch_bounds__(THREADS) split(const __grid_constant__ Params p, BlockOrder key_order, BlockOrder query_order,
                                        const __grid_constant__ Inputs in) {
  let_next_grid_start();
  const int key_blocks = key_order.tiles * key_order.heads, query_blocks = query_order.tiles * query_order.heads;
  if (const int number = blockIdx.x - 2 * key_blocks; number < 0) {
    const Block block = key_block<SPLIT_TOKENS>(p, key_order, blockIdx.x % key_blocks);
    auto rows = [&](const auto& x) { return key_rows(block.sequence, x, block.head, block.first); };
    const Range used = rows_in_sight(p, block);
    if (blockIdx.x < key_blocks) split_tile<HEAD_DIM>(rows(p.k), rows(in.k.parts), rows(in.k.units), used);
    else split_tile<VALUE_DIM>(rows(p.v), rows(in.v.parts), rows(in.v.units), used);
  } else {
    const Block block = query_block<SPLIT_TOKENS>(p, query_order, number % query_blocks);
    auto rows = [&](const auto& x) { return query_rows(block.sequence, x, block.head, block.first); };
    if (number < query_blocks) split_tile<HEAD_DIM>(rows(p.q), rows(in.q.parts), rows(in.q.units));
    else split_tile<VALUE_DIM>(rows(p.dout), rows(in.dout.parts), rows(in.dout.units));
  }
}
