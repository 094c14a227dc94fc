// Rotary position embedding of [B, H, T, D]. The backward pass is the same with the sine negated.
//
// A thread owns four pairs of one token in up to kHeads heads, so that it works out each angle once for all of them;
// past the rotated part it owns eight elements, and copies them. No other thread touches its elements, which is what
// makes `out=x` safe. There is no threadgroup memory and no barrier.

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

// From a table that the host has made (angles.py).
template <class Word>
UA_INLINE float angle_of(const device Word* table, int pair, long position) {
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
UA_INLINE float angle_of(const device float* radians, int pair, long position) {
  const float frequency = radians[pair];
  if (!isfinite(frequency)) return NAN;
  const uint bits = as_type<uint>(frequency);
  const ulong significand = (bits & 0x7fffffu) | 0x800000u;
  const int exponent = int(bits >> 23 & 0xffu) - 150;
  ulong products[4];
  UA_UNROLL for (int i = 0; i < 4; ++i) products[i] = significand * bits_of_turns_per_radian(exponent + 32 * i);
  const ulong low = products[2] + (products[3] >> 32);
  const float angle = Turns{(products[0] << 32) + products[1] + (low >> 32), uint(low)}.angle_at(position);
  return frequency < 0.0f ? -angle : angle;
}

struct Rotation {
  float4 cos, sin;
};

// Of the `count` pairs from `pair` on.
UA_INLINE Rotation rotation_of(const thread Arguments& args, long batch, long token, int pair, int count) {
  if (kHasTables) {
    return {load4(args.cos.at(batch * args.batch_step, token, pair), args.cos.strides[2], count, 0.0f),
            load4(args.sin.at(batch * args.batch_step, token, pair), args.sin.strides[2], count, 0.0f)};
  }
  const long position = (kHasPositions ? long(*args.positions.at(batch * args.batch_step, token)) : token) +
                        (kHasOffsets ? long(*args.offsets.at(batch)) : args.offset);
  float4 angles = 0.0f;
  UA_UNROLL for (int i = 0; i < 4; ++i) {
    if (i < count) angles[i] = angle_of(args.freqs, pair + i, position);
  }
  return {precise::cos(angles), precise::sin(angles)};
}

UA_INLINE void rope(const thread Arguments& args, Thread t) {
  // A threadgroup takes a run of (batch, token) places, and its threads cycle through the slots of each.
  const int slots = min(args.slots, int(kThreads)), places = kThreads / slots;
  const long place = long(t.group.y) * places + t.index / slots;
  const int slot = int(t.group.z) * kThreads + t.index % slots;
  if (t.index >= places * slots || slot >= args.slots || place >= args.batch * args.tokens) return;
  const long batch = place / args.tokens, token = place - batch * args.tokens;

  // The thread's elements are two vectors, `low` and `high`, which start at these columns.
  const int pair = slot * 4, pairs = min(args.pairs - pair, 4);
  const bool rotates = pairs > 0, halves = rotates && !kInterleaved;
  const int low_start = halves ? pair : rotates ? 2 * pair : 2 * args.pairs + (slot - (args.pairs + 3) / 4) * 8;
  const int high_start = low_start + (halves ? args.pairs : 4);
  const int low_count = halves ? pairs : rotates ? 2 * pairs : args.dim - low_start;
  const int high_count = halves ? pairs : low_count - 4;

  Rotation by = {float4(1.0f), float4(0.0f)};
  if (rotates) by = rotation_of(args, batch, token, pair, pairs);
  by.sin *= args.direction;

  const int first_head = int(t.group.x) * kHeads;
  for (int head = first_head; head < min(first_head + kHeads, args.heads); ++head) {
    float4 low = load4(args.x.at(batch, head, token, low_start), args.x.strides[3], low_count, 0.0f);
    float4 high = load4(args.x.at(batch, head, token, high_start), args.x.strides[3], high_count, 0.0f);
    if (rotates) {
      const float4 a = kInterleaved ? float4(low.x, low.z, high.x, high.z) : low;
      const float4 b = kInterleaved ? float4(low.y, low.w, high.y, high.w) : high;
      const float4 new_a = a * by.cos - b * by.sin, new_b = a * by.sin + b * by.cos;
      low = kInterleaved ? float4(new_a.x, new_b.x, new_a.y, new_b.y) : new_a;
      high = kInterleaved ? float4(new_a.z, new_b.z, new_a.w, new_b.w) : new_b;
    }
    store4(args.y.at(batch, head, token, low_start), args.y.strides[3], low_count, low);
    store4(args.y.at(batch, head, token, high_start), args.y.strides[3], high_count, high);
  }
}

}  // namespace ua
