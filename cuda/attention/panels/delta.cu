// delta in 3xTF32, by the very product that backward.cu uses for dout·v: passes/delta.cuh has the reason.
//
// A block takes 16 rows of dout and of out, wherever they lie in the batch, and keeps the diagonal of their product.
#include "attention/panels/exchange.cuh"

static_assert(IN_TF32 && OWN_ROWS == STEP);

struct Shared {
  WarpPanels<VALUE_DIM> panels[WARPS];
  Exchange exchange;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must mirror Shared");
extern __shared__ Shared shared_memory[];

// Whether a row, by its first elements, is so small that its low parts would be subnormal and lose bits.
INLINE bool is_tiny(const float* row) {
  const auto first = Vector<float>::load(row);
  float largest = 0;
  UNROLL for (const float x : first.at) largest = max(largest, abs(x));
  return largest > 0 && largest < 0x1p-100f;
}

INLINE float plain_product(const float* out, const float* dout) {
  float sum = 0;
  NO_UNROLL for (int first = 0; first < VALUE_DIM; first += 16) {
    float part = 0;
    NO_UNROLL for (int d = first; d < min(first + 16, VALUE_DIM); ++d) part = fmaf(out[d], dout[d], part);
    sum += part;
  }
  return sum;
}

KERNEL __launch_bounds__(THREADS) match_delta(const __grid_constant__ Params p) {
  Shared& shared = *shared_memory;
  const u32 first = blockIdx.x * STEP, rows = (PACKED ? 1 : p.batch) * p.heads * p.q_len - first;
  auto rows_of = [&](const Strided<float>& x) {
    return [&](u32 row) {
      const u32 head = (first + row) / p.q_len;
      return x.row(head / p.heads, head % p.heads, (first + row) % p.q_len);
    };
  };
  OwnPanel<VALUE_DIM> dout{shared.panels[warp_index()]};
  dout.load([&](auto& to, int) { to.fetch(rows_of(p.dout), rows); });
  dout.shared.passing().fetch(rows_of(p.out), rows);
  commit_copies();
  wait_for_panel<0>();
  dout.multiply_passing(shared.exchange, [] {});
  __syncthreads();

  const Pair pair = Pair::of(0);
  const u32 row = pair.row(), e = row - pair.column(0);
  if (!Pair::exists() || e > 1 || row >= rows) return;
  float products[2];
  shared.exchange.add_terms(pair, products);
  const float* out = rows_of(p.out)(row);
  const float product = is_tiny(out) ? plain_product(out, rows_of(p.dout)(row)) : e ? products[1] : products[0];
  p.delta[first + row] = product - (p.dlse ? p.dlse[first + row] : 0);
}
