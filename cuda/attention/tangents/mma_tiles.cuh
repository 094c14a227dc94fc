// The tiles of tiles.cuh on mma.sync, with float32 as 3xTF32. A warp owns 16 rows, and its scores stay in registers.
//
// Shared memory has the block's own rows and STAGES tiles of the other side. A step's barrier says that its tile has
// arrived and that the last step is over. With one stage, a second one comes before the next tile is fetched.
//
// A warp has registers for two sums of SLICE columns. Wider results are shared out along the grid's second axis, among
// blocks that each find the same scores.
#pragma once
#include "attention/common/store.cuh"
#include "attention/common/transposed_walk.cuh"
#include "attention/tangents/query_rows.cuh"
#include "core/matrix.cuh"

static_assert(THREADS == 2 * ROWS);
constexpr int in_pieces(int dim) { return ceil_div(dim, 16) * 16; }
constexpr int SLICE = 128;
INLINE int slice_column() { return HEAD_DIM > SLICE || VALUE_DIM > SLICE ? blockIdx.y * SLICE : 0; }

template <int COUNT, int DIM, bool MOVE> struct DualMatrix {
  SharedMatrix<Element, COUNT, in_pieces(DIM)> parts[1 + MOVE];  // the value, and the tangent

  INLINE void fetch(const DualRows<DIM, MOVE>& from) {
    int thread = threadIdx.x;
    asm volatile("" : "+r"(thread));  // or the addresses are computed once, and take registers throughout the main loop
    parts[0].template fetch<THREADS>(from.value, DIM, thread);
    if constexpr (MOVE) parts[1].template fetch<THREADS>(from.tangent, DIM, thread);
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
  RowStatistics all_statistics[COUNT];

  INLINE void fetch(const QueryRows& from) {
    static_assert(sizeof(RowStatistics) == 2 * 16);
    q.fetch(from.q), dout.fetch(from.dout);
    if constexpr (READS_STATISTICS)
      for (int n = threadIdx.x; n < 2 * COUNT; n += THREADS)
        copy_async(shared_address(all_statistics) + 16 * n, reinterpret_cast<uint4*>(from.all_statistics.first) + n,
                   n / 2 < from.all_statistics.count);
  }
  INLINE RowStatistics statistics(int row) const { return all_statistics[row]; }
};

struct Shared {
  Choose<OWNS_KEYS, SharedKeys<ROWS>, SharedQueries<ROWS>> own;
  Choose<OWNS_KEYS, SharedQueries<COLUMNS>, SharedKeys<COLUMNS>> walked[STAGES];
};
extern __shared__ Shared shared_memory[];

INLINE int warp_row() { return threadIdx.x / 32 * 16; }

struct Scores {
  static constexpr int OWN_ROWS = 2, SIZE = Fragment<COLUMNS>::SIZE, LANES = 4;
  Dual at[SIZE];

  static constexpr int own_row(int e) { return Fragment<COLUMNS>::half_of(e); }
  static INLINE int row(int r) { return warp_row() + lane_row_offset() + 8 * r; }
  static INLINE int column(int e) { return lane_column_offset() + Fragment<COLUMNS>::column_of(e); }

  template <class WalkTile> static INLINE u32 hidden(const Head& head, const WalkTile& tile, int i, int j) {
    const int top = (OWNS_KEYS ? j : i) + warp_row();
    if (!is_partial(head, tile, top)) return 0;
    Fragment<COLUMNS> marks{};
    tile.hide(head, marks, FragmentPlace<OWNS_KEYS>::of(top, OWNS_KEYS ? i : j), 1);
    u32 bits = 0;
    UNROLL for (int e = 0; e < SIZE; ++e) bits |= u32(marks.at[e] != 0) << e;
    return bits;
  }
  static INLINE bool may_skip(u32 hidden) { return __all_sync(ALL_LANES, hidden == ~0u >> 32 - SIZE); }

 private:
  static INLINE bool is_partial(const Head&, const KeyTile<COLUMNS>& tile, int) { return tile.is_partial(); }
  static INLINE bool is_partial(const Head& head, const QueryTile<COLUMNS>& tile, int key) {
    const Range unmasked = tile.unmasked_keys(head.p, head.sequence);
    return key < unmasked.begin || key + 16 > unmasked.end;
  }
};

constexpr int slice_width(int dim) { return dim > SLICE ? SLICE : in_pieces(dim); }

template <int DIM> struct Sums : Fragment<slice_width(DIM)> {
  static constexpr int own_row(int n) { return Scores::own_row(n); }
  INLINE Wide& operator[](int n) { return this->at[n]; }

  INLINE void write(Rows<Element> to, Wide factor) const {
    store_rows(to.from_row(warp_row()).from_column(slice_column()), DIM - slice_column(), *this, {factor, factor});
  }
};

// A piece that is loaded once serves both the value and the tangent. The terms are added in an order that does not
// depend on which side the block owns.
template <int DIM, bool OWN_MOVE, bool WALKED_MOVE>
INLINE Scores products(const DualMatrix<ROWS, DIM, OWN_MOVE>& own,
                       const DualMatrix<COLUMNS, DIM, WALKED_MOVE>& walked) {
  constexpr int AT_ONCE = SAME<Element, float> ? 16 : in_pieces(DIM);
  auto over = [&](int first) {
    Fragment<COLUMNS> values{}, tangents{};
    UNROLL for (int step = 0; step < AT_ONCE; step += DEPTH<Element>) {
      const int d = first + step;
      const Piece a = own.parts[0].piece(warp_row(), d), ta = OWN_MOVE ? own.parts[OWN_MOVE].piece(warp_row(), d) : a;
      UNROLL for (int n = 0; n < COLUMNS; n += 16) {
        auto add = [&](auto& sum, const Piece& x, const Piece& y) { add_product<Element, OWNS_KEYS>(sum, n, x, y); };
        const Piece b = walked.parts[0].template piece<true>(n, d);
        add(values, a, b);
        if constexpr (OWN_MOVE && !OWNS_KEYS) add(tangents, ta, b);
        if constexpr (WALKED_MOVE) add(tangents, a, walked.parts[1].template piece<true>(n, d));
        if constexpr (OWN_MOVE && OWNS_KEYS) add(tangents, ta, b);
      }
    }
    Scores scores;
    UNROLL for (int e = 0; e < scores.SIZE; ++e) scores.at[e] = {values.at[e], tangents.at[e]};
    return scores;
  };
  if constexpr (in_pieces(DIM) == AT_ONCE) return over(0);

  // In two levels, so that a large term meets few roundings.
  Scores sum{};
  NO_UNROLL for (int first = 0; first < in_pieces(DIM); first += AT_ONCE) {
    const Scores part = over(first);
    UNROLL for (int e = 0; e < sum.SIZE; ++e) sum.at[e] = sum.at[e] + part.at[e];
  }
  return sum;
}

// A factor's tangent can be beyond float16 where no result is. Those are added here, and become 0. They are counted in
// a unit that makes the least of them float16's least normal number.
template <int DIM, class Matrix>
INLINE void add_beyond_float16(Sums<DIM>& sums, Fragment<COLUMNS>& factors, const Matrix& walked) {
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

template <bool FACTORS_MOVE, bool WITH_VALUES = false, int DIM, bool MOVE>
INLINE void add_weighted(Sums<DIM>& tangents, const Scores& factors, const DualMatrix<COLUMNS, DIM, MOVE>& walked,
                         Sums<DIM>* values = nullptr) {
  Fragment<COLUMNS> value, tangent;
  UNROLL for (int e = 0; e < factors.SIZE; ++e)
    value.at[e] = factors.at[e].value, tangent.at[e] = factors.at[e].tangent;
  if constexpr (FACTORS_MOVE && SAME<Element, f16>) add_beyond_float16(tangents, tangent, walked.parts[0]);
  // Of the walked rows from k on, and 16 columns of the slice from `column` on.
  auto add_pieces = [&](int k, int column, auto* to_values, auto& to_tangents, auto add) {
    const int d = slice_column() + column;
    if (d >= in_pieces(DIM)) return;
    const Piece a = narrowed_piece<Element>(value, k);
    if constexpr (WITH_VALUES || FACTORS_MOVE) {
      const Piece b = walked.parts[0].template transposed_piece<true>(k, d);
      if constexpr (WITH_VALUES) add(*to_values, a, b);
      if constexpr (FACTORS_MOVE) add(to_tangents, narrowed_piece<Element>(tangent, k), b);
    }
    if constexpr (MOVE) add(to_tangents, a, walked.parts[1].template transposed_piece<true>(k, d));
  };
  if constexpr (SAME<Element, float>) {  // tensor cores round their sums towards zero, so each step's is found apart
    UNROLL for (int d = 0; d < slice_width(DIM); d += 16) {
      Fragment<16> step_values{}, step_tangents{};
      UNROLL for (int k = 0; k < COLUMNS; k += DEPTH<float>)
        add_pieces(k, d, &step_values, step_tangents, [](auto& sum, Piece x, Piece y) { chain_3xtf32(sum, x, y); });
      UNROLL for (int e = 0; e < step_tangents.SIZE; ++e) {
        if constexpr (WITH_VALUES) values->at[d / 2 + e] += step_values.at[e];
        tangents.at[d / 2 + e] += step_tangents.at[e];
      }
    }
  } else {
    UNROLL for (int k = 0; k < COLUMNS; k += DEPTH<Element>)
      UNROLL for (int d = 0; d < slice_width(DIM); d += 16)
        add_pieces(k, d, values, tangents, [&](auto& sum, Piece x, Piece y) { add_product<Element>(sum, d, x, y); });
  }
}

template <class Own, class Walked, class Visit>
INLINE void with_tile(const Own& own, const Walked& walked, Visit visit) {
  Shared& shared = *shared_memory;
  __syncthreads();
  shared.own.fetch(own), shared.walked[0].fetch(walked);
  wait_for_all_copies();
  visit(shared.own, shared.walked[0]);
}

template <class Walk, class Own, class RowsOf, class Visit>
INLINE void for_each_tile(const Walk& walk, const Own& own, RowsOf rows_of, Visit visit) {
  if (walk.is_empty()) return;
  Shared& shared = *shared_memory;
  shared.own.fetch(own), shared.walked[0].fetch(rows_of(walk.begin()));
  u32 stage = 0;
  for (const auto tile : walk) {
    const u32 next_stage = (stage + 1) % STAGES;
    auto fetch_next = [&] { if (!tile.is_last()) shared.walked[next_stage].fetch(rows_of(tile.next())); };
    wait_for_all_copies();
    if constexpr (STAGES > 1) fetch_next();
    visit(tile, shared.own, shared.walked[stage]);
    if constexpr (STAGES == 1) __syncthreads(), fetch_next();
    stage = next_stage;
  }
}
