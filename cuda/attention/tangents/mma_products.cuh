// The products of fragment_tiles.cuh on mma.sync, with float32 as 3xTF32.
#pragma once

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

template <bool FACTORS_MOVE, bool WITH_VALUES = false, int DIM, bool MOVE>
INLINE void add_weighted(Sums<DIM>& tangents, const Scores& factors, const DualMatrix<COLUMNS, DIM, MOVE>& walked,
                         Sums<DIM>* values = nullptr) {
  Fragment<COLUMNS> value, tangent;
  factors.split(value, tangent);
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
