// From the codes of a quantized cache to elements. The module says which: QUANTIZED_BITS, FP8 and ScaleElement.
// One element and a pair of them get the same bits.
#pragma once

// a * b + c for both halves of a register, rounded once.
template <class T> INLINE u32 fma_of_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (SAME<T, f16>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// The two e4m3 numbers in a half of a word.
INLINE float2 from_e4m3(u32 word, int half = 0) {
#if ARCH >= 89
  u16 halves[2];
  u32 pair;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));  // a shift would cost an instruction
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
  return unpack<f16>(pair);
#else
  auto one = [](u32 byte) {
    const float magnitude = 256 * widen(f16{u16(byte % 128 << 7)});  // float16 has one more bit of exponent
    return byte % 128 == 127 ? INF - INF : byte & 128 ? -magnitude : magnitude;
  };
  return {one(word >> 16 * half), one(word >> 16 * half + 8)};
#endif
}

INLINE float e4m3_at(u32 word, int n) { return n % 2 ? from_e4m3(word, n / 2).y : from_e4m3(word, n / 2).x; }

// Numbers `low` and `high` of a word's four, which 16 bits hold exactly.
template <class T> INLINE u32 pair_from_e4m3(u32 word, int low, int high) {
  return pack<T>(e4m3_at(word, low), e4m3_at(word, high));
}

// What a group of codes shares. fp8 has no bias.
template <class T, class Scale> struct alignas(2 * sizeof(Scale)) Dequantizer {
  Scale scale, bias;

  // Integers are read so fast that only arithmetic on two elements at a time keeps up.
  static constexpr bool IN_PAIRS = !FP8 && SAME<T, Scale> && (SAME<T, f16> || (SAME<T, bf16> && ARCH >= 80));

  template <class Stored> static INLINE Dequantizer of(Stored scale, Stored bias) {
    if constexpr (IN_PAIRS && SAME<T, bf16>) return {narrow<T>(PARTS * widen(scale)), bias};
    else if constexpr (SAME<Scale, Stored>) return {scale, bias};
    else return {Scale(widen(scale)), Scale(widen(bias))};
  }

  INLINE T element(u32 code) const {
    if constexpr (IN_PAIRS) return {u16(in_pairs(code, 0, *this))};
    else return narrow<T>(FP8 ? WideOf<T>(widen(scale)) * from_e4m3(code).x : affine(code));
  }

  // Two 16-bit elements from a word: of code number `low`, and of number `high`, which is in the `other` group.
  // Integers must be half a word apart.
  INLINE u32 pair(u32 word, int low, const Dequantizer& other, int high) const {
    if constexpr (IN_PAIRS) return in_pairs(word, low, other);
    else return pack<T>(value(word, low), other.value(word, high));
  }

 private:
  static constexpr float PARTS = QUANTIZED_BITS == 4 ? 4 : 64;  // `in_pairs` finds a code over this, in bfloat16

  INLINE WideOf<T> affine(WideOf<T> code) const { return fma(WideOf<T>(widen(scale)), code, WideOf<T>(widen(bias))); }

  INLINE float value(u32 word, int n) const {
    return FP8 ? widen(scale) * e4m3_at(word, n) : affine(code_as_float(word, n));
  }

  // Conversions from integers are slow. The code becomes the last bits of 2^23 instead.
  static INLINE float code_as_float(u32 word, int n) {
    const u32 bytes = QUANTIZED_BITS == 8 ? word : word >> n % 2 * 4 & 0x0f0f0f0f;
    return __uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7440 + n * QUANTIZED_BITS / 8)) - 0x1p23f;
  }

  // Of code n of each half. They likewise become the last bits of a power of two, which an FMA takes off again. Where
  // they would reach into bfloat16's exponent, they are left alone, and so count its smallest steps of 2^-133.
  INLINE u32 in_pairs(u32 word, int n, const Dequantizer& upper) const requires IN_PAIRS {
    constexpr u32 BOTH = 0x10001;
    const int place = QUANTIZED_BITS == 4 ? n % 2 * 4 : 0;  // of the codes within their bytes
    const bool is_subnormal = SAME<T, bf16> && place + QUANTIZED_BITS == 8;
    struct Bits { int power, factor, offset; };
    const Bits bits = SAME<T, f16>   ? Bits{0x6400, 0x3c00 - (place << 10), 0xe400 - (place << 10)}  // 1024, 1, -1024
                      : is_subnormal ? Bits{0, 0x7f00, 0x8000}                                       // 0, 2^127, -0
                                     : Bits{0x4300, 0x3e80, 0xc200};                                 // 128, 1/4, -32
    u32 codes;
    if constexpr (QUANTIZED_BITS == 8) codes = __byte_perm(word, bits.power, 0x5250 + 0x101 * n);
    else asm("lop3.b32 %0, %1, %2, %3, 0xea;"  // a & b | c, at once
             : "=r"(codes) : "r"(word >> n / 2 * 8), "r"(15 * BOTH << place), "r"(bits.power * BOTH));
    const u32 exact = fma_of_pairs<T>(codes, bits.factor * BOTH, bits.offset * BOTH);
    const u32 low = __builtin_bit_cast(u32, *this), high = __builtin_bit_cast(u32, upper);
    return fma_of_pairs<T>(exact, __byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632));
  }
};
