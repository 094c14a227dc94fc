// The tiles of tiles.cuh on tensor cores, for operands as the caller has them.
//
// Shared memory has the block's own rows and STAGES tiles of the other side. A step's barrier says that its tile has
// arrived and that the last step is over. With one stage, a second one comes before the next tile is fetched.
#pragma once
#include "attention/tangents/fragments.cuh"
#include "attention/tangents/query_rows.cuh"
#include "core/matrix.cuh"
#if WGMMA
#include "attention/tangents/panel_matrix.cuh"
template <int COUNT, int DIM> using Matrix = PanelMatrix<COUNT, DIM>;
#else
template <int COUNT, int DIM> using Matrix = SharedMatrix<Element, COUNT, DIM>;
#endif

template <int COUNT, int DIM, bool MOVE> struct DualMatrix {
  Matrix<COUNT, in_pieces(DIM)> parts[1 + MOVE];  // the value, and the tangent

  INLINE void fetch(const DualRows<DIM, MOVE>& from) {
    int thread = fetcher();
    asm volatile("" : "+r"(thread));  // or the addresses are computed once, and take registers throughout the main loop
    parts[0].template fetch<FETCHERS>(from.value, DIM, thread);
    if constexpr (MOVE) parts[1].template fetch<FETCHERS>(from.tangent, DIM, thread);
  }
};

template <int COUNT> struct SharedKeys {
  DualMatrix<COUNT, HEAD_DIM, TK> k;
  DualMatrix<COUNT, VALUE_DIM, TV> v;

  INLINE void fetch(const KeyRows& from) { k.fetch(from.k), v.fetch(from.v); }
};

template <int COUNT, bool WITH_DOUT = READS_DOUT> struct SharedQueries {
  DualMatrix<COUNT, HEAD_DIM, TQ> q;

  INLINE void fetch(const QueryRows& from) { q.fetch(from.q); }
};

template <int COUNT> struct SharedQueries<COUNT, true> {
  DualMatrix<COUNT, HEAD_DIM, TQ> q;
  DualMatrix<COUNT, VALUE_DIM, false> dout;
  SharedStatistics<COUNT> statistics;

  INLINE void fetch(const QueryRows& from) {
    q.fetch(from.q), dout.fetch(from.dout), statistics.fetch(from.statistics);
  }
};

struct Shared {
  Choose<OWNS_KEYS, SharedKeys<ROWS>, SharedQueries<ROWS>> own;
  Choose<OWNS_KEYS, SharedQueries<COLUMNS>, SharedKeys<COLUMNS>> walked[STAGES];
};
extern __shared__ Shared shared_memory[];

// A factor's tangent can be beyond float16 where no result is. Those are added here, and become 0. They are counted in
// a unit that makes the least of them float16's least normal number.
template <int DIM, class Walked>
INLINE void add_beyond_float16(Sums<DIM>& sums, Fragment<COLUMNS>& factors, const Walked& walked) {
  constexpr float LEAST = 0x1p15f, UNIT = 0x1p29f;
  float largest = 0;
  UNROLL for (int e = 0; e < factors.SIZE; ++e) largest = max(largest, abs(factors.at[e]));
  if (!__any_sync(ALL_LANES, largest >= LEAST)) return;

  int first = slice_column();
  asm volatile("" : "+r"(first));  // or what follows from it takes registers throughout the main loop
  UNROLL for (int n = 0; n < sums.SIZE; ++n) sums[n] *= 1 / UNIT;
  UNROLL for (int k = 0; k < COLUMNS; k += 16) {
    Fragment<16> large{};
    UNROLL for (int e = 0; e < large.SIZE; ++e)
      if (float& x = factors.at[k / 2 + e]; abs(x) >= LEAST) large.at[e] = x / UNIT, x = 0;
    const Piece piece = narrowed_piece<f16>(large, 0);
    UNROLL for (int d = 0; d < slice_width(DIM); d += 16)
      if (first + d < in_pieces(DIM))
        add_product<f16>(sums, d, piece, walked.template transposed_piece<true>(k, first + d));
  }
  UNROLL for (int n = 0; n < sums.SIZE; ++n) sums[n] *= UNIT;
}

#if WGMMA
#include "attention/tangents/wgmma_products.cuh"
#else
#include "attention/tangents/mma_products.cuh"
#endif

template <class Own, class Walked, class Visit>
INLINE void with_tile(const Own& own, const Walked& walked, Visit visit) {
  Shared& shared = *shared_memory;
  __syncthreads();
  if (fetches()) shared.own.fetch(own), shared.walked[0].fetch(walked);
  wait_for_tiles();
  visit(shared.own, shared.walked[0]);
}

template <class Walk, class Own, class RowsOf, class Visit>
INLINE void for_each_tile(const Walk& walk, const Own& own, RowsOf rows_of, Visit visit) {
  if (walk.is_empty()) return;
  Shared& shared = *shared_memory;
  if (!WGMMA || threadIdx.x < FETCHERS) shared.own.fetch(own);
  if (fetches()) shared.walked[0].fetch(rows_of(walk.begin()));
  u32 stage = 0;
  for (const auto tile : walk) {
    const u32 next_stage = (stage + 1) % STAGES;
    auto fetch_next = [&] { if (fetches() && !tile.is_last()) shared.walked[next_stage].fetch(rows_of(tile.next())); };
    wait_for_tiles();
    if constexpr (STAGES > 1) fetch_next();
    visit(tile, shared.own, shared.walked[stage]);
    if constexpr (STAGES == 1) __syncthreads(), fetch_next();
    stage = next_stage;
  }
}
