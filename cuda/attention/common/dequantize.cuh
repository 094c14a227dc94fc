// From the codes of a quantized cache to elements. The module says which: QUANTIZED_BITS, FP8 and ScaleElement.
// One element and a run of them get the same bits.
#pragma once

// a * b + c for both halves of a register, rounded once.
template <class T> INLINE u32 fma_of_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (SAME<T, f16>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// The two e4m3 numbers in the low half of `bits`.
INLINE float2 from_e4m3(u32 bits) {
#if ARCH >= 89
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(bits)));
  return unpack<f16>(pair);
#else
  auto one = [](u32 byte) {
    const float magnitude = 256 * widen(f16{u16(byte % 128 << 7)});  // float16 has one more bit of exponent
    return byte % 128 == 127 ? INF - INF : byte & 128 ? -magnitude : magnitude;
  };
  return {one(bits), one(bits >> 8)};
#endif
}

// What a group of codes shares. fp8 has no bias.
template <class T, class Scale> struct Dequantizer {
  Scale scale, bias;

  // int4 is read so fast that only arithmetic on two elements at a time keeps up.
  static constexpr bool IN_PAIRS =
      QUANTIZED_BITS == 4 && SAME<T, Scale> && (SAME<T, f16> || (SAME<T, bf16> && ARCH >= 80));

  INLINE T element(u32 code) const {
    if constexpr (IN_PAIRS) return {u16(of_nibbles(code))};
    else return narrow<T>(FP8 ? WideOf<T>(widen(scale)) * from_e4m3(code).x : affine(code));
  }

  // Elements 2n and 2n + 1 of a word of codes, for 16-bit elements.
  INLINE u32 pair(u32 word, int n) const {
    if constexpr (IN_PAIRS) {
      return of_nibbles(__byte_perm(word, word >> 4, 0x0400 + 0x0101 * n));
    } else if constexpr (FP8) {
      const float2 both = from_e4m3(word >> 16 * n);
      return pack<T>(widen(scale) * both.x, widen(scale) * both.y);
    } else {
      return pack<T>(affine(code_as_float(word, 2 * n)), affine(code_as_float(word, 2 * n + 1)));
    }
  }

 private:
  INLINE WideOf<T> affine(WideOf<T> code) const { return fma(WideOf<T>(widen(scale)), code, WideOf<T>(widen(bias))); }

  // Conversions from integers are slow. The code becomes the last bits of 2^23 instead.
  static INLINE float code_as_float(u32 word, int n) {
    const u32 bytes = QUANTIZED_BITS == 8 ? word : word >> n % 2 * 4 & 0x0f0f0f0f;
    return __uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7440 + n * QUANTIZED_BITS / 8)) - 0x1p23f;
  }

  // Of the lowest four bits of each half, which likewise become the last bits of a power of two.
  INLINE u32 of_nibbles(u32 codes) const {
    constexpr u32 BOTH = 0x10001, POWER = SAME<T, f16> ? 0x6400 : 0x4300, ONE = SAME<T, f16> ? 0x3c00 : 0x3f80;
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(codes) : "r"(15 * BOTH), "r"(POWER * BOTH));  // a & b | c, at once
    const u32 exact = fma_of_pairs<T>(codes, ONE * BOTH, (POWER | 0x8000) * BOTH);
    return fma_of_pairs<T>(exact, scale.bits * BOTH, bias.bits * BOTH);
  }
};
