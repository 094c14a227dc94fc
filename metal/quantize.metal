// Quantizes groups of elements along the last axis, by the arithmetic that `QuantizeProblem` states.
//
// A team of kTeamLanes lanes owns a group: 32 to 128 elements, or in fp8 a whole row. Each lane keeps its elements in
// registers while the team finds their range, so the input is read once. There is no threadgroup memory and no barrier.

#include "core/e4m3.h"
#include "core/vector.h"

namespace ua {

constant constexpr int kLaneElements = 4 * kLaneQuads;

// A lane's consecutive elements of one group. The grid is (groups of a row, tiles of rows).
struct GroupShare {
  long row;
  int group;
  int column;  // of its first element
  int count;   // it may be 0 or less: past the end of a row, or past the last row
  bool leads;  // it writes the group's scale and bias
  float4 quads[kLaneQuads];
  float low, high;  // of the whole group
  bool is_finite;

  static UA_INLINE GroupShare load(const thread Arguments& args, Thread t) {
    GroupShare share;
    const int first = t.index % kTeamLanes * kLaneElements;
    share.row = long(t.group.y) * (kThreads / kTeamLanes) + t.index / kTeamLanes;
    share.group = int(t.group.x);
    share.column = share.group * args.group_size + first;
    share.count = share.row < args.rows ? args.group_size - first : 0;
    share.leads = share.row < args.rows && first == 0;
    UA_UNROLL for (int c = 0; c < kLaneQuads; ++c) {
      share.quads[c] = load4(args.x.at(share.row, share.column + 4 * c), args.x.strides[1], share.count - 4 * c, 0.0f);
    }
    share.find_range();
    return share;
  }

  UA_INLINE float at(int e) const thread { return quads[e / 4][e % 4]; }

 private:
  // `max` drops a NaN, so a NaN counts as an infinity.
  UA_INLINE void find_range() thread {
    low = INFINITY;
    high = -INFINITY;
    UA_UNROLL for (int e = 0; e < kLaneElements; ++e) {
      low = min(low, at(e));
      high = max(high, isnan(at(e)) ? INFINITY : at(e));
    }
    UA_UNROLL for (int distance = 1; distance < kTeamLanes; distance *= 2) {
      low = min(low, simd_shuffle_xor(low, ushort(distance)));
      high = max(high, simd_shuffle_xor(high, ushort(distance)));
    }
    is_finite = isfinite(low) && isfinite(high);
  }
};

// The end of the range that is farther from zero is the bias, and the scale makes zero a whole number of steps from it.
template <class Args>
UA_INLINE void quantize_affine(const thread Args& args, Thread t) {
  constexpr int kWordElements = 32 / kBits;
  constexpr float kTop = float((1 << kBits) - 1);
  const GroupShare x = GroupShare::load(args, t);
  if (x.count <= 0) return;

  const bool from_low = abs(x.low) > abs(x.high);
  const float width = max(precise::divide(x.high - x.low, kTop), 1e-7f);
  const float edge = from_low ? x.low : x.high, step = from_low ? width : -width;
  const float steps = rint(precise::divide(edge, step));
  const float scale = steps != 0.0f ? precise::divide(edge, steps) : step, bias = steps != 0.0f ? edge : 0.0f;

  UA_UNROLL for (int first = 0; first < kLaneElements; first += kWordElements) {
    uint word = 0;
    UA_UNROLL for (int e = 0; e < kWordElements; ++e) {
      word |= uint(min(max(rint(precise::divide(x.at(first + e) - bias, scale)), 0.0f), kTop)) << (e * kBits);
    }
    *args.data.at(x.row, (x.column + first) / kWordElements) = as_type<int>(word);
  }
  if (!x.leads) return;
  *args.scales.at(x.row, x.group) = T(x.is_finite ? scale : NAN);
  *args.biases.at(x.row, x.group) = T(bias);
}

UA_INLINE void store_bytes(device uint8_t* p, int count, uchar4 bytes) {
  if (count >= 4) *(device packed_uchar4*)p = bytes;
  else for (int i = 0; i < count; ++i) p[i] = bytes[i];
}

// The largest magnitude of a row becomes the largest e4m3. The zeros past a row's end do not change it.
template <class Args>
UA_INLINE void quantize_fp8(const thread Args& args, Thread t) {
  constexpr float kSmallestScale = 7.888609052210118e-31f;  // 2^-100
  const GroupShare x = GroupShare::load(args, t);
  const float scale = max(precise::divide(max(abs(x.low), abs(x.high)), kLargestE4m3), kSmallestScale);
  UA_UNROLL for (int first = 0; first < kLaneElements; first += 4) {
    uchar4 bytes;
    UA_UNROLL for (int e = 0; e < 4; ++e) {
      const float value = x.at(first + e), magnitude = min(precise::divide(abs(value), scale), kLargestE4m3);
      bytes[e] = uchar(to_e4m3(magnitude) | ((as_type<uint>(value) >> 24) & 0x80));
    }
    store_bytes(args.data.at(x.row, x.column + first), x.count - first, bytes);
  }
  if (x.leads) *args.scales.at(x.row) = x.is_finite ? scale : NAN;
}

}  // namespace ua
