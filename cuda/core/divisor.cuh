// Division of numbers below 2^31 by one that the host knows (divisor.py). A plain division takes a hundred cycles, and
// those that find a block's work come before its first load.
#pragma once

struct Divisor {
  DIVISOR_FIELDS

  INLINE u32 quotient(u32 n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  INLINE u32 remainder(u32 n) const { return n - quotient(n) * value; }
};
