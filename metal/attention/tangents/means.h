// Means under a row's softmax, of values that arrive a tile at a time.
//
// Every tangent needs its values less their mean. That cancels where one key has nearly all the weight, or where the
// values share a large part. So sums are kept about a centre, which follows the mean, and the two are never added.
#pragma once

#include "attention/common/softmax.h"
#include "attention/tangents/score_function.h"

namespace ua {

// A value for each score of a fragment, which is 0 where that is hidden.
struct Samples {
  TwoFloats at[kScores];

  static UA_INLINE Samples of(const thread DualLogits& logits) {
    Samples samples;
    UA_UNROLL for (int e = 0; e < kScores; ++e) samples.at[e] = logits.motion[e].tlogit;
    return samples;
  }

  static UA_INLINE Samples of(Fragment values) {
    Samples samples;
    UA_UNROLL for (int e = 0; e < kScores; ++e) samples.at[e] = {values.at[e], 0.0f};
    return samples;
  }
};

UA_INLINE float difference(TwoFloats a, TwoFloats b) { return (a.rounded - b.rounded) + (a.remainder - b.remainder); }

// What one tile does to a row's softmax.
struct SoftmaxStep {
  Fragment weights;
  float rescale;  // for what was summed with earlier weights
  float earlier;  // the lane's earlier weights, rescaled
  float total;    // all weights of the row so far
};

// An `OnlineSoftmax` whose first key is the sink.
struct RowSoftmax {
  OnlineSoftmax online;

  static UA_INLINE RowSoftmax of(float sink, Lane lane) {
    RowSoftmax softmax;
    softmax.online.row_max = sink;
    softmax.online.lane_sum = sink != -INFINITY && lane.column == 0 ? 1.0f : 0.0f;
    return softmax;
  }

  UA_INLINE SoftmaxStep update(Logits logits) thread {
    SoftmaxStep step;
    const float earlier = online.lane_sum;
    step.rescale = online.update(logits, step.weights);
    step.earlier = earlier * step.rescale;
    step.total = sum_over_row(online.lane_sum);
    return step;
  }

  UA_INLINE RowEnd finish() const thread { return online.finish(-INFINITY); }
};

// What one tile does to a `RunningMean`.
struct Deviations {
  Fragment of_tile;  // from the new centre
  float shift;       // what each earlier deviation has grown by
  float earlier;     // the lane's weighted sum of those, rescaled, before they grew
};

// All lanes of the SIMD group must call its functions.
struct RunningMean {
  float centre;    // at first the sink's value
  float lane_sum;  // of the weighted deviations

  UA_INLINE Deviations update(SoftmaxStep step, Samples values) thread {
    float sum = step.earlier * centre;
    UA_UNROLL for (int e = 0; e < kScores; ++e) sum = fma(step.weights.at[e], values.at[e].rounded, sum);
    sum = sum_over_row(sum);
    const float new_centre = step.total == 0.0f ? centre : precise::divide(sum, step.total);
    Deviations deviations = {{}, centre - new_centre, lane_sum * step.rescale};
    float added = step.earlier * deviations.shift;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      deviations.of_tile.at[e] = difference(values.at[e], {new_centre, 0.0f});
      added = fma(step.weights.at[e], deviations.of_tile.at[e], added);
    }
    centre = new_centre;
    lane_sum = deviations.earlier + added;
    return deviations;
  }

  UA_INLINE TwoFloats finish(RowEnd end) const thread { return {centre, sum_over_row(lane_sum) * end.factor}; }
};

// Of the values of two `RunningMean`s.
struct RunningCovariance {
  float lane_sum = 0.0f;

  UA_INLINE void update(SoftmaxStep step, Deviations x, Deviations y) thread {
    float added = x.shift * (y.earlier + y.shift * step.earlier) + y.shift * x.earlier;
    UA_UNROLL for (int e = 0; e < kScores; ++e) added += step.weights.at[e] * x.of_tile.at[e] * y.of_tile.at[e];
    lane_sum = fma(lane_sum, step.rescale, added);
  }

  // All lanes of the SIMD group must call it.
  UA_INLINE float finish(RowEnd end, TwoFloats x_mean, TwoFloats y_mean) const thread {
    return sum_over_row(lane_sum) * end.factor - x_mean.remainder * y_mean.remainder;
  }
};

}  // namespace ua
