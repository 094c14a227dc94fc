// Interval arithmetic on ints, and on bools as 0 and 1. Bounds always hold, but may be wide.
// The rules are named after the operations in expressions.py.
#pragma once

struct Bounds {
  int low, high;

  INLINE bool is_fixed() const { return low == high; }
};

namespace bounds {

constexpr int LEAST = -2147483647 - 1, MOST = 2147483647;

INLINE Bounds exactly(int x) { return {x, x}; }
INLINE Bounds any_bool() { return {0, 1}; }
INLINE Bounds any_int() { return {LEAST, MOST}; }
INLINE Bounds either(Bounds a, Bounds b) { return {min(a.low, b.low), max(a.high, b.high)}; }

INLINE Bounds unless_wrapped(i64 low, i64 high) {
  return low < LEAST || high > MOST ? any_int() : Bounds{int(low), int(high)};
}

INLINE Bounds int_add(Bounds a, Bounds b) { return unless_wrapped(i64(a.low) + b.low, i64(a.high) + b.high); }
INLINE Bounds int_sub(Bounds a, Bounds b) { return unless_wrapped(i64(a.low) - b.high, i64(a.high) - b.low); }
INLINE Bounds int_neg(Bounds a) { return int_sub(exactly(0), a); }
INLINE Bounds int_min(Bounds a, Bounds b) { return {min(a.low, b.low), min(a.high, b.high)}; }
INLINE Bounds int_max(Bounds a, Bounds b) { return {max(a.low, b.low), max(a.high, b.high)}; }
INLINE Bounds int_cast(Bounds a) { return a; }

INLINE Bounds int_abs(Bounds a) {
  const i64 low = a.low, high = a.high;
  return unless_wrapped(max(max(low, -high), 0ll), max(-low, high));
}

INLINE Bounds int_mul(Bounds a, Bounds b) {
  const i64 p = i64(a.low) * b.low, q = i64(a.low) * b.high, r = i64(a.high) * b.low, s = i64(a.high) * b.high;
  return unless_wrapped(min(min(p, q), min(r, s)), max(max(p, q), max(r, s)));
}

INLINE Bounds int_floordiv(Bounds a, Bounds b) {
  if (!b.is_fixed() || b.low <= 0) return any_int();
  const auto quotient = [&](int x) { return x / b.low - (x % b.low < 0); };
  return {quotient(a.low), quotient(a.high)};
}

INLINE Bounds int_mod(Bounds a, Bounds b) {
  if (b.low <= 0) return any_int();
  if (!int_floordiv(a, b).is_fixed()) return {0, b.high - 1};
  const auto remainder = [&](int x) { return x % b.low + (x % b.low < 0 ? b.low : 0); };
  return {remainder(a.low), remainder(a.high)};
}

INLINE Bounds int_shr(Bounds a, Bounds b) {
  const int count = clamp(b.low, 0, 31);
  return b.is_fixed() ? Bounds{a.low >> count, a.high >> count} : any_int();
}

INLINE Bounds int_where(Bounds holds, Bounds a, Bounds b) { return holds.low ? a : holds.high ? either(a, b) : b; }
INLINE Bounds bool_where(Bounds holds, Bounds a, Bounds b) { return int_where(holds, a, b); }

INLINE Bounds bool_not(Bounds a) { return {!a.high, !a.low}; }
INLINE Bounds bool_and(Bounds a, Bounds b) { return int_min(a, b); }
INLINE Bounds bool_or(Bounds a, Bounds b) { return int_max(a, b); }
INLINE Bounds bool_lt(Bounds a, Bounds b) { return {a.high < b.low, a.low < b.high}; }
INLINE Bounds bool_le(Bounds a, Bounds b) { return {a.high <= b.low, a.low <= b.high}; }
INLINE Bounds bool_eq(Bounds a, Bounds b) { return bool_and(bool_le(a, b), bool_le(b, a)); }
INLINE Bounds bool_ne(Bounds a, Bounds b) { return bool_not(bool_eq(a, b)); }
INLINE Bounds bool_xor(Bounds a, Bounds b) { return bool_ne(a, b); }
INLINE Bounds bool_cast(Bounds a) { return bool_ne(a, exactly(0)); }

}  // namespace bounds
