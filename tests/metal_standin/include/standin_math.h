// Metal's math functions. There is one overload per type, as in Metal, so `max(int, uint)` is ambiguous here too,
// and none takes bfloat.
#pragma once

#define M_LOG2E_F 1.44269504088896340736f
#define M_LN2_F 0.69314718055994530942f
#define M_PI_F 3.14159265358979323846f

#define STANDIN_UNARY(NAME, VALUE)                                   \
  inline float NAME(float x) { return VALUE; }                       \
  inline half NAME(half x) { return half(NAME(float(x))); }          \
  inline float2 NAME(float2 x) { return {NAME(x.x), NAME(x.y)}; }    \
  inline float4 NAME(float4 x) { return {NAME(x.x), NAME(x.y), NAME(x.z), NAME(x.w)}; }

#define STANDIN_BINARY(NAME, VALUE)                                                   \
  inline float NAME(float x, float y) { return VALUE; }                               \
  inline half NAME(half x, half y) { return half(NAME(float(x), float(y))); }         \
  inline float2 NAME(float2 x, float2 y) { return {NAME(x.x, y.x), NAME(x.y, y.y)}; } \
  inline float4 NAME(float4 x, float4 y) { return {NAME(x.x, y.x), NAME(x.y, y.y), NAME(x.z, y.z), NAME(x.w, y.w)}; }

#define STANDIN_FAST_OR_PRECISE                  \
  STANDIN_UNARY(exp, __builtin_expf(x))          \
  STANDIN_UNARY(exp2, __builtin_exp2f(x))        \
  STANDIN_UNARY(log, __builtin_logf(x))          \
  STANDIN_UNARY(log2, __builtin_log2f(x))        \
  STANDIN_UNARY(sqrt, __builtin_sqrtf(x))        \
  STANDIN_UNARY(rsqrt, 1 / __builtin_sqrtf(x))   \
  STANDIN_UNARY(floor, __builtin_floorf(x))      \
  STANDIN_UNARY(rint, __builtin_rintf(x))        \
  STANDIN_UNARY(fabs, __builtin_fabsf(x))        \
  STANDIN_UNARY(abs, __builtin_fabsf(x))         \
  STANDIN_BINARY(max, __builtin_fmaxf(x, y))     \
  STANDIN_BINARY(min, __builtin_fminf(x, y))     \
  STANDIN_BINARY(fmax, __builtin_fmaxf(x, y))    \
  STANDIN_BINARY(fmin, __builtin_fminf(x, y))    \
  STANDIN_BINARY(pow, __builtin_powf(x, y))      \
  STANDIN_BINARY(atan2, __builtin_atan2f(x, y))  \
  STANDIN_BINARY(divide, x / y)

// The fast forms are as poor as Metal allows: sine and cosine to 2^-13, and a tanh that overflows to NaN.
#define STANDIN_FAST                                                  \
  STANDIN_FAST_OR_PRECISE                                             \
  STANDIN_UNARY(sin, __builtin_rintf(__builtin_sinf(x) * 4096) / 4096) \
  STANDIN_UNARY(cos, __builtin_rintf(__builtin_cosf(x) * 4096) / 4096) \
  STANDIN_UNARY(tanh, (__builtin_expf(2 * x) - 1) / (__builtin_expf(2 * x) + 1))

#define STANDIN_INTEGER(T)                              \
  constexpr T max(T a, T b) { return a < b ? b : a; }   \
  constexpr T min(T a, T b) { return b < a ? b : a; }   \
  constexpr T abs(T a) { return a < 0 ? T(-a) : a; }

namespace metal {

// Which form an unqualified name means is a compiler option, whose default is the fast one.
STANDIN_FAST

namespace fast {
STANDIN_FAST
}

namespace precise {
STANDIN_FAST_OR_PRECISE
STANDIN_UNARY(sin, __builtin_sinf(x))
STANDIN_UNARY(cos, __builtin_cosf(x))
STANDIN_UNARY(tanh, __builtin_tanhf(x))
}  // namespace precise

STANDIN_INTEGER(short)
STANDIN_INTEGER(ushort)
STANDIN_INTEGER(int)
STANDIN_INTEGER(uint)
STANDIN_INTEGER(long)
STANDIN_INTEGER(ulong)

inline float ldexp(float x, int exponent) { return __builtin_ldexpf(x, exponent); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float2 fma(float2 a, float2 b, float2 c) { return __builtin_elementwise_fma(a, b, c); }
inline float4 fma(float4 a, float4 b, float4 c) { return __builtin_elementwise_fma(a, b, c); }
inline float dot(float2 a, float2 b) { return a.x * b.x + a.y * b.y; }
inline float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isnan(float x) { return x != x; }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
template <class T> T clamp(T x, T low, T high) { return min(max(x, low), high); }
template <class T> T select(T no, T yes, bool condition) { return condition ? yes : no; }

}  // namespace metal
