// A `Stage` with a third tile, for the tangent of the first. Four tiles would not fit at the widest head dims, so tv
// takes the place of v once that has been used.
#pragma once

#include "attention/common/stage.h"
#include "attention/kv/tangents.h"

namespace ua {

struct DualShared {
  Shared values;
  TileMemory<kHeadDim> first_tangent;
};

// Between two `dot`s of one tile, whose slices exchange their sums in the same memory.
UA_INLINE void wait_for_slices() {
  if (kDimSlices > 1) threadgroup_barrier(mem_flags::mem_threadgroup);
}

template <bool kKeysOnRows>
struct DualStage {
  Stage<Tokens<kHeadDim>, Tokens<kValueDim>> tiles;
  TokenTile<kHeadDim, Tokens<kHeadDim>> first_tangent;
  Tokens<kValueDim> second_tangent;

  static UA_INLINE DualStage of(threadgroup DualShared& shared, Thread t) {
    return {Stage<Tokens<kHeadDim>, Tokens<kValueDim>>::of(shared.values, t), {&shared.first_tangent, t}, {}};
  }

  // As `Stage::load`. Where tv is the only tangent nothing needs v, and tv is loaded at once.
  UA_INLINE bool load(Dual<Tokens<kHeadDim>> first, Dual<Tokens<kValueDim>> second, bool lane_sees_any) thread {
    const bool simdgroup_sees_any = simd_any(lane_sees_any);
    if (!tiles.acquire(simdgroup_sees_any)) return false;
    tiles.first.load(first.value);
    if (columns_move()) first_tangent.load(first.tangent);
    tiles.second.load(kKeysOnRows || kWeightsMove ? second.value : second.tangent);
    second_tangent = second.tangent;
    return tiles.publish(simdgroup_sees_any) || replaces_second();
  }

  // Makes tv the second tile. All threads must call it.
  UA_INLINE void turn_to_tv() thread {
    if (!replaces_second()) return;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    tiles.second.load(second_tangent);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // q·k, and tq·k + q·tk.
  UA_INLINE Dual<Fragment> dot_first(const thread Dual<Operand<kHeadDim>>& rows) const thread {
    Dual<Fragment> products = {tiles.first.dot(rows.value), {}};
    if (columns_move()) products.tangent = first_tangent.dot(rows.value);
    if (!rows_move()) return products;
    if (!columns_move()) wait_for_slices();
    const Fragment more = tiles.first.dot(rows.tangent);
    UA_UNROLL for (int e = 0; e < kScores; ++e) products.tangent.at[e] += more.at[e];
    return products;
  }

  // dout·v and dout·tv, for rows that are queries.
  UA_INLINE Dual<Fragment> dot_second(const thread Operand<kValueDim>& dout) thread {
    Dual<Fragment> products = {};
    if (kWeightsMove) products.value = tiles.second.dot(dout);
    turn_to_tv();
    if (kTv) products.tangent = tiles.second.dot(dout);
    return products;
  }

  // The same, for rows that are keys.
  UA_INLINE Dual<Fragment> dot_second(const thread Dual<Operand<kValueDim>>& v) const thread {
    Dual<Fragment> products = {};
    if (kWeightsMove) products.value = tiles.second.dot(v.value);
    if (kWeightsMove && kTv) wait_for_slices();
    if (kTv) products.tangent = tiles.second.dot(v.tangent);
    return products;
  }

  // Adds the tangent of the first tile's weighted sum.
  UA_INLINE void accumulate_first(thread Accumulator<kHeadDim>& total, Dual<Fragment> weights) const thread {
    tiles.first.accumulate(total, weights.tangent);
    if (columns_move()) first_tangent.accumulate(total, weights.value);
  }

  UA_INLINE void accumulate_second(thread Accumulator<kValueDim>& total, Fragment weights,
                                   float rescale = 1.0f) const thread {
    tiles.second.accumulate(total, weights, rescale);
  }

 private:
  static constexpr bool rows_move() { return kKeysOnRows ? kTk : kTq; }
  static constexpr bool columns_move() { return kKeysOnRows ? kTq : kTk; }
  static constexpr bool replaces_second() { return !kKeysOnRows && kWeightsMove && kTv; }
};

using DualKvStage = DualStage<false>;
using DualQueryStage = DualStage<true>;

}  // namespace ua
