// Before a main kernel: the keys that each SPAN_ROWS queries see through the mask or the bias, for the tile walk.
#pragma once
#include "attention/common/sequence.cuh"
#include "core/threads.cuh"

// Calls `note(j, element)` for a row's keys in `keys`. SHARERS threads share them out.
template <int SHARERS = 32, class T, class Note> INLINE void scan_row(const T* row, i64 step, Range keys, Note note) {
  constexpr int WIDTH = Vector<T>::SIZE;
  const int own = threadIdx.x % SHARERS, to_boundary = -u64(row + keys.begin) % 16 / sizeof(T);
  const int begin = step == 1 ? min(keys.begin + to_boundary, keys.end) : keys.begin;
  const int end = step == 1 ? begin + (keys.end - begin & -WIDTH) : begin;  // of those that come in vectors
  if (keys.begin + own < begin) note(keys.begin + own, row[keys.begin + own]);
  _Pragma("unroll 4") for (int j = begin + WIDTH * own; j < end; j += WIDTH * SHARERS) {
    const auto vector = Vector<T>::load(row + j);
    UNROLL for (int e = 0; e < WIDTH; ++e) note(j + e, vector.at[e]);
  }
  _Pragma("unroll 4") for (int j = end + own; j < keys.end; j += SHARERS) note(j, row[j * step]);
}

// The span of one row of a mask. Its visible keys count as unmasked if they have no gap.
template <int SHARERS> INLINE KeySpan span_of_row(const Params& p, const u8* row) {
  int begin = p.kv_len, end = 0, count = 0;
  scan_row<SHARERS>(row, p.mask.strides[3], {0, p.kv_len}, [&](int j, bool visible) {
    if (visible) begin = min(begin, j), end = max(end, j + 1), ++count;
  });
  auto reduce = [](int x, auto combine) {
    return SHARERS == 32 ? reduce_lanes(x, combine) : reduce_block<THREADS>(x, combine);
  };
  begin = reduce(begin, Min()), end = reduce(end, Max());
  return {begin, end, begin, reduce(count, Sum()) == end - begin ? end : 0};
}

// One block for each SPAN_ROWS queries of the mask, which has `heads` and `queries` of its own. A warp takes a row, and
// the whole block an only row.
KERNEL __launch_bounds__(THREADS) find_mask_spans(const __grid_constant__ Params p, int heads, int queries) {
  let_next_grid_start();
  const int blocks = ceil_div(queries, SPAN_ROWS), block = blockIdx.x % blocks, head = blockIdx.x / blocks;
  auto row = [&](int i) { return p.mask.row(head / heads, head % heads, i); };
  KeySpan span{p.kv_len, 0, 0, p.kv_len};
  if (queries == 1) {
    span = span_of_row<THREADS>(p, row(0));
  } else {
    for (int i = block * SPAN_ROWS + threadIdx.x / 32; i < min(queries, (block + 1) * SPAN_ROWS); i += THREADS / 32)
      span = span.joined(span_of_row<32>(p, row(i)));
    span = {reduce_block<THREADS>(span.begin, Min()), reduce_block<THREADS>(span.end, Max()),
            reduce_block<THREADS>(span.unmasked_begin, Max()), reduce_block<THREADS>(span.unmasked_end, Min())};
  }
  if (threadIdx.x == 0) p.mask_spans[blockIdx.x] = span;
}

// The same for the keys at which the bias is not -inf. All count as unmasked, because adding the bias hides the others.
// A sample of one row comes first, and only what lies outside its visible keys is read: of a dense bias, nothing.
KERNEL __launch_bounds__(THREADS) find_bias_spans(const __grid_constant__ Params p, int heads, int queries) {
  if (!BIAS_SPANS) return;  // other calls need not wait for it to compile
  let_next_grid_start();
  const int blocks = ceil_div(queries, SPAN_ROWS), first = blockIdx.x % blocks * SPAN_ROWS, head = blockIdx.x / blocks;
  const i64 step = p.bias.strides[3];
  auto row = [&](int i) { return p.bias.row(head / heads, head % heads, i); };
  Range seen{p.kv_len, 0};
  auto note = [&](int j, BiasElement x) {
    if (widen(x) != -INF) seen = {min(seen.begin, j), max(seen.end, j + 1)};
  };
  const int sample = i64(p.kv_len - 1) * lane_index() / 31;
  note(sample, row(first)[sample * step]);
  const Range known{reduce_lanes(seen.begin, Min()), reduce_lanes(seen.end, Max())};
  if (known.begin > 0 || known.end < p.kv_len) {
    for (int i = first + threadIdx.x / 32; i < min(queries, first + SPAN_ROWS); i += THREADS / 32) {
      scan_row(row(i), step, {0, known.begin}, note);
      scan_row(row(i), step, {max(known.begin, known.end), p.kv_len}, note);
    }
    seen = {reduce_block<THREADS>(seen.begin, Min()), reduce_block<THREADS>(seen.end, Max())};
  } else {
    seen = known;
  }
  if (threadIdx.x == 0) p.mask_spans[blockIdx.x] = {seen.begin, seen.end, 0, p.kv_len};
}
