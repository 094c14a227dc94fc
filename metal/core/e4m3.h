// The 8-bit float e4m3, for which Apple GPUs have no instructions: a sign, 4 bits of exponent with a bias of 7, and 3
// of mantissa. It has no infinity, and a magnitude of all ones is NaN. No step makes a denormal, which a GPU may flush.
#pragma once

#include "core/kernel.h"

namespace ua {

constant constexpr float kLargestE4m3 = 448.0f;
constant constexpr float kE4m3Denormals = 512.0f;      // the smallest e4m3 is 1 over this
constant constexpr uint kE4m3Rebias = (127 - 7) << 3;  // from its magnitude to the top bits of a float's

UA_INLINE float from_e4m3(uint byte) {
  const uint bits = byte & 0x7f;
  const float normal = bits == 0x7f ? NAN : as_type<float>((bits + kE4m3Rebias) << 20);
  const float magnitude = bits < 8 ? float(bits) * (1.0f / kE4m3Denormals) : normal;
  return as_type<float>(as_type<uint>(magnitude) | (byte & 0x80) << 24);
}

// The nearest to a magnitude of at most kLargestE4m3, with ties to even.
UA_INLINE uint to_e4m3(float magnitude) {
  if (magnitude < 8.0f / kE4m3Denormals) return uint(rint(magnitude * kE4m3Denormals));
  const uint bits = as_type<uint>(magnitude);
  return ((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20) - kE4m3Rebias;
}

}  // namespace ua
