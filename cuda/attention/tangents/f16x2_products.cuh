// The products of f16x2_tiles.cuh. Each has finished when it returns.
#pragma once

// A dual product is three plain ones, which have descales of their own, and so are summed apart. The terms are
// added in an order that does not depend on which side the block owns.
template <int DIM, bool OWN_MOVE, bool WALKED_MOVE>
INLINE Scores products(const DualMatrix<ROWS, DIM, OWN_MOVE>& own,
                       const DualMatrix<COLUMNS, DIM, WALKED_MOVE>& walked) {
  constexpr int STEPS = ceil_div(DIM, 16);
  const u32 own_rows = warp_index() / 4 * (64 * 128 >> 4);  // as a descriptor counts them
  const ChannelOrder order{from_first_lane(own.order.steps)};
  Fragment<(1 + WALKED_MOVE) * COLUMNS> of_value;  // with the walked values, and then with their tangents
  Fragment<COLUMNS> of_tangent;
  auto add = [&](int own_part, int walked_part, int k, bool adds) {
    auto left = [&](const auto& operand) { return wgmma::Descriptor{operand.columns(own_part, k).low + own_rows}; };
    const auto right = walked.value.columns(walked_part, k);
    wgmma::step<Half, false>(of_value, left(own.value), right, adds);
    if constexpr (OWN_MOVE) wgmma::step<Half, false>(of_tangent, left(own.tangent), right, adds);
  };
  wgmma::begin();  // the low parts come first, as in `start_f16x2_product`
  UNROLL for (int k = 0; k < STEPS; ++k) add(!OWNS_KEYS, OWNS_KEYS, k, k > 0);
  UNROLL for (int k = 0; k < STEPS; ++k) add(OWNS_KEYS, !OWNS_KEYS, k, true);
  UNROLL for (int n = 0; n < STEPS; ++n) add(0, 0, order(n), true);
  wgmma::commit(), wgmma::finish<0>(of_value);
  if constexpr (OWN_MOVE) wgmma::pin(of_tangent);

  auto descaled = [](float sum, const auto& left, const auto& right) {
    return rounded_product(sum, left.descale() * right.descale());
  };
  Scores scores;
  UNROLL for (int e = 0; e < scores.SIZE; ++e) {
    scores.at[e] = {descaled(of_value.at[e], own.value, walked.value), 0};
    float& tangent = scores.at[e].tangent;
    if constexpr (WALKED_MOVE) tangent = descaled(of_value.at[scores.SIZE + e], own.value, walked.tangent);
    if constexpr (OWN_MOVE) {
      const float descale = own.tangent.descale() * walked.value.descale();
      tangent = WALKED_MOVE ? fma(of_tangent.at[e], descale, tangent) : rounded_product(of_tangent.at[e], descale);
    }
  }
  return scores;
}

// The left operand of a product with walked rows. Each of its own rows has a descale.
struct Factors {
  static constexpr int WIDTH = READS_DOUT ? 64 : 128;  // of a product, for which the backward kernels have less room
  Operand<COLUMNS> parts;
  float descales[2];

  // A walked row of zeros adds nothing, so its factor has no say in the descale: it may dwarf all that do add.
  template <class Walked> static INLINE Factors of(Fragment<COLUMNS> factors, const Walked& walked) {
    if (walked.notes->is_near_zeros()) {
      UNROLL for (int e = 0; e < factors.SIZE; ++e)
        if (walked.notes[Scores::column(e)].is_zero()) factors.at[e] = 0;
    }
    float descales[2];
    find_row_descales(descales, factors);
    return {Operand<COLUMNS>::of(factors, descales), {descales[0], descales[1]}};
  }

  // WIDTH columns at a time. Tensor cores round their sums towards zero, so each step's is found apart.
  template <int COLUMN = 0, int N, class Walked> INLINE void add_times(Fragment<N>& sums, const Walked& walked) {
    Fragment<(N - COLUMN < WIDTH ? N - COLUMN : WIDTH)> product;
    auto pin_parts = [&] { wgmma::pin(parts.part[0]), wgmma::pin(parts.part[1]); };
    pin_parts();
    start_f16x2_product<COLUMNS, true>(
        product, [&](int part, int k) { return wgmma::columns(parts.part[part], k); },
        [&](int part, int k) { return walked.rows_from(COLUMN, part, k); });
    wgmma::finish<0>(product), pin_parts();
    UNROLL for (int e = 0; e < product.SIZE; ++e)
      sums.at[COLUMN / 2 + e] += product.at[e] * (descales[product.half_of(e)] * walked.descale());
    if constexpr (COLUMN + WIDTH < N) add_times<COLUMN + WIDTH>(sums, walked);
  }
};

template <bool FACTORS_MOVE, bool WITH_VALUES = false, int DIM, bool MOVE>
INLINE void add_weighted(Sums<DIM>& tangents, const Scores& factors, const DualMatrix<COLUMNS, DIM, MOVE>& walked,
                         Sums<DIM>* values = nullptr) {
  Fragment<COLUMNS> value, tangent;
  factors.split(value, tangent);
  if constexpr (FACTORS_MOVE) Factors::of(tangent, walked.value).add_times(tangents, walked.value);
  if constexpr (WITH_VALUES) {
    Factors left = Factors::of(value, walked.value);
    left.add_times(*values, walked.value);
    if constexpr (MOVE) {
      if (walked.value.notes->is_near_zeros() || walked.tangent.notes->is_near_zeros())
        left = Factors::of(value, walked.tangent);
      left.add_times(tangents, walked.tangent);
    }
  } else if constexpr (MOVE) {
    Factors::of(value, walked.tangent).add_times(tangents, walked.tangent);
  }
}
