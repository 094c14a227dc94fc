// The special-function unit, and the constants that go with it.
#pragma once

constexpr double LOG2_E = 1.4426950408889634, LN_2 = 0.6931471805599453;

constexpr float power_of_two(int n) { return n < 0 ? 1.f / (1 << -n) : 1 << n; }

// Within 2 ulp; results too small to be normal are 0.
INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Relative error 2^-11, which only bfloat16 can afford.
INLINE float rough_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE float fast_exp(float x) { return fast_exp2(x * float(LOG2_E)); }
INLINE double fast_exp(double x) { return exp(x); }
