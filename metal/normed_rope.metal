// An RMS norm of each head's vector of [B, H, T, D], then its rotation. Or, with kBackward, their gradients.
//
// A team of kTeam lanes owns one token in up to kHeads heads, one head at a time; each lane has kItems slots of it. No
// other thread touches a lane's elements, which is what makes `out=x` safe. For kWeightGradient a lane keeps a sum over
// its heads, and the threadgroup adds up those of its teams in threadgroup memory, with two barriers for each float4.
// `column_sums.metal` adds up the threadgroups' sums. All sums are in a fixed order.

#include "core/reduce.h"
#include "rope_angles.h"

namespace ua {

struct Shared {
  float4 partials[kThreads / kLanes * kTeam];
};

UA_INLINE Halves operator*(Halves a, Halves b) { return {a.low * b.low, a.high * b.high}; }
UA_INLINE Halves operator*(Halves a, float b) { return {a.low * b, a.high * b}; }
UA_INLINE Halves operator+(Halves a, Halves b) { return {a.low + b.low, a.high + b.high}; }

// Of the products of two vectors' elements, over the team.
UA_INLINE float mean_of(const thread Halves* a, const thread Halves* b, int dim) {
  float sum = 0.0f;
  UA_UNROLL for (int i = 0; i < kItems; ++i) sum += sum_of(a[i].low * b[i].low + a[i].high * b[i].high);
  for (int distance = 1; distance < kTeam; distance *= 2) sum += simd_shuffle_xor(sum, ushort(distance));
  return sum / float(dim);
}

UA_INLINE float4 sum_of_teams(float4 own, Thread t, threadgroup Shared& shared) {
  const float4 sum = Team{kTeam, kThreads / kTeam}.reduce<Sum>(own, t, shared.partials);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return sum;
}

UA_INLINE void normed_rope(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  // A team past the end holds no elements, but stays for the sums, in which all lanes must take part.
  const long own_place = long(t.group.y) * (kThreads / kTeam) + t.index / kTeam;
  const long place = min(own_place, args.batch * args.tokens - 1), batch = place / args.tokens;
  const long token = place - batch * args.tokens;
  const bool exists = own_place == place;
  const int first_head = int(t.group.x) * kHeads;

  Slot slots[kItems];
  Rotation rotations[kItems];
  Halves weight[kItems], dweight[kItems];
  UA_UNROLL for (int i = 0; i < kItems; ++i) {
    slots[i] = slot_of(args, i * kTeam + t.index % kTeam);
    rotations[i] = rotation_of(args, slots[i], batch, first_head, token);
    weight[i] = kHasWeight ? slots[i].load(args.weight.at(0), args.weight.strides[0]) : Halves{1.0f, 1.0f};
    dweight[i] = {0.0f, 0.0f};
    if (!exists) slots[i].low_count = slots[i].high_count = 0;
  }

  for (int head = first_head; head < min(first_head + kHeads, args.heads); ++head) {
    Halves unit[kItems], result[kItems];
    UA_UNROLL for (int i = 0; i < kItems; ++i) {
      unit[i] = slots[i].load(args.x.at(batch, head, token), args.x.strides[3]);
    }
    const float scale = 1.0f / precise::sqrt(mean_of(unit, unit, args.dim) + args.eps);
    UA_UNROLL for (int i = 0; i < kItems; ++i) unit[i] = unit[i] * scale;
    if (kBackward) {
      UA_UNROLL for (int i = 0; i < kItems; ++i) {
        const Halves dy = slots[i].load(args.dy.at(batch, head, token), args.dy.strides[3]);
        const Halves unturned = slots[i].turned(dy, rotations[i]);
        if (kWeightGradient && exists) dweight[i] = dweight[i] + unturned * unit[i];
        result[i] = unturned * weight[i];
      }
      const float along = mean_of(result, unit, args.dim);
      UA_UNROLL for (int i = 0; i < kItems; ++i) result[i] = (result[i] + unit[i] * -along) * scale;
    } else {
      UA_UNROLL for (int i = 0; i < kItems; ++i) result[i] = slots[i].turned(unit[i] * weight[i], rotations[i]);
    }
    UA_UNROLL for (int i = 0; i < kItems; ++i) {
      slots[i].store(args.y.at(batch, head, token), args.y.strides[3], result[i]);
    }
  }

  if (!kWeightGradient) return;
  UA_UNROLL for (int i = 0; i < kItems; ++i) {
    const Halves sum = {sum_of_teams(dweight[i].low, t, shared), sum_of_teams(dweight[i].high, t, shared)};
    if (t.index < kTeam) slots[i].store(args.sums.at(t.group.y, t.group.x), 1, sum);
  }
}

}  // namespace ua
