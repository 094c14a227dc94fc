// The backward pass's weights, rebuilt from logits and lse.
//
// A weight is one exponential of a logit less its row's `weight_shift`. That is too rough where lse is large, in two
// cases. Where the scale is deferred, the shift is lse rounded a second time. With a bias, lse may have absorbed the
// logarithm of the row's sum, which passes/lse_residuals.cu finds again. Such a row is *rebased*: its shift is zero,
// and a branch that other tiles skip takes lse off its logits exactly.
#pragma once
#include "attention/common/score_function.cuh"

constexpr float LARGE_LSE = 1024;  // up to which its rounding moves a weight by less than 1e-4
constexpr bool SCALED_LOGITS = !ScoreFunction::DEFERS_SCALE, HAS_RESIDUALS = ScoreFunction::ADDS_DATA;
constexpr bool MAY_REBASE = HAS_RESIDUALS || !SCALED_LOGITS;

INLINE bool needs_rebase(Wide lse) { return MAY_REBASE && abs(lse) > LARGE_LSE && lse != -INF; }

// The shift is +inf for a row without weights, and minus zero for a rebased one.
INLINE Wide plain_shift(Wide lse) { return lse == -INF ? INF : SCALED_LOGITS ? lse : lse * Wide(LOG2_E); }
INLINE Wide weight_shift(Wide lse) { return needs_rebase(lse) ? -0.f : plain_shift(lse); }
INLINE bool is_rebased(float shift) { return MAY_REBASE && __float_as_uint(shift) == 0x80000000; }

// What a row takes off its logits, before its shift.
struct Rebase {
  Wide lse, residual;

  static INLINE Rebase of(const Params& p, i64 row, bool exists = true) {
    return exists ? Rebase{p.lse[row], HAS_RESIDUALS ? p.lse_residuals[row] : 0} : Rebase{};
  }

  INLINE Wide operator()(const Params& p, Wide logit) const {
    const Wide exponent = (rounded_product(logit, logit_scale(p)) - lse) - residual;
    const Wide rebased = exponent > 0 ? 0 : SCALED_LOGITS ? exponent : exponent * fast_reciprocal(p.scale);
    return needs_rebase(lse) ? rebased : logit;
  }
};

template <int N, bool KEYS_ON_ROWS>
INLINE void rebase(const Head& head, Fragment<N>& logits, FragmentPlace<KEYS_ON_ROWS> place) {
  Sequence sequence = head.sequence;
  int index = head.index, first = place.query(0);
  // Or the address is computed once, and takes registers throughout the main loop.
  asm volatile("" : "+r"(sequence.index), "+r"(index), "+r"(first));
  const i64 first_row = sequence.row_index(head.p, index, first);
  Rebase rebases[2];  // of the lane's two rows, or of two neighbouring columns
  UNROLL for (int e = 0; e < logits.SIZE; ++e) {
    const int further = decltype(place){}.query(e);
    Rebase& own = rebases[KEYS_ON_ROWS ? e % 2 : logits.half_of(e)];
    if (KEYS_ON_ROWS ? logits.half_of(e) == 0 : e == 0 || e == 2)
      own = Rebase::of(head.p, first_row + further, further < sequence.q_len - first);
    logits.at[e] = own(head.p, logits.at[e]);
  }
}

// Kernels round float32 products differently, so a huge logit can come out far above its lse. NaN stays NaN.
INLINE float weight_of(const Params& p, float logit, float shift) {
  float exponent = SCALED_LOGITS ? logit - shift : fmaf(logit, p.scale_log2, -shift);
  if (SAME<Element, float> && exponent > 0) exponent = 0;
  return SCALED_LOGITS ? fast_exp(exponent) : fast_exp2(exponent);
}
INLINE double weight_of(const Params&, double logit, double shift) { return exp(logit - shift); }
