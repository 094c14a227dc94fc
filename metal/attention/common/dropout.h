// Dropout of one head's weights. Without it, this compiles to nothing.
#pragma once

#include "attention/common/sequence.h"
#include "core/random.h"

namespace ua {

struct Dropout {
  DropoutBits bits;

  static UA_INLINE Dropout of(const thread Arguments& args, Head head) {
    if (!kDropout) return {{0, 0}};
    return {DropoutBits::of(kDeviceSeed ? ulong(args.device_seed[0]) : args.seed, head.sequence.index, head.index)};
  }

  // Zeroes what is dropped. The rest still lacks `keep_scale`, which is cheapest to apply to a finished row.
  template <bool kKeysOnRows>
  UA_INLINE void apply(const thread Arguments& args, thread Fragment& values, Place<kKeysOnRows> place) const thread {
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      if (kDropout && bits.at(place.query(e), place.key(e)) < args.drop_below) values.at[e] = 0.0f;
    }
  }

  static UA_INLINE float keep_scale(const thread Arguments& args) { return kDropout ? args.keep_scale : 1.0f; }
};

}  // namespace ua
