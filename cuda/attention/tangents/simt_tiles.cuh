// The tiles of tiles.cuh without tensor cores. Each product takes its operands through `SimtProducts` for itself.
#pragma once
#include "attention/simt/tiles.cuh"
#include "attention/tangents/query_rows.cuh"

static_assert(THREADS == SIMT_THREADS && COLUMNS == SIMT_COLUMNS);
using Shared = SimtProducts<ROWS>;
extern __shared__ Shared shared_memory[];

struct Scores {
  using Tile = SimtTile<ROWS>;
  static constexpr int OWN_ROWS = Tile::OWN_ROWS, SIZE = 4 * OWN_ROWS, LANES = 16;
  Dual at[SIZE];

  static constexpr int own_row(int e) { return e / 4; }
  static INLINE int row(int r) { return Tile::row(r); }
  static INLINE int column(int e) { return Tile::score_column(e % 4); }

  template <class WalkTile> static INLINE u32 hidden(const Head& head, const WalkTile& tile, int i, int j) {
    u32 bits = 0;
    UNROLL for (int e = 0; e < SIZE; ++e) {
      const int down = row(own_row(e)), across = column(e);
      bits |= !tile.shows(head, i + (OWNS_KEYS ? across : down), j + (OWNS_KEYS ? down : across)) << e;
    }
    return bits;
  }
  static INLINE bool may_skip(u32) { return false; }  // products have barriers
};

template <int DIM> struct Sums : SimtResult<ROWS, DIM> {
  static constexpr int SIZE = SimtResult<ROWS, DIM>::TILES * Scores::SIZE;

  static constexpr int own_row(int n) { return Scores::own_row(n % Scores::SIZE); }
  INLINE Wide& operator[](int n) { return this->tiles[n / Scores::SIZE].at[own_row(n)][n % 4]; }
};

template <int DIM, bool OWN_MOVE, bool WALKED_MOVE>
INLINE Scores products(const DualRows<DIM, OWN_MOVE>& own, const DualRows<DIM, WALKED_MOVE>& walked) {
  Shared& shared = *shared_memory;
  const auto values = shared.scores<DIM>(own.value, walked.value);
  Scores::Tile tangents;
  if constexpr (OWN_MOVE) tangents = shared.scores<DIM>(own.tangent, walked.value);
  if constexpr (WALKED_MOVE) tangents += shared.scores<DIM>(own.value, walked.tangent);
  Scores scores;
  Scores::Tile::each([&](int r, int c) { scores.at[4 * r + c] = {values.at[r][c], tangents.at[r][c]}; });
  return scores;
}

template <bool FACTORS_MOVE, bool WITH_VALUES = false, int DIM, bool MOVE>
INLINE void add_weighted(Sums<DIM>& tangents, const Scores& factors, const DualRows<DIM, MOVE>& walked,
                         Sums<DIM>* values = nullptr) {
  Shared& shared = *shared_memory;
  Scores::Tile value, tangent;
  Scores::Tile::each([&](int r, int c) {
    value.at[r][c] = factors.at[4 * r + c].value, tangent.at[r][c] = factors.at[4 * r + c].tangent;
  });
  if constexpr (WITH_VALUES) shared.add_weighted(*values, value, walked.value);
  if constexpr (FACTORS_MOVE) shared.add_weighted(tangents, tangent, walked.value);
  if constexpr (MOVE) shared.add_weighted(tangents, value, walked.tangent);
}

template <class Own, class Walked, class Visit>
INLINE void with_tile(const Own& own, const Walked& walked, Visit visit) {
  visit(own, walked);
}

template <class Walk, class Own, class RowsOf, class Visit>
INLINE void for_each_tile(const Walk& walk, const Own& own, RowsOf rows_of, Visit visit) {
  for (const auto tile : walk) visit(tile, own, rows_of(tile));
}
