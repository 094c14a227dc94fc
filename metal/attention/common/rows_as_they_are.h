// The free functions of token_tile.h, for a path that multiplies rows and weights just as its lanes hold them.
#pragma once

#include "attention/common/fragment.h"

namespace ua {

template <int Dim>
UA_INLINE Operand<Dim> for_products(Operand<Dim> operand, Lane) {
  return operand;
}

template <int Dim>
UA_INLINE void end_products(thread Accumulator<Dim>&, Lane) {}

template <class Tile, int Dim>
UA_INLINE void accumulate_unrounded(const thread Tile& tile, thread Accumulator<Dim>& total, Fragment weights) {
  tile.accumulate(total, weights);
}

}  // namespace ua
