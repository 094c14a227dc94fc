// A sum of floats that does not depend on the order of its terms, because it is never rounded until it is read.
//
// It is a fixed-point number in two's complement, lowest word first, whose unit is the smallest float, 2^-149. Ten
// words hold 2^42 terms of any size. One more word records the terms that were not finite.
#pragma once

#include "core/kernel.h"

namespace ua {

struct ExactSum {
  enum : int { kDigits = 10, kWords = kDigits + 1 };
  enum : uint { kPlusInfinity = 1, kMinusInfinity = 2, kNan = kPlusInfinity | kMinusInfinity };

  // Any number of threads may add at once. A term touches two words, and more only while it carries.
  static UA_INLINE void add(device uint* sum, float term) {
    device atomic_uint* words = (device atomic_uint*)sum;
    const uint bits = as_type<uint>(term), exponent = (bits >> 23) & 255;
    const bool is_negative = (bits >> 31) != 0;
    if (exponent == 0) return;  // a GPU may take a denormal for zero too
    if (exponent == 255) {
      const uint kind = isnan(term) ? kNan : is_negative ? kMinusInfinity : kPlusInfinity;
      atomic_fetch_or_explicit(words + kDigits, kind, memory_order_relaxed);
      return;
    }
    const uint mantissa = (bits & 0x7fffff) | 0x800000, shift = (exponent - 1) % 32;
    uint digit = mantissa << shift, next_digit = (mantissa >> 1) >> (31 - shift);
    for (uint place = (exponent - 1) / 32; place < kDigits && (digit | next_digit) != 0; ++place) {
      const bool carries = digit != 0 && add_digit(words + place, digit, is_negative);
      digit = next_digit + uint(carries);
      next_digit = 0;
    }
  }

  static UA_INLINE void add_sums(const device uint* a, const device uint* b, device uint* total) {
    ulong carried = 0;
    for (int place = 0; place < kDigits; ++place) {
      carried = (carried >> 32) + a[place] + b[place];
      total[place] = uint(carried);
    }
    total[kDigits] = a[kDigits] | b[kDigits];
  }

  // From the two highest words of its magnitude.
  static UA_INLINE float rounded(const device uint* sum) {
    const uint kind = sum[kDigits];
    if (kind != 0) return kind == kNan ? NAN : kind == kPlusInfinity ? INFINITY : -INFINITY;
    const bool is_negative = (sum[kDigits - 1] >> 31) != 0;
    float magnitude = 0.0f;
    uint lower = 0, carry = uint(is_negative);
    for (int place = 0; place < kDigits; ++place) {
      const uint digit = (is_negative ? ~sum[place] : sum[place]) + carry;
      if (digit != 0) magnitude = ldexp(fma(float(lower), 1.0f / 4294967296.0f, float(digit)), 32 * place - 149);
      carry = digit == 0 ? carry : 0;
      lower = digit;
    }
    return is_negative ? -magnitude : magnitude;
  }

 private:
  // Whether it carries, or borrows.
  static UA_INLINE bool add_digit(device atomic_uint* word, uint digit, bool is_negative) {
    if (is_negative) return atomic_fetch_sub_explicit(word, digit, memory_order_relaxed) < digit;
    return atomic_fetch_add_explicit(word, digit, memory_order_relaxed) > ~digit;
  }
};

}  // namespace ua
