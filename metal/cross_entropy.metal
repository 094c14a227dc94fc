// Cross-entropy of [rows, length] logits, or with kGradient its gradient, with the teams and passes of softmax.metal.
//
// The gradient is a softmax with another last step, and needs nothing from the forward pass. A segment's summary has a
// third number: what smoothing adds to the loss. Threadgroup memory holds the partial results of those reductions.

#include "row_walk.h"

namespace ua {

struct LossShared {
  Shared walk;
  float smoothings[kThreads / kLanes];
};

UA_INLINE float capped(const thread Arguments& args, float x) {
  // tanh is 1 in float32 from 10 on, and may be computed from exponentials that overflow.
  const float ratio = x * args.inverse_softcap;
  return kSoftcap ? args.softcap * precise::tanh(ratio > 10.0f ? 10.0f : ratio < -10.0f ? -10.0f : ratio) : x;
}

UA_INLINE void load_capped(thread Chunk& chunk, const thread Arguments& args, Place place, long start) {
  UA_UNROLL for (int i = 0; i < kVectors; ++i) {
    const long position = start + i * place.step;
    chunk.x[i] = place.load(args.logits, position, -INFINITY);
    UA_UNROLL for (int e = 0; e < 4; ++e) {
      if (kSoftcap && position + e < place.end) chunk.x[i][e] = capped(args, chunk.x[i][e]);
    }
  }
}

// Distances from the target's logit keep their digits when all logits are large.
UA_INLINE float smoothing_of(const thread Chunk& chunk, Place place, long start, float origin, float uniform) {
  float sum = 0.0f;
  UA_UNROLL for (int i = 0; i < kVectors; ++i) {
    UA_UNROLL for (int e = 0; e < 4; ++e) {
      if (start + i * place.step + e < place.end) sum += (origin - chunk.x[i][e]) * uniform;
    }
  }
  return sum;
}

UA_INLINE void cross_entropy(const thread Arguments& args, Thread t, threadgroup LossShared& shared) {
  const Team team = {1, args.team_depth};
  const int member = t.index % team.depth;
  const long row = long(t.group.y) * (kThreads / team.depth) + t.index / team.depth;
  const bool has_row = row < args.rows;
  const long target = has_row ? long(args.target[row]) : args.ignore_index;
  const bool is_counted = target != args.ignore_index;
  const bool is_valid = is_counted && target >= 0 && target < args.length;
  const float chosen = is_valid && !kGradient ? capped(args, float(*args.logits.at(row, target))) : 0.0f;

  const long segment_start = t.group.x * args.segment_length;
  const long end = has_row ? min(segment_start + args.segment_length, args.length) : 0;
  const Place place = {row, 0, 1, end, team.depth * 4};
  const long first = segment_start + member * 4;
  const int span = kVectors * place.step;

  Chunk chunk;
  Summary summary = {-FLT_MAX, 0.0f};
  float smoothing = 0.0f;
  if (kReadsSummaries) {
    for (int segment = member; has_row && segment < args.segments; segment += team.depth) {
      const device float* saved = args.saved_summaries + (row * args.segments + segment) * 3;
      summary.add(Summary{saved[0], saved[1]});
      smoothing += saved[2];
    }
  } else {
    for (long start = first; is_valid && start < end; start += span) {
      load_capped(chunk, args, place, start);
      summary.add(chunk);
      if (kSmooths) smoothing += smoothing_of(chunk, place, start, max(chosen, -FLT_MAX), args.uniform);
    }
  }
  summary.share(team, t, shared.walk);
  if (kSmooths) smoothing = team.reduce<Sum>(smoothing, t, shared.smoothings);
  if (!has_row) return;

  if (kWritesSummaries) {
    if (member != 0) return;
    device float* saved = args.summaries.data + (row * args.segments + t.group.x) * 3;
    saved[0] = summary.row_max, saved[1] = summary.sum, saved[2] = smoothing;
    return;
  }
  const float log_sum = precise::log(summary.sum), lse = summary.row_max + log_sum;
  const float of_z = args.z_loss != 0.0f ? args.z_loss * lse : 0.0f;
  const float otherwise = is_counted ? NAN : 0.0f;
  if (!kGradient) {
    const float loss = (summary.row_max - chosen) + log_sum + smoothing + (args.z_loss != 0.0f ? of_z * lse : 0.0f);
    if (member == 0) *args.losses.at(row) = is_valid ? loss : otherwise;
    return;
  }

  const float dloss = *args.dloss.at(args.is_reduced ? 0 : row);
  const float weight = args.is_mean ? precise::divide(dloss, args.divisor[0]) : dloss;
  const float scale = precise::divide(1.0f + 2.0f * of_z, summary.sum);
  const bool in_registers = !kReadsSummaries && args.segment_length <= span;
  for (long start = first; start < end; start += span) {
    if (is_valid && !in_registers) load_capped(chunk, args, place, start);
    UA_UNROLL for (int i = 0; i < kVectors; ++i) {
      const long position = start + i * place.step;
      float4 result = otherwise;
      if (is_valid) {
        float4 wanted;
        UA_UNROLL for (int e = 0; e < 4; ++e) wanted[e] = position + e == target ? args.at_target : args.uniform;
        const float4 ratio = chunk.x[i] * args.inverse_softcap;
        result = (precise::exp(chunk.x[i] - summary.row_max) * scale - wanted) * weight;
        if (kSoftcap) result *= 1.0f - ratio * ratio;
      }
      place.store(args.dlogits, position, result);
    }
  }
}

}  // namespace ua
