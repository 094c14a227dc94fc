// Before a backward kernel: delta, the weighted mean of dout·v in each row, and from it the gradient of the sinks.
#pragma once
#include "attention/common/backward_weights.cuh"
#include "attention/common/head_notes.cuh"
#include "core/mma.cuh"

// Where one key has all of a row's weight, out is its value, and the gradient of its score is dout·v - dout·out. That
// is zero only if both products are rounded alike, so there is a way to find dout·out for each way to find dout·v.
// DELTA_LANES lanes share a row, and the result says whether this one has the sum.

// 16-bit elements on tensor cores, 16 columns at a time: the diagonal of the product of the warp's 8 rows.
template <class T> requires(DELTA_LANES == 4) INLINE bool dot(const T* out, const T* dout, int columns, Wide& sum) {
  float products[4] = {};
#if ARCH < 80  // whose steps are of 8 columns, so each must be where the main kernel has it
  for (int d = lane_column_offset(); d < ceil_div(columns, 16) * 16; d += 16) {
    auto pair = [&](const T* row, int at) { return at < columns ? *reinterpret_cast<const u32*>(row + at) : 0; };
    const u32 left[4] = {pair(dout, d), 0, pair(dout, d + 8), 0};
    mma<T>(products, left, pair(out, d), pair(out, d + 8));
  }
#else
  const bool later = lane_index() & 2;  // its vector is among the second 16 columns
  auto in_halves = [&](uint4 x) {
    const u32 low = __shfl_xor_sync(ALL_LANES, later ? x.x : x.z, 2);
    const u32 high = __shfl_xor_sync(ALL_LANES, later ? x.y : x.w, 2);
    return later ? uint4{low, high, x.z, x.w} : uint4{x.x, x.y, low, high};
  };
  constexpr int AT_ONCE = 4;  // vectors of each row. No load would start before the shuffles in front of it
  for (int first = 0; first < columns; first += 32 * AT_ONCE) {
    uint4 douts[AT_ONCE] = {}, outs[AT_ONCE] = {};
    UNROLL for (int n = 0; n < AT_ONCE; ++n)
      if (const int d = first + 32 * n + lane_index() % 4 * 8; d < columns)
        douts[n] = *reinterpret_cast<const uint4*>(dout + d), outs[n] = *reinterpret_cast<const uint4*>(out + d);
    UNROLL for (int n = 0; n < AT_ONCE; ++n) {
      if (first + 32 * n >= columns) break;
      const uint4 a = in_halves(douts[n]), b = in_halves(outs[n]);
      const u32 left[2][4] = {{a.x, 0, a.y, 0}, {a.z, 0, a.w, 0}};
      mma<T>(products, left[0], b.x, b.y);
      mma<T>(products, left[1], b.z, b.w);
    }
  }
#endif
  sum = diagonal_of(products);
  return holds_diagonal();
}

// The terms of one of LANES lanes. A single lane adds as `SimtProducts` does.
template <int LANES, class T> INLINE Wide sum_of_lane(const T* out, const T* dout, int columns) {
  constexpr int WIDTH = Vector<T>::SIZE;
  Wide sum = 0;
  for (int first = 0; first < columns; first += 64) {
    Wide part = 0;
    _Pragma("unroll 2") for (int d = first + threadIdx.x % LANES * WIDTH; d < min(first + 64, columns);
                             d += LANES * WIDTH) {
      const auto a = Vector<T>::load(out + d), b = Vector<T>::load(dout + d);
      UNROLL for (int e = 0; e < WIDTH; ++e) part += widen(a.at[e]) * widen(b.at[e]);
    }
    sum += part;
  }
  return sum;
}

// f16x2 has no exact match, and eight lanes come nearest to the truth.
template <class T> requires(DELTA_LANES != 4) INLINE bool dot(const T* out, const T* dout, int columns, Wide& sum) {
  sum = reduce_lanes<DELTA_LANES>(sum_of_lane<DELTA_LANES>(out, dout, columns), Sum());
  return threadIdx.x % DELTA_LANES == 0;
}

// Whether the pass to f16x2 has left this row's head to the SIMT kernels. `head` counts through the batch.
INLINE bool is_left_to_simt(const Params& p, i64 head, int token) {
  if (DELTA_LANES != 8 || !p.head_notes || !p.head_notes->needs_simt) return false;
  const int index = PACKED ? last_sequence_up_to(p, token, [&](int b) { return p.cu_seqlens_q[b]; }) : head / p.heads;
  return HeadNotes::of(p, {index}, head % p.heads / p.group).needs_simt;
}

// delta = rowsum(dout * out) - dlse. Rows past the lengths get rubbish that nothing may use.
KERNEL __launch_bounds__(THREADS) find_delta(const __grid_constant__ Params p) {
  wait_for_earlier_grid();
  let_next_grid_start();
  // Clearing the main kernels' counters here spares a memset.
  if (p.tile_counters && blockIdx.x == 0 && threadIdx.x < TILE_COUNTERS) p.tile_counters[threadIdx.x] = 0;
  const i64 rows = i64(PACKED ? 1 : p.batch) * p.heads * p.q_len;
  const i64 row = min(i64(blockIdx.x) * (THREADS / DELTA_LANES) + threadIdx.x / DELTA_LANES, rows - 1);
  const i64 head = row / p.q_len;
  const Element* out = p.out.row(head / p.heads, head % p.heads, row % p.q_len);
  const Element* dout = p.dout.row(head / p.heads, head % p.heads, row % p.q_len);
  Wide sum;
  if (!dot(out, dout, p.value_dim, sum)) return;
  if (is_left_to_simt(p, head, row % p.q_len)) sum = sum_of_lane<1>(out, dout, p.value_dim);
  p.delta[row] = p.dlse ? sum - p.dlse[row] : sum;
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
    if (p.lse[row] != -INF) sum -= exp((sink - p.lse[row]) - (HAS_RESIDUALS ? p.lse_residuals[row] : 0)) * p.delta[row];
  }
  sum = reduce_block<THREADS>(sum, Sum());
  if (threadIdx.x == 0) dsinks[head] = sum;
}
