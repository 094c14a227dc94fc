// Converts float32 q, k, v and dout to the parts and descales that common/f16x2.cuh describes.
//
// A block takes SCALE_TOKENS tokens of one head of one array, and holds them in registers while it finds their descale.
// Heads wider than 256 do not fit there, and are read twice, in portions. What lies past the lengths is neither read
// nor written.
//
// If one descale cannot serve a tile, that is noted for its head, and the SIMT kernels do the head again. Both passes
// judge q, k and v alike, so that they round the logits alike.
#include "attention/common/blocks.cuh"
#include "attention/common/f16x2.cuh"
#include "attention/common/mask.cuh"

// The rows of a block of keys from the first to the last that any query may see. All threads call it together.
INLINE Range rows_in_sight(const Params& p, const Block& block) {
  if constexpr (!SPANS && !BOUND_LEFT && !BOUND_RIGHT) return {0, SCALE_TOKENS};
  KeySpan seen{p.kv_len, 0};
  if constexpr (SPANS) {
    for (int head = block.head * p.group; head < (block.head + 1) * p.group; ++head)
      for (int i = threadIdx.x * SPAN_ROWS; i < block.sequence.q_len; i += THREADS * SPAN_ROWS) {
        const KeySpan span = visible_keys({p, block.sequence, head}, i, SPAN_ROWS);
        if (span.overlaps(block.first, SCALE_TOKENS)) seen = {min(seen.begin, span.begin), max(seen.end, span.end)};
      }
    seen = {reduce_block<THREADS>(seen.begin, Min()), reduce_block<THREADS>(seen.end, Max())};
  } else {
    seen = visible_keys({p, block.sequence}, 0, block.sequence.q_len);
  }
  return {seen.begin - block.first, seen.end - block.first};
}

// An element far below its tile's largest loses bits. That is harmless in a few of a token's elements, but not in a
// whole token beside an outlier, or in most channels beside one that the other factor cancels.
struct Census {
  static constexpr float FAINT = 0x1p-18f;  // of the largest. Such an element keeps 21 bits
  int faint, clear;                         // zeros are neither

  static INLINE Census of(const Vector<float>& vector, float largest) {
    Census census{};
    UNROLL for (float x : vector.at) census.faint += x != 0 && abs(x) < FAINT * largest, census.clear += x != 0;
    census.clear -= census.faint;
    return census;
  }

  INLINE bool is_zero() const { return faint + clear == 0; }
  INLINE bool has_many_faint() const { return 3 * faint > clear; }
};

// Products of smaller descales would underflow, and larger values could overflow under the softmax's headroom.
constexpr float SMALLEST_TILE = 0x1p-60f, LARGEST_TILE = 0x1p100f;

// By one warp. Each thread of the block has the same 4 channels of all its tokens.
template <int VECTORS> INLINE void note_largest(const float* by_thread, float* by_channels) {
  static_assert(32 % VECTORS == 0);
  float largest = 0;
  UNROLL for (int n = 0; n < THREADS; n += 32) largest = max(largest, by_thread[n + threadIdx.x]);
  largest = reduce_lanes<4>(largest, Max());
  if (threadIdx.x % 4 == 0)  // floats that are not negative compare as their bits do
    atomicMax(reinterpret_cast<int*>(by_channels) + threadIdx.x % VECTORS / 4, __float_as_int(largest));
}

// What becomes of a tile. Rows of dout differ by any amount in ordinary training, and one that is faint has only faint
// effects, so dout is judged by the whole tile and the others token by token.
enum class Role { OPERAND, GRADIENT, JUDGED_ONLY };

// Whether the tile fits f16x2. Rows outside `used` become zeros, so that rubbish in them, as in the unused end of a
// cache, cannot set the descale.
template <int DIM>
INLINE bool convert_tile(Rows<float> from, Rows<Half> parts, Rows<TokenNote> notes, Role role,
                         float* largest_by_channels, Range used = {0, SCALE_TOKENS}) {
  constexpr int VECTORS = part_columns(DIM) / 4, ALL_TURNS = ceil_div(SCALE_TOKENS * VECTORS, THREADS);
  constexpr int PORTIONS = ALL_TURNS <= 16 ? 1 : ceil_div(ALL_TURNS, 8), TURNS = ceil_div(ALL_TURNS, PORTIONS);
  const int rows = min(from.count, SCALE_TOKENS);
  auto each_in = [&](int portion, auto visit) {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const int n = (portion * TURNS + turn) * THREADS + threadIdx.x;
      if (n / VECTORS < rows) visit(turn, n / VECTORS, n % VECTORS * 4);
    }
  };
  Vector<float> values[TURNS];
  auto load = [&](int portion) {
    UNROLL for (Vector<float>& vector : values) vector = {};
    each_in(portion, [&](int turn, int row, int d) {
      if (d < DIM && row >= used.begin && row < used.end) values[turn] = Vector<float>::load(from[row] + d);
    });
  };
  auto each = [&](auto visit) {
    NO_UNROLL for (int portion = 0; portion < PORTIONS; ++portion) {
      if constexpr (PORTIONS > 1) load(portion);
      each_in(portion, visit);
    }
  };

  __shared__ Census tokens[SCALE_TOKENS];
  __shared__ float by_thread[NOTES_CHANNELS ? THREADS : 1];
  if (threadIdx.x < SCALE_TOKENS) tokens[threadIdx.x] = {};
  float largest = 0;
  NO_UNROLL for (int portion = 0; portion < PORTIONS; ++portion) {
    load(portion);
    UNROLL for (const Vector<float>& vector : values)
      UNROLL for (float x : vector.at) largest = larger_finite(largest, x);
  }
  if constexpr (NOTES_CHANNELS) by_thread[threadIdx.x] = largest;
  largest = reduce_block<THREADS>(largest, Max());
  if constexpr (NOTES_CHANNELS)
    if (largest_by_channels && threadIdx.x < 32) note_largest<VECTORS>(by_thread, largest_by_channels);
  const float descale = descale_for(largest), factor = inverse_of(descale);

  bool suspect = false;  // a token that is zero or has many faint elements has a vector that is, or has
  each([&](int turn, int row, int d) {
    const float* x = values[turn].at;
    if (d < DIM && min(min(abs(x[0]), abs(x[1])), min(abs(x[2]), abs(x[3]))) <= Census::FAINT * largest) {
      const Census census = Census::of(values[turn], largest);
      suspect |= census.is_zero() || census.has_many_faint();
    }
    if (role == Role::JUDGED_ONLY) return;
    const auto left = PairOfParts::of(x[0] * factor, x[1] * factor);
    const auto right = PairOfParts::of(x[2] * factor, x[3] * factor);
    UNROLL for (int n = 0; n < PARTS; ++n)
      *reinterpret_cast<uint2*>(parts[row] + n * part_columns(DIM) + d) = {left.part[n], right.part[n]};
  });

  bool is_zero = false, has_zeros = false, loses_bits = false;
  if (__syncthreads_or(suspect)) {
    each([&](int turn, int row, int) {
      const Census census = Census::of(values[turn], largest);
      if (census.faint) atomicAdd(&tokens[row].faint, census.faint);
      if (census.clear) atomicAdd(&tokens[row].clear, census.clear);
    });
    __syncthreads();
    const Census own = threadIdx.x < SCALE_TOKENS ? tokens[threadIdx.x] : Census{};
    is_zero = own.is_zero();
    has_zeros = __syncthreads_or(is_zero && int(threadIdx.x) < rows);
    loses_bits = role == Role::GRADIENT ? reduce_block<THREADS>(own.faint - 7 * own.clear, Sum()) > 0
                                        : own.has_many_faint();
  }
  if (role != Role::JUDGED_ONLY && int(threadIdx.x) < rows)
    *notes[threadIdx.x] = TokenNote::of(descale, is_zero, has_zeros);
  return !loses_bits && (largest == 0 || (largest >= SMALLEST_TILE && largest <= LARGEST_TILE));
}

// Where the tiles of two blocks fit in an SM's registers, one loads while the other converts.
constexpr int BLOCKS_PER_SM = HEAD_DIM <= 128 && VALUE_DIM <= 128 ? 2 : 1;

// The blocks for k come first, then those for v, q and dout. The grid ends after the last array that is wanted.
KERNEL __launch_bounds__(THREADS, BLOCKS_PER_SM)
    to_f16x2(const __grid_constant__ Params p, BlockOrder key_order, BlockOrder query_order,
             const __grid_constant__ F16x2Inputs in) {
  let_next_grid_start();
  const int key_blocks = key_order.tiles * key_order.heads, query_blocks = query_order.tiles * query_order.heads;
  const bool of_keys = blockIdx.x < 2 * key_blocks;
  const int number = of_keys ? blockIdx.x : blockIdx.x - 2 * key_blocks;
  const Block block = of_keys ? key_block<SCALE_TOKENS>(p, key_order, number % key_blocks)
                              : query_block<SCALE_TOKENS>(p, query_order, number % query_blocks);
  HeadNotes& notes = HeadNotes::of(p, block.sequence, of_keys ? block.head : block.head / p.group);
  bool fits;
  if (of_keys) {
    const KvSource kv{p, block.sequence, block.head};
    auto rows = [&](const auto& x) { return key_rows(block.sequence, x, block.head, block.first); };
    const Range used = rows_in_sight(p, block);
    if (number < key_blocks)
      fits = convert_tile<HEAD_DIM>(kv.keys(block.first), rows(in.k.parts), rows(in.k.descales), Role::OPERAND,
                                    notes.largest[1], used);
    else
      fits = convert_tile<VALUE_DIM>(kv.values(block.first), rows(in.v.parts), rows(in.v.descales), Role::OPERAND,
                                     nullptr, used);
  } else {
    auto rows = [&](const auto& x) { return query_rows(block.sequence, x, block.head, block.first); };
    const Role q_role = in.q.parts.data ? Role::OPERAND : Role::JUDGED_ONLY;
    if (number < query_blocks)
      fits = convert_tile<HEAD_DIM>(rows(p.q), rows(in.q.parts), rows(in.q.descales), q_role, notes.largest[0]);
    else
      fits = convert_tile<VALUE_DIM>(rows(p.dout), rows(in.dout.parts), rows(in.dout.descales), Role::GRADIENT,
                                     nullptr);
  }
  if (!fits) atomicOr(&notes.needs_simt, 1), atomicOr(&p.head_notes->needs_simt, 1);
}
