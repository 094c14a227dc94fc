// Metal's address spaces, scalars, vectors and type traits.
#pragma once

#define device __attribute__((address_space(1)))
#ifdef __AMDGCN__
#define constant const __attribute__((address_space(4)))
#else
#define constant const __attribute__((address_space(2)))
#endif
#define threadgroup __attribute__((address_space(3)))
#define thread
#define METAL_FUNC inline

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define INT_MAX __INT_MAX__
#define INT_MIN (-__INT_MAX__ - 1)

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;
using half = _Float16;
using bfloat = __bf16;

template <class To, class From> To as_type(From value) { return __builtin_bit_cast(To, value); }

namespace metal {

template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));

template <class T, T V> struct integral_constant { static constexpr T value = V; };
template <bool B> using bool_constant = integral_constant<bool, B>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;
template <bool B, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool B, class T = void> using enable_if_t = typename enable_if<B, T>::type;
template <bool B, class T, class F> struct conditional { using type = F; };
template <class T, class F> struct conditional<true, T, F> { using type = T; };
template <bool B, class T, class F> using conditional_t = typename conditional<B, T, F>::type;
template <class A, class B> constexpr bool is_same_v = __is_same(A, B);
template <class T> using remove_cv_t = __remove_cv(T);
template <class T> struct is_integral : bool_constant<__is_integral(T)> {};
template <class T> constexpr bool is_integral_v = __is_integral(T);
template <class T> struct is_signed : bool_constant<__is_signed(T)> {};

template <class T> struct numeric_limits {
  static constexpr T max() { return __is_signed(T) ? T(~0ul >> (65 - 8 * sizeof(T))) : T(~0ul); }
  static constexpr T min() { return __is_signed(T) ? T(-max() - 1) : T(0); }
};
#define STANDIN_FLOAT_LIMITS(T, LARGEST)                  \
  template <> struct numeric_limits<T> {                  \
    static constexpr T max() { return T(LARGEST); }       \
    static constexpr T lowest() { return T(-LARGEST); }   \
    static constexpr T infinity() { return T(INFINITY); } \
    static constexpr T quiet_NaN() { return T(NAN); }     \
  };
STANDIN_FLOAT_LIMITS(float, FLT_MAX)
STANDIN_FLOAT_LIMITS(half, 65504.f)
STANDIN_FLOAT_LIMITS(bfloat, 0x1.fep127f)

}  // namespace metal

// A packed vector is aligned like its elements.
#define STANDIN_VECTORS(T)                                         \
  using T##2 = metal::vec<T, 2>;                                   \
  using T##3 = metal::vec<T, 3>;                                   \
  using T##4 = metal::vec<T, 4>;                                   \
  typedef T##2 packed_##T##2 __attribute__((aligned(sizeof(T))));  \
  typedef T##4 packed_##T##4 __attribute__((aligned(sizeof(T))));
STANDIN_VECTORS(float)
STANDIN_VECTORS(half)
STANDIN_VECTORS(bfloat)
STANDIN_VECTORS(int)
STANDIN_VECTORS(uint)
STANDIN_VECTORS(uchar)
STANDIN_VECTORS(short)
STANDIN_VECTORS(ushort)
STANDIN_VECTORS(long)
STANDIN_VECTORS(ulong)

// Metal reserves these type names, globally and in `metal`, so a function or variable there cannot have one.
#define STANDIN_RESERVE(NAME)                  \
  typedef struct standin_reserved_##NAME NAME; \
  namespace metal {                            \
  using ::NAME;                                \
  }
#define STANDIN_RESERVE_WIDE(T) STANDIN_RESERVE(T##8) STANDIN_RESERVE(T##16)
STANDIN_RESERVE(quad)
STANDIN_RESERVE(complex)
STANDIN_RESERVE(imaginary)
STANDIN_RESERVE(llong)
STANDIN_RESERVE(ullong)
STANDIN_RESERVE_WIDE(float)
STANDIN_RESERVE_WIDE(half)
STANDIN_RESERVE_WIDE(bfloat)
STANDIN_RESERVE_WIDE(int)
STANDIN_RESERVE_WIDE(uint)
STANDIN_RESERVE_WIDE(short)
STANDIN_RESERVE_WIDE(ushort)
STANDIN_RESERVE_WIDE(long)
STANDIN_RESERVE_WIDE(ulong)

// C++ has no vector constructors, so `float4(...)` and its kind are macros for these.
namespace standin {
template <class T, int N> struct Make {
  using Vector = metal::vec<T, N>;
  template <class A> static constexpr Vector from(A a) {
    if constexpr (__is_arithmetic(A)) return Vector(T(a));
    else return __builtin_convertvector(a, Vector);
  }
  static constexpr metal::vec<T, 4> from(metal::vec<T, 2> low, metal::vec<T, 2> high) {
    return __builtin_shufflevector(low, high, 0, 1, 2, 3);
  }
  template <class... A, class = metal::enable_if_t<sizeof...(A) == N>> static constexpr Vector from(A... a) {
    return Vector{T(a)...};
  }
};
}  // namespace standin

#define float2(...) standin::Make<float, 2>::from(__VA_ARGS__)
#define float4(...) standin::Make<float, 4>::from(__VA_ARGS__)
#define half2(...) standin::Make<half, 2>::from(__VA_ARGS__)
#define half4(...) standin::Make<half, 4>::from(__VA_ARGS__)
#define bfloat2(...) standin::Make<bfloat, 2>::from(__VA_ARGS__)
#define bfloat4(...) standin::Make<bfloat, 4>::from(__VA_ARGS__)
#define int2(...) standin::Make<int, 2>::from(__VA_ARGS__)
#define int4(...) standin::Make<int, 4>::from(__VA_ARGS__)
#define uint2(...) standin::Make<uint, 2>::from(__VA_ARGS__)
#define uint4(...) standin::Make<uint, 4>::from(__VA_ARGS__)
#define uchar4(...) standin::Make<uchar, 4>::from(__VA_ARGS__)
#define short2(...) standin::Make<short, 2>::from(__VA_ARGS__)
#define ushort4(...) standin::Make<ushort, 4>::from(__VA_ARGS__)
#define ulong2(...) standin::Make<ulong, 2>::from(__VA_ARGS__)
#define ulong3(...) standin::Make<ulong, 3>::from(__VA_ARGS__)
