// Dual numbers: a value and its tangent. Their arithmetic is the chain rule.
#pragma once

template <class T> struct DualOf {
  T value, tangent;

  INLINE DualOf operator+(DualOf x) const { return {value + x.value, tangent + x.tangent}; }
  INLINE DualOf operator*(DualOf x) const { return {value * x.value, fma(tangent, x.value, value * x.tangent)}; }
  INLINE DualOf operator*(T x) const { return {value * x, tangent * x}; }

  // Never fused with a multiplication before it, so that a number less its stored copy is exactly 0.
  INLINE DualOf operator-(DualOf x) const { return {difference(value, x.value), difference(tangent, x.tangent)}; }

  INLINE DualOf reciprocal() const {
    const T inverse = 1 / value;
    return {inverse, -(tangent * inverse) * inverse};
  }

 private:
  static INLINE float difference(float a, float b) { return __fsub_rn(a, b); }
  static INLINE double difference(double a, double b) { return __dsub_rn(a, b); }
};
