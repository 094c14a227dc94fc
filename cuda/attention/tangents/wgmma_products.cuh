// The products of fragment_tiles.cuh on wgmma. Each has finished when it returns.
#pragma once

// The terms are added in an order that does not depend on which side the block owns.
template <int DIM, bool OWN_MOVE, bool WALKED_MOVE>
INLINE Scores products(const DualMatrix<ROWS, DIM, OWN_MOVE>& own,
                       const DualMatrix<COLUMNS, DIM, WALKED_MOVE>& walked) {
  const u32 own_rows = warp_index() / 4 * (64 * 128 >> 4);  // as a descriptor counts them
  auto add = [&](Fragment<COLUMNS>& sum, int own_part, int walked_part, int k, bool adds) {
    const wgmma::Descriptor left{wgmma::columns(own.parts[own_part], k).low + own_rows};
    wgmma::step<Element, false>(sum, left, wgmma::columns(walked.parts[walked_part], k), adds);
  };
  Fragment<COLUMNS> values, tangents;
  wgmma::begin();
  UNROLL for (int k = 0; k < in_pieces(DIM) / 16; ++k) {
    add(values, 0, 0, k, k > 0);
    if constexpr (OWN_MOVE && !OWNS_KEYS) add(tangents, 1, 0, k, k > 0);
    if constexpr (WALKED_MOVE) add(tangents, 0, 1, k, k > 0 || (OWN_MOVE && !OWNS_KEYS));
    if constexpr (OWN_MOVE && OWNS_KEYS) add(tangents, 1, 0, k, k > 0 || WALKED_MOVE);
  }
  wgmma::commit();
  if constexpr (OWN_MOVE || WALKED_MOVE) wgmma::finish<0>(values, tangents);
  else wgmma::finish<0>(values), tangents.fill(0);

  Scores scores;
  UNROLL for (int e = 0; e < scores.SIZE; ++e) scores.at[e] = {values.at[e], tangents.at[e]};
  return scores;
}

template <bool FACTORS_MOVE, bool WITH_VALUES = false, int DIM, bool MOVE>
INLINE void add_weighted(Sums<DIM>& tangents, const Scores& factors, const DualMatrix<COLUMNS, DIM, MOVE>& walked,
                         Sums<DIM>* values = nullptr) {
  if constexpr (!FACTORS_MOVE && !WITH_VALUES && !MOVE) return;
  Fragment<COLUMNS> value, tangent;
  factors.split(value, tangent);
  if constexpr (FACTORS_MOVE && SAME<Element, f16>) add_beyond_float16(tangents, tangent, walked.parts[0]);
  auto narrow_value = to_half<Element>(value), narrow_tangent = to_half<Element>(tangent);

  auto add = [&](Sums<DIM>& sum, const HalfFragment<COLUMNS>& left, int part) {
    UNROLL for (int k = 0; k < COLUMNS / 16; ++k)
      wgmma::step<Element, true>(sum, wgmma::columns(left, k), wgmma::rows(walked.parts[part], k), true);
  };
  auto pin_all = [&] {
    wgmma::pin(tangents);
    if constexpr (WITH_VALUES) wgmma::pin(*values);
    if constexpr (WITH_VALUES || MOVE) wgmma::pin(narrow_value);
    if constexpr (FACTORS_MOVE) wgmma::pin(narrow_tangent);
  };
  pin_all(), wgmma::begin();
  if constexpr (WITH_VALUES) add(*values, narrow_value, 0);
  if constexpr (FACTORS_MOVE) add(tangents, narrow_tangent, 0);
  if constexpr (MOVE) add(tangents, narrow_value, 1);
  wgmma::commit(), wgmma::finish<0>(), pin_all();
}
