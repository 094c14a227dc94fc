// Element types and conversions. NVRTC brings no headers, so the 16-bit floats are ours.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL extern "C" __global__ void

constexpr float INF = __builtin_bit_cast(float, 0x7f800000);

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

template <bool CONDITION, class A, class B> struct Choice { using type = A; };
template <class A, class B> struct Choice<false, A, B> { using type = B; };
template <bool CONDITION, class A, class B> using Choose = typename Choice<CONDITION, A, B>::type;

// The type in which sums over T are kept.
template <class T> using WideOf = Choose<SAME<T, double>, double, float>;

// A compile-time value as an argument, to specialise a lambda.
template <auto VALUE> struct Constant { static constexpr auto value = VALUE; };

template <class I> INLINE constexpr I ceil_div(I a, I b) { return (a + b - 1) / b; }
template <class I> INLINE I clamp(I x, I low, I high) { return min(max(x, low), high); }

INLINE float widen(float x) { return x; }
INLINE double widen(double x) { return x; }
INLINE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Rounds to nearest even.
template <class T> INLINE T narrow(WideOf<T> x) {
  if constexpr (SAME<T, f16>) {
    f16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
    return half;
  } else if constexpr (SAME<T, bf16>) {
    bf16 half;
#if ARCH >= 80
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
#else
    const u32 bits = __float_as_uint(x);
    half.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return half;
  } else {
    return x;
  }
}

// Two 16-bit floats in a register, `low` at the lower address.
template <class T> INLINE u32 pack(float low, float high) {
#if ARCH >= 80
  u32 pair;
  if constexpr (SAME<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return narrow<T>(low).bits | u32(narrow<T>(high).bits) << 16;
#endif
}

template <class T> INLINE float2 unpack(u32 pair) {
  if constexpr (SAME<T, bf16>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  else return {widen(T{u16(pair)}), widen(T{u16(pair >> 16)})};
}

// What one 16-byte access moves.
template <class T> struct alignas(16) Vector {
  static constexpr int SIZE = 16 / sizeof(T);
  T at[SIZE];

  static INLINE Vector load(const T* from) { return __builtin_bit_cast(Vector, *reinterpret_cast<const uint4*>(from)); }
  INLINE void store(T* to) const { *reinterpret_cast<uint4*>(to) = __builtin_bit_cast(uint4, *this); }
};

// A four-axis array. Strides count elements, and are 0 along an axis of one.
template <class T> struct Strided {
  STRIDED_FIELDS

  INLINE T* row(i64 batch, i64 head, i64 token) const {
    return data + batch * strides[0] + head * strides[1] + token * strides[2];
  }
};
