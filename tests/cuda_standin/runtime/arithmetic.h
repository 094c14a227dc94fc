// Instructions whose result in a lane follows from that lane's operands. Approximate ones are rounded correctly.
#pragma once
#include <algorithm>
#include <limits>
#include <utility>

#include "machine.h"

// From a function without state whose parameters are `In`.
template <class... In, class Function> Execute lanewise(Function) {
  return [](Warp& w, const Instruction& i, u32 lanes) {
    return [&]<size_t... N>(std::index_sequence<N...>) {
      const int result = i[0], from[] = {i[N + 1]...};
      return each_lane(lanes, [&](int lane) { w.set(result, lane, Function{}(w.get<In>(from[N], lane)...)); });
    }(std::index_sequence_for<In...>{});
  };
}

// `make(T{})` for the type of that name.
template <class Make> Execute typed(std::string_view name, Make make) {
  if (name == "u8" || name == "b8") return make(u8{});
  if (name == "s8") return make(int8_t{});
  if (name == "u16" || name == "b16") return make(u16{});
  if (name == "s16") return make(int16_t{});
  if (name == "u32" || name == "b32") return make(u32{});
  if (name == "s32") return make(int{});
  if (name == "u64" || name == "b64" || name == "pred") return make(u64{});
  if (name == "s64") return make(i64{});
  if (name == "f32") return make(float{});
  if (name == "f64") return make(double{});
  return nullptr;
}

template <class T> T flushed(T x) { return std::isnormal(x) || !std::isfinite(x) ? x : std::copysign(T(0), x); }

inline u16 to_f16(float x) { return std::bit_cast<u16>(_Float16(x)); }
inline u16 to_bf16(float x) {
  const u32 bits = std::bit_cast<u32>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_e4m3(u8 x) { return x % 128 == 127 ? NAN : 256 * from_f16((x & 128) << 8 | x % 128 << 7); }

// Rounded once: a sum that float cannot hold is first made odd.
template <bool BF16> u32 fma_of_pairs(u32 a, u32 b, u32 c) {
  u32 result = 0;
  for (int shift : {0, 16}) {
    auto half = [&](u32 x) -> double { return BF16 ? std::bit_cast<float>(x >> shift << 16) : from_f16(x >> shift); };
    const double exact = half(a) * half(b) + half(c);
    u32 bits = std::bit_cast<u32>(float(exact));
    if (float(exact) != exact && std::isfinite(float(exact))) bits = bits - (std::abs(float(exact)) > std::abs(exact)) | 1;
    result |= u32((BF16 ? to_bf16 : to_f16)(std::bit_cast<float>(bits))) << shift;
  }
  return result;
}

template <bool BF16> u32 max_of_pairs(u32 a, u32 b) {
  auto half = [](u32 x) -> float { return BF16 ? std::bit_cast<float>(x << 16) : from_f16(x); };
  auto larger = [&](u32 x, u32 y) -> u32 { return (BF16 ? to_bf16 : to_f16)(std::fmax(half(x), half(y))); };
  return larger(a, b) | larger(a >> 16, b >> 16) << 16;
}

#define UNARY(name, value) \
  if (m.starts(name)) return lanewise<T>([](T a) { return value; })
#define BINARY(name, value) \
  if (m.starts(name)) return lanewise<T, T>([](T a, T b) { return value; })
#define TERNARY(name, value) \
  if (m.starts(name)) return lanewise<T, T, T>([](T a, T b, T c) { return value; })

template <class T> Execute float_arithmetic(Mnemonic m) {
  UNARY("rcp.approx.ftz", flushed(1 / flushed(a)));
  UNARY("ex2.approx.ftz", flushed(std::exp2(a)));
  UNARY("lg2.approx.ftz", std::log2(flushed(a)));
  if (m.has("ftz") || m.has("sat") || m.has("rz") || m.has("rp")) return nullptr;
  if (m.starts("fma.rm") && sizeof(T) == 4)
    return lanewise<T, T, T>([](T a, T b, T c) {
      const long double exact = (long double)a * b + c;
      return T(exact) > exact ? std::nextafter(T(exact), T(-INFINITY)) : T(exact);
    });
  if (m.has("rm")) return nullptr;
  BINARY("add", a + b);
  BINARY("sub", a - b);
  BINARY("mul", a * b);
  BINARY("div", a / b);
  BINARY("min", std::fmin(a, b));
  BINARY("max", std::fmax(a, b));
  BINARY("copysign", std::copysign(b, a));
  TERNARY("fma", std::fma(a, b, c));
  UNARY("abs", std::abs(a));
  UNARY("neg", -a);
  UNARY("rcp", 1 / a);
  UNARY("sqrt", std::sqrt(a));
  UNARY("rsqrt", T(1 / std::sqrt(double(a))));
  UNARY("ex2", std::exp2(a));
  UNARY("lg2", std::log2(a));
  UNARY("sin", std::sin(a));
  UNARY("cos", std::cos(a));
  UNARY("tanh", std::tanh(a));
  BINARY("setp.equ", !(a < b || a > b));
  BINARY("setp.ne", a < b || a > b);
  BINARY("setp.neu", a != b);
  BINARY("setp.ltu", !(a >= b));
  BINARY("setp.leu", !(a > b));
  BINARY("setp.gtu", !(a <= b));
  BINARY("setp.geu", !(a < b));
  BINARY("setp.nan", a != a || b != b);
  BINARY("setp.num", a == a && b == b);
  return nullptr;
}

template <class T> Execute integer_arithmetic(Mnemonic m) {
  constexpr u32 BITS = 8 * sizeof(T);
  using Wide = std::conditional_t<BITS == 64, __int128, std::conditional_t<std::is_signed_v<T>, i64, u64>>;
  using Unsigned = std::make_unsigned_t<T>;
  if (m.has("cc") || m.has("sat")) return nullptr;
  BINARY("add", T(a + b));
  BINARY("sub", T(a - b));
  BINARY("mul.lo", T(u64(a) * u64(b)));
  BINARY("mul.hi", T(Wide(a) * b >> BITS));
  BINARY("mul.wide", i64(Wide(a) * b));
  TERNARY("mad.lo", T(u64(a) * u64(b) + c));
  BINARY("div", T(b ? Wide(a) / b : -1));
  BINARY("rem", T(b ? Wide(a) % b : -1));
  BINARY("min", std::min(a, b));
  BINARY("max", std::max(a, b));
  BINARY("and", a & b);
  BINARY("or", a | b);
  BINARY("xor", a ^ b);
  BINARY("setp.ne", a != b);
  UNARY("not", T(~a));
  UNARY("neg", T(-a));
  UNARY("abs", T(a < 0 ? -a : a));
  UNARY("popc", std::popcount(Unsigned(a)));
  UNARY("clz", std::countl_zero(Unsigned(a)));
  UNARY("brev", [&] {
    Unsigned reversed = 0;
    for (u32 bit = 0; bit < BITS; ++bit) reversed |= Unsigned(a >> bit & 1) << (BITS - 1 - bit);
    return reversed;
  }());
  UNARY("bfind.shiftamt", a ? std::countl_zero(Unsigned(a)) : -1);
  if (m.starts("shl")) return lanewise<T, u32>([](T a, u32 n) { return T(n < BITS ? u64(a) << n : 0); });
  if (m.starts("shr")) return lanewise<T, u32>([](T a, u32 n) { return T(Wide(a) >> std::min(n, +BITS)); });
  if (m.starts("bfe") && !std::is_signed_v<T>)
    return lanewise<T, u8, u8>([](T a, u8 at, u8 length) { return T(Wide(a) >> at & (Wide(1) << length) - 1); });
  if (m.starts("bfi"))
    return lanewise<T, T, u8, u8>([](T field, T into, u8 at, u8 length) {
      const T bits = T((Wide(1) << length) - 1 << at);
      return T(into & ~bits | T(Wide(field) << at) & bits);
    });
  return nullptr;
}

template <class To, class From> To converted(From x) {
  if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    return x != x ? 0 : x <= From(Limits::min()) ? Limits::min() : x >= From(Limits::max()) ? Limits::max() : To(x);
  } else {
    return To(x);
  }
}

inline Execute conversion(Mnemonic m) {
  if (m.text == "cvt.f32.f16") return lanewise<u16>([](u16 x) { return from_f16(x); });
  if (m.text == "cvt.rn.f16.f32") return lanewise<float>([](float x) { return to_f16(x); });
  if (m.text == "cvt.rn.bf16.f32") return lanewise<float>([](float x) { return to_bf16(x); });
  if (m.text == "cvt.rn.f16x2.f32")
    return lanewise<float, float>([](float high, float low) { return u32(to_f16(high)) << 16 | to_f16(low); });
  if (m.text == "cvt.rn.bf16x2.f32")
    return lanewise<float, float>([](float high, float low) { return u32(to_bf16(high)) << 16 | to_bf16(low); });
  if (m.text == "cvt.rn.f16x2.e4m3x2")
    return lanewise<u16>([](u16 x) { return u32(to_f16(from_e4m3(x >> 8))) << 16 | to_f16(from_e4m3(x)); });
  if (m.text == "cvt.sat.f32.f32") return lanewise<float>([](float x) { return std::fmin(std::fmax(x, 0.f), 1.f); });
  if (m.has("sat") || m.has("ftz") || m.has("rz") || m.has("rm") || m.has("rp")) return nullptr;
  return typed(m.last(), [&]<class From>(From) {
    return typed(m.without_last().last(), [&]<class To>(To) -> Execute {
      if constexpr (std::is_floating_point_v<From>) {
        if (m.has("rni")) return lanewise<From>([](From x) { return converted<To>(std::nearbyint(x)); });
        if (m.has("rzi")) return lanewise<From>([](From x) { return converted<To>(std::trunc(x)); });
        if (m.has("rmi")) return lanewise<From>([](From x) { return converted<To>(std::floor(x)); });
        if (m.has("rpi")) return lanewise<From>([](From x) { return converted<To>(std::ceil(x)); });
      }
      return lanewise<From>([](From x) { return converted<To>(x); });
    });
  });
}

inline u32 permuted(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int n = 0; n < 4; ++n) {
    const int8_t byte = (u64(high) << 32 | low) >> 8 * (selectors >> 4 * n & 7);
    result |= u32(u8(selectors >> 4 * n & 8 ? byte >> 7 : byte)) << 8 * n;
  }
  return result;
}

// A `mov` with braces, which ptx.py names "pack" or "unpack".
template <int BITS, bool UNPACK> bool repack(Warp& w, const Instruction& i, u32 lanes) {
  const int parts = i.count - 1, width = BITS / parts;
  return each_lane(lanes, [&](int lane) {
    u64 whole = UNPACK ? w.get<u64>(i[parts], lane) : 0;
    for (int n = 0; n < parts; ++n)
      if (UNPACK) w.set(i[n], lane, whole >> n * width);
      else whole |= w.get<u64>(i[1 + n], lane) % (u64(1) << width) << n * width;
    if (!UNPACK) w.set(i[0], lane, whole);
  });
}

inline Execute arithmetic(Mnemonic m) {
  if (m.starts("mov") || m.starts("cvta.param") || m.starts("cvta.to.global") || m.starts("cvta.global"))
    return lanewise<u64>([](u64 x) { return x; });
  if (m.starts("selp")) return lanewise<u64, u64, bool>([](u64 a, u64 b, bool first) { return first ? a : b; });
  if (m.starts("pack")) return m.has("b64") ? repack<64, false> : repack<32, false>;
  if (m.starts("unpack")) return m.has("b64") ? repack<64, true> : repack<32, true>;
  if (m.text == "prmt.b32") return lanewise<u32, u32, u32>([](u32 a, u32 b, u32 c) { return permuted(a, b, c); });
  if (m.text == "fma.rn.f16x2")
    return lanewise<u32, u32, u32>([](u32 a, u32 b, u32 c) { return fma_of_pairs<false>(a, b, c); });
  if (m.text == "fma.rn.bf16x2")
    return lanewise<u32, u32, u32>([](u32 a, u32 b, u32 c) { return fma_of_pairs<true>(a, b, c); });
  if (m.text == "max.f16x2") return lanewise<u32, u32>([](u32 a, u32 b) { return max_of_pairs<false>(a, b); });
  if (m.text == "max.bf16x2") return lanewise<u32, u32>([](u32 a, u32 b) { return max_of_pairs<true>(a, b); });
  if (m.text == "lop3.b32")
    return lanewise<u32, u32, u32, u32>([](u32 a, u32 b, u32 c, u32 table) {
      u32 result = 0;
      for (int n = 0; n < 8; ++n) result |= table >> n & 1 ? (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c) : 0;
      return result;
    });
  if (m.text == "shf.l.wrap.b32")
    return lanewise<u32, u32, u32>([](u32 a, u32 b, u32 n) { return u32((u64(b) << 32 | a) << n % 32 >> 32); });
  if (m.starts("cvt")) return conversion(m);
  return typed(m.last(), [&]<class T>(T) -> Execute {
    BINARY("setp.eq", a == b);
    BINARY("setp.lt", a < b);
    BINARY("setp.le", a <= b);
    BINARY("setp.gt", a > b);
    BINARY("setp.ge", a >= b);
    if constexpr (std::is_floating_point_v<T>) return float_arithmetic<T>(m);
    else if constexpr (sizeof(T) > 1) return integer_arithmetic<T>(m);
    else return nullptr;
  });
}
