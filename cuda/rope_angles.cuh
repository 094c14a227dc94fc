// What RoPE's kernels share: the chunks that a head's vector falls into, and each chunk's sines and cosines.
//
// A chunk is a packet of interleaved pairs, or a packet from each half. Its angles come from TABLES, in which positions
// may PICK the row, or from a position and frequencies, which are the caller's FREQS or those of `base`.
#pragma once

#include "core/packet.cuh"

using Wide = WideOf<Element>;
using Item = Packet<Element, WIDTH>;

constexpr float PI = 3.14159265f;
constexpr Wide NOT_A_NUMBER = __builtin_bit_cast(float, 0x7fc00000);
constexpr int PACKETS = INTERLEAVED && WIDTH > 1 ? 1 : 2;
constexpr int PAIRS = PACKETS * WIDTH / 2;
constexpr double FRACTION_UNIT = 0x1p-52;  // of a position (see angles.py)

// Turns per position, as a 128-bit fraction (see angles.py).
struct Turns { u64 high, low; };
#ifdef WRAPPED  // an argument that is an array comes as a pointer (core/wrapper.cuh)
struct BaseTurns { const Turns* of_pair; };
#else
struct BaseTurns { Turns of_pair[BASE_PAIRS]; };
#endif

struct Angles { ANGLES_FIELDS };

struct Rotation { Wide cos, sin; };

INLINE Rotation by_half_turns(Wide angle) {
  Rotation rotation;
  if constexpr (sizeof(Element) == 2) rotation = {__cosf(angle * PI), __sinf(angle * PI)};  // within 1e-6
  else sincospi(angle, &rotation.sin, &rotation.cos);
  return rotation;
}

// Whole turns drop out as the product wraps around.
INLINE Wide half_turns(i64 position, const Turns& turns) {
  const u64 fraction = position * turns.high;
  if constexpr (SAME<Wide, float>) {
    const u64 rough_carry = (position >> 32) * (turns.low >> 32);  // it shows from positions of 2^40 on
    return int((fraction + rough_carry) >> 32) * 0x1p-31f;
  }
  const u64 carry = __umul64hi(position, turns.low) - (position < 0 ? turns.low : 0);
  return i64(fraction + carry) * 0x1p-63;
}

// Each product is kept with its rounding error, which is all that matters once the whole turns are gone.
INLINE Wide half_turns(i64 position, double radians) {
  constexpr double TURNS_PER_RADIAN = 0x1.45f306dc9c883p-3, ITS_ERROR = -0x1.6b01ec5417056p-57;
  const double rate = __dmul_rn(radians, TURNS_PER_RADIAN), turns = __dmul_rn(position, rate);
  const double rate_error = fma(radians, ITS_ERROR, fma(radians, TURNS_PER_RADIAN, -rate));
  const double error = fma(double(position), rate_error, fma(double(position), rate, -turns));
  const double fraction = (turns - rint(turns)) + error;  // beyond 2^53 turns, the error has whole turns too
  return 2 * (fraction - rint(fraction));
}

// `fraction` counts FRACTION_UNITs beyond the position.
template <class T>
INLINE Wide half_turns_of(const Angles& angles, const Turns& base, int pair, i64 position, i64 fraction) {
  const auto* freqs = static_cast<const Choose<SAME<T, i64>, Turns, T>*>(angles.freqs);
  Wide angle;
  if constexpr (FREQS) angle = half_turns(position, freqs[pair]);
  else angle = half_turns(position, base);
  if constexpr (!FRACTIONAL) return angle;
  else if constexpr (!FREQS) return angle + half_turns(fraction, exp2(pair * angles.log2_ratio) * FRACTION_UNIT);
  else if constexpr (SAME<T, i64>) return angle + half_turns(fraction, freqs[angles.pairs + pair]);
  else return angle + half_turns(fraction, freqs[pair] * FRACTION_UNIT);
}

INLINE i64 position_of(const Angles& angles, i64 batch, i64 token) {
  return (angles.positions ? angles.positions[batch * angles.position_batch_stride + token] : token) +
         (angles.offsets ? angles.offsets[batch] : angles.offset);
}

// Those of one chunk.
struct Rotations {
  Rotation of_pair[PAIRS];

  // `base` has the turns from `first_pair` on. A row that the tables lack gives NaN.
  template <class T = Source>
  INLINE void find(const Angles& angles, const Turns* base, i64 batch, i64 head, i64 token, int first_pair) {
    if constexpr (TABLES) {
      const i64 row = PICKS ? position_of(angles, batch, token) : token;
      const bool is_missing = PICKS && u64(row) >= u64(angles.table_rows);
      using Part = Packet<T, TABLE_WIDTH>;
      const auto load = [&](const Strided<T>& table, int pair) {
        const T* start = table.row(batch, HEAD_TABLES ? head : 0, is_missing ? 0 : row);
        Part part = Part::load(start + pair * (TABLE_WIDTH > 1 ? 1 : table.strides[3]));
        part.forget_widened();  // or the compiler splits the load
        return part;
      };
      UNROLL for (int p = 0; p < PAIRS; p += TABLE_WIDTH) {
        const Part cos = load(angles.cos, first_pair + p), sin = load(angles.sin, first_pair + p);
        UNROLL for (int e = 0; e < TABLE_WIDTH; ++e)
          of_pair[p + e] = {is_missing ? NOT_A_NUMBER : Wide(cos[e]), Wide(sin[e])};
      }
    } else {
      const i64 position = position_of(angles, batch, token);
      const i64 fraction =
          FRACTIONAL ? angles.positions[angles.fractions + batch * angles.position_batch_stride + token] : 0;
      UNROLL for (int p = 0; p < PAIRS; ++p)
        of_pair[p] = by_half_turns(half_turns_of<T>(angles, base[p], first_pair + p, position, fraction));
    }
  }

  INLINE void transpose() { UNROLL for (Rotation& rotation : of_pair) rotation.sin = -rotation.sin; }

  // Element e of a packet of the chunk whose elements are value(packet, e), turned.
  template <class Value> INLINE Wide turned(int packet, int e, Value value) const {
    const auto [cos, sin] = of_pair[PACKETS == 1 ? e / 2 : e];
    const Wide own = value(packet, e), other = PACKETS == 1 ? value(0, e ^ 1) : value(PACKETS - 1 - packet, e);
    const bool is_second = PACKETS == 1 ? e % 2 : packet;
    return fma(own, cos, other * (is_second ? sin : -sin));
  }
};
