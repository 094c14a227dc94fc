// Sums into the gradients of the arrays that `score_mod` reads.
#pragma once

#include "attention/common/score_function.h"
#include "core/exact_sum.h"

namespace ua {

// A lane's consecutive terms for one element. An entry for each head, or for a bucket of distances, takes few atomics.
struct PendingSum {
  long element = 0;
  TwoFloats sum = {0.0f, 0.0f};

  UA_INLINE void add(const thread Arguments& args, LoadGradient load, float dlogit) thread {
    if (load.element != element) flush(args);
    element = load.element;
    sum.add_product(dlogit, load.derivative);
  }

  UA_INLINE void flush(const thread Arguments& args) thread {
    ExactSum::add(args.sums.at(element), isfinite(sum.rounded) ? sum.rounded + sum.remainder : sum.rounded);
    sum = {0.0f, 0.0f};
  }
};

}  // namespace ua
