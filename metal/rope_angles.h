// What RoPE's kernels share: the slots that a head's vector falls into, and each slot's sines and cosines.
#pragma once

#include "core/vector.h"

namespace ua {

// A frequency as a 96-bit fraction of a turn per position. Its product with a position wraps around as the angle does,
// so the angle is as accurate at position 10^7 as at 10.
struct Turns {
  ulong high;
  uint low;

  // In radians, from -pi to pi.
  UA_INLINE float angle_at(long position) const thread {
    const ulong turns = ulong(position) * high + ulong((position >> 32) * long(low));
    return float(int(turns >> 32)) * (M_PI_F / 2147483648.0f);
  }
};

constant constexpr int kFractionBits = 52;  // of a position (angles.py)

// From a table that the host has made (angles.py). For a position's fraction, `skip` is the number of pairs.
template <class Word>
UA_INLINE float angle_of(const device Word* table, int pair, long position, int skip) {
  pair += skip;
  return Turns{ulong(table[2 * pair]), uint(ulong(table[2 * pair + 1]) >> 32)}.angle_at(position);
}

// The binary fraction of 1 / 2pi, as far as the largest float needs it.
constant constexpr uint kTurnsPerRadian[8] = {0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u,
                                              0x36d8a566u, 0x4f10e410u, 0x7f9458eau, 0u};

// 32 bits of that fraction, from bit `first` on. Those before its point are zeros.
UA_INLINE ulong bits_of_turns_per_radian(int first) {
  const int word = first >> 5;
  const ulong high = word < 0 ? 0u : kTurnsPerRadian[word], low = word < -1 ? 0u : kTurnsPerRadian[word + 1];
  return ((high << 32 | low) << (first & 31)) >> 32;
}

// From radians per position, which are significand * 2^exponent. The first `exponent` bits of 1 / 2pi would only add
// whole turns, so the significand is multiplied by the 128 bits after those.
UA_INLINE float angle_of(const device float* radians, int pair, long position, int skip) {
  const float frequency = radians[pair];
  if (!isfinite(frequency)) return NAN;
  const uint bits = as_type<uint>(frequency);
  const ulong significand = (bits & 0x7fffffu) | 0x800000u;
  const int exponent = int(bits >> 23 & 0xffu) - 150 - (skip > 0 ? kFractionBits : 0);
  ulong products[4];
  UA_UNROLL for (int i = 0; i < 4; ++i) products[i] = significand * bits_of_turns_per_radian(exponent + 32 * i);
  const ulong low = products[2] + (products[3] >> 32);
  const float angle = Turns{(products[0] << 32) + products[1] + (low >> 32), uint(low)}.angle_at(position);
  return frequency < 0.0f ? -angle : angle;
}

struct Rotation {
  float4 cos, sin;
};

// A slot's elements.
struct Halves {
  float4 low, high;
};

// Four pairs, or past the rotated part eight elements. They are two vectors, which start at these columns.
struct Slot {
  int first_pair, pairs;
  int low_start, low_count, high_start, high_count;

  template <class T>
  UA_INLINE Halves load(const device T* row, long stride) const thread {
    return {load4(row + low_start * stride, stride, low_count, 0.0f),
            load4(row + high_start * stride, stride, high_count, 0.0f)};
  }

  template <class T>
  UA_INLINE void store(device T* row, long stride, Halves x) const thread {
    store4(row + low_start * stride, stride, low_count, x.low);
    store4(row + high_start * stride, stride, high_count, x.high);
  }

  UA_INLINE Halves turned(Halves x, Rotation by) const thread {
    if (pairs <= 0) return x;
    const float4 a = kInterleaved ? float4(x.low.x, x.low.z, x.high.x, x.high.z) : x.low;
    const float4 b = kInterleaved ? float4(x.low.y, x.low.w, x.high.y, x.high.w) : x.high;
    const float4 new_a = a * by.cos - b * by.sin, new_b = a * by.sin + b * by.cos;
    if (!kInterleaved) return {new_a, new_b};
    return {float4(new_a.x, new_b.x, new_a.y, new_b.y), float4(new_a.z, new_b.z, new_a.w, new_b.w)};
  }
};

UA_INLINE Slot slot_of(const thread Arguments& args, int index) {
  const int pair = index * 4, pairs = min(args.pairs - pair, 4);
  const bool rotates = pairs > 0, halves = rotates && !kInterleaved;
  const int start = halves ? pair : rotates ? 2 * pair : 2 * args.pairs + (index - (args.pairs + 3) / 4) * 8;
  const int count = halves ? pairs : rotates ? 2 * pairs : args.dim - start;
  return {pair, pairs, start, count, start + (halves ? args.pairs : 4), halves ? pairs : count - 4};
}

// Part 0 is the whole number, and part 1 the fraction.
UA_INLINE long given_position(const thread Arguments& args, int part, long batch, long token) {
  batch *= args.position_step;
  return long(kIsFractional ? *args.positions.at(part, batch, token) : *args.positions.at(batch, token));
}

// The backward pass negates the sine. A row that the tables lack gives NaN.
UA_INLINE Rotation rotation_of(const thread Arguments& args, Slot slot, long batch, long head, long token) {
  if (slot.pairs <= 0) return {float4(1.0f), float4(0.0f)};
  const long position = (kHasPositions ? given_position(args, 0, batch, token) : token) +
                        (kHasOffsets ? long(*args.offsets.at(batch)) : args.offset);
  if (kHasTables) {
    if (kPicksRows && (position < 0 || position >= args.table_rows)) return {float4(NAN), float4(NAN)};
    batch *= args.table_step, head = kHasHeadTables ? head : 0;
    const int pair = slot.first_pair;
    return {load4(args.cos.at(batch, head, position, pair), args.cos.strides[3], slot.pairs, 0.0f),
            load4(args.sin.at(batch, head, position, pair), args.sin.strides[3], slot.pairs, 0.0f) * args.direction};
  }
  float4 angles = 0.0f;
  UA_UNROLL for (int i = 0; i < 4; ++i) {
    if (i >= slot.pairs) continue;
    angles[i] = angle_of(args.freqs, slot.first_pair + i, position, 0);
    if (kIsFractional) {
      angles[i] += angle_of(args.freqs, slot.first_pair + i, given_position(args, 1, batch, token), args.pairs);
    }
  }
  return {precise::cos(angles), precise::sin(angles) * args.direction};
}

}  // namespace ua
