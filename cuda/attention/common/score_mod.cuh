// The caller's `score_mod`. The host generates its fields, which are the function's numbers and the arrays that it
// reads, and its statements (attention/common/score_mod.py).
#pragma once

// The library's `sin` and `cos` have a slow path that takes local memory, and would be inlined once for each score.
INLINE Wide half_turns(Wide angle) {
  const double turns = angle * 0.15915494309189535;
  return 2 * (turns - rint(turns));
}
INLINE Wide compact_sin(Wide angle) { return sinpi(half_turns(angle)); }
INLINE Wide compact_cos(Wide angle) { return cospi(half_turns(angle)); }

// Python's `//` and `%`, and 0 for a divisor of 0. The `reciprocal` is a multiplier and a shift for its magnitude.
// Below zero, floor(x / d) is ~(~x / d). A negative divisor turns x into -x, which is ~(x - 1).
INLINE int floordiv_by(int x, int divisor, const u32 (&reciprocal)[2]) {
  const int negative = divisor >> 31;
  const u32 flip = x < -negative ? ~0u : 0, magnitude = (u32(x) + negative) ^ flip;
  return u32(u64(magnitude) * reciprocal[0] >> reciprocal[1]) ^ (divisor ? flip ^ negative : 0);
}
INLINE int mod_by(int x, int divisor, const u32 (&reciprocal)[2]) {
  return divisor ? x - u32(floordiv_by(x, divisor, reciprocal)) * divisor : 0;
}

struct ScoreMod {
  SCORE_MOD_FIELDS

  struct Result { Wide logit, derivative; };

  // What a load has read, and the derivative of the logit by that. It moves as a slope does in `Motion`.
  struct Load {
    int offset;
    Wide derivative, curvature, drift;
  };

  INLINE Result operator()(Wide score, int b, int h, int i, int j) const { SCORE_MOD_RESULT }

#ifdef SCORE_MOD_LOAD
  INLINE Load load(Wide score, int b, int h, int i, int j) const { SCORE_MOD_LOAD }
#endif

#ifdef SCORE_MOD_TERMS
  // The same without motion, for each of the loads that a module sums, and the words of its array's `ExactSums`.
  struct Term {
    int offset;
    Wide derivative;
    u64* sums;
  };
  template <int LOAD> INLINE Term term(Wide score, int b, int h, int i, int j) const { SCORE_MOD_TERMS }
  template <int LOAD> INLINE u64* exact_sums() const { return term<LOAD>(0, 0, 0, 0, 0).sums; }
#endif

#ifdef SCORE_MOD_MOTION
  // The logit, its two derivatives by the score, and what the tangents of the arrays add to it and to the first.
  struct Motion { Wide logit, slope, curvature, drift, slope_drift; };
  INLINE Motion motion(Wide score, int b, int h, int i, int j) const { SCORE_MOD_MOTION }
#endif
};
