// Small passes around the main attention kernels.
#include "attention/options.cuh"

// One block for each SPAN_ROWS queries of the mask, which has `heads` and `queries` of its own; a warp takes a row.
// A row's visible keys are solid if they have no gap.
KERNEL __launch_bounds__(THREADS) find_mask_spans(const __grid_constant__ Params p, int heads, int queries) {
  const int blocks = ceil_div(queries, SPAN_ROWS), block = blockIdx.x % blocks, head = blockIdx.x / blocks;
  const i64 step = p.mask.strides[3];
  KeySpan span{p.kv_len, 0, 0, p.kv_len};
  for (int i = block * SPAN_ROWS + threadIdx.x / 32; i < min(queries, (block + 1) * SPAN_ROWS); i += THREADS / 32) {
    const u8* row = p.mask.row(head / heads, head % heads, i);
    int begin = p.kv_len, end = 0, count = 0;
    auto note = [&](int j, bool visible) {
      if (visible) begin = min(begin, j), end = max(end, j + 1), ++count;
    };
    const int in_vectors = step == 1 && u64(row) % 16 == 0 ? p.kv_len / 16 * 16 : 0;
    _Pragma("unroll 4") for (int j = 16 * lane_index(); j < in_vectors; j += 16 * 32) {
      const auto keys = Vector<u8>::load(row + j);
      UNROLL for (int e = 0; e < keys.SIZE; ++e) note(j + e, keys.at[e]);
    }
    _Pragma("unroll 4") for (int j = in_vectors + lane_index(); j < p.kv_len; j += 32) note(j, row[j * step]);
    begin = reduce_lanes(begin, Min()), end = reduce_lanes(end, Max());
    const bool solid = reduce_lanes(count, Sum()) == end - begin;
    span = {min(span.begin, begin), max(span.end, end), max(span.solid_begin, begin),
            min(span.solid_end, solid ? end : 0)};
  }
  span = {reduce_block<THREADS>(span.begin, Min()), reduce_block<THREADS>(span.end, Max()),
          reduce_block<THREADS>(span.solid_begin, Max()), reduce_block<THREADS>(span.solid_end, Min())};
  if (threadIdx.x == 0) p.mask_spans[blockIdx.x] = span;
}

// delta = rowsum(dout * out) - dlse, eight lanes to a row. Rows past the lengths get rubbish that nothing may use.
KERNEL __launch_bounds__(THREADS) find_delta(const __grid_constant__ Params p) {
  wait_for_earlier_grid();
  let_next_grid_start();
  const i64 rows = i64(PACKED ? 1 : p.batch) * p.heads * p.q_len;
  const i64 row = min(i64(blockIdx.x) * (THREADS / 8) + threadIdx.x / 8, rows - 1);
  const i64 head = row / p.q_len;
  const Element* out = p.out.row(head / p.heads, head % p.heads, row % p.q_len);
  const Element* dout = p.dout.row(head / p.heads, head % p.heads, row % p.q_len);
  constexpr int WIDTH = Vector<Element>::SIZE;
  Wide sum = 0;
  _Pragma("unroll 2") for (int d = threadIdx.x % 8 * WIDTH; d < p.value_dim; d += 8 * WIDTH) {
    const auto a = Vector<Element>::load(out + d), b = Vector<Element>::load(dout + d);
    UNROLL for (int e = 0; e < WIDTH; ++e) sum += widen(a.at[e]) * widen(b.at[e]);
  }
  sum = reduce_lanes<8>(sum, Sum());
  if (threadIdx.x % 8 == 0) p.delta[row] = p.dlse ? sum - p.dlse[row] : sum;
}

// A sink's weight in a row is exp(sink - lse) and its value is 0, so its gradient is the sum of -weight * delta.
// One block for each head.
KERNEL __launch_bounds__(THREADS) sum_dsinks(const __grid_constant__ Params p, Wide* dsinks) {
  const int head = blockIdx.x;
  const Wide sink = SINKS ? p.sinks[head] : 0;
  const i64 tokens = PACKED ? clamp(p.cu_seqlens_q[p.batch], 0, p.q_len) : i64(p.batch) * p.q_len;
  double sum = 0;
  for (i64 token = threadIdx.x; token < tokens; token += THREADS) {
    const int batch = token / p.q_len, i = token % p.q_len;
    if (LENGTHS && i >= Sequence::of(p, batch).q_len) continue;
    const i64 row = (i64(batch) * p.heads + head) * p.q_len + i;
    if (p.lse[row] != -INF) sum -= exp(sink - p.lse[row]) * p.delta[row];
  }
  sum = reduce_block<THREADS>(sum, Sum());
  if (threadIdx.x == 0) dsinks[head] = sum;
}
