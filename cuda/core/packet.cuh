// N neighbouring elements that move in one access. 16-bit elements stay two to a register until they are used.
#pragma once

template <class T, int N> struct alignas(N * sizeof(T)) Packet {
  static constexpr int BYTES = N * sizeof(T);
  static constexpr bool PAIRED = sizeof(T) == 2 && N > 1;
  using Bits = Choose<BYTES == 16, uint4, Choose<BYTES == 8, uint2, Choose<BYTES == 4, u32, u16>>>;

  Choose<PAIRED, u32, T> words[PAIRED ? N / 2 : N];

  static INLINE Packet load(const T* from) { return __builtin_bit_cast(Packet, *reinterpret_cast<const Bits*>(from)); }

  // To global memory. Left to itself, the compiler splits a 16-byte store that stands in a branch into four.
  INLINE void store(T* to) const {
    const Bits bits = __builtin_bit_cast(Bits, *this);
    if constexpr (BYTES == 16)
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                   ::"l"(to), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
    else *reinterpret_cast<Bits*>(to) = bits;
  }

  // Element e is value(e), rounded.
  template <class Value> static INLINE Packet of(Value value) {
    Packet packet;
    if constexpr (PAIRED) {
      UNROLL for (int w = 0; w < N / 2; ++w) packet.words[w] = pack<T>(value(2 * w), value(2 * w + 1));
    } else {
      UNROLL for (int e = 0; e < N; ++e) packet.words[e] = narrow<T>(value(e));
    }
    return packet;
  }

  INLINE WideOf<T> operator[](int e) const {
    if constexpr (PAIRED) return e % 2 ? unpack<T>(words[e / 2]).y : unpack<T>(words[e / 2]).x;
    else return widen(words[e]);
  }

  // It passes over NaNs, as `max` does.
  INLINE WideOf<T> largest() const {
    if constexpr (PAIRED && ARCH >= 80) {
      u32 pair = words[0];
      UNROLL for (int w = 1; w < N / 2; ++w) {
        if constexpr (SAME<T, f16>) asm("max.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(words[w]));
        else asm("max.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(words[w]));
      }
      return max(unpack<T>(pair).x, unpack<T>(pair).y);
    }
    WideOf<T> found = (*this)[0];
    UNROLL for (int e = 1; e < N; ++e) found = max(found, (*this)[e]);
    return found;
  }

  // Hides from the compiler that the packet is unchanged, so that it does not keep the widened elements in registers.
  INLINE void forget_widened() {
    if constexpr (PAIRED) UNROLL for (u32& word : words) asm volatile("" : "+r"(word));
  }
};
