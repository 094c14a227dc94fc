// The two tiles of tokens that a step of the walk multiplies the rows with: k and v, or in the dK/dV kernel q and dout.
// All of those kernels' threadgroup memory and its barriers are here, but for the one in `TokenTile::dot`.
#pragma once

#include "attention/common/kv_source.h"
#include "attention/common/score_function.h"
#include "attention/common/token_tile.h"

namespace ua {

struct Shared {
  TileMemory<kHeadDim> first;
  TileMemory<kValueDim> second;
  short votes[2][kSimdgroups];  // steps take turns, so that a skipped one needs a single barrier
};

template <class FirstTokens, class SecondTokens>
struct Stage {
  TokenTile<kHeadDim, FirstTokens> first;     // k or q
  TokenTile<kValueDim, SecondTokens> second;  // v or dout
  threadgroup Shared* shared;
  int turn;

  static UA_INLINE Stage of(threadgroup Shared& shared, Thread t) {
    return {{&shared.first, t}, {&shared.second, t}, &shared, 0};
  }

  // Loads the first kTileColumns of the tokens, and says whether this SIMD group has work to do on them.
  // All threads must call it. One barrier waits for the readers of the last tiles, and another for the copy.
  // A tile of which no lane sees any score is not read.
  UA_INLINE bool load(FirstTokens first_tokens, SecondTokens second_tokens, bool lane_sees_any) thread {
    const bool simdgroup_sees_any = simd_any(lane_sees_any);
    if (!acquire(simdgroup_sees_any)) return false;
    first.load(first_tokens);
    second.load(second_tokens);
    return publish(simdgroup_sees_any);
  }

  UA_INLINE bool load_first(FirstTokens tokens, bool lane_sees_any) thread {
    const bool simdgroup_sees_any = simd_any(lane_sees_any);
    if (!acquire(simdgroup_sees_any)) return false;
    first.load(tokens);
    return publish(simdgroup_sees_any);
  }

  // Whether any SIMD group says yes. It is a barrier.
  UA_INLINE bool vote(bool yes) thread {
    if (first.t.lane == 0) shared->votes[turn][first.t.simdgroup] = short(yes);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    int votes = 0;
    UA_UNROLL for (int i = 0; i < kSimdgroups; ++i) votes |= shared->votes[turn][i];
    turn ^= 1;
    return votes != 0;
  }

  // The two barriers of `load`, for a stage that has more tiles.
  // The walk leaves out the tiles that position hides, so only what is read from memory calls for a vote.
  UA_INLINE bool acquire(bool simdgroup_sees_any) thread {
    if (kMaskHides || kScoreFunctionHides) return vote(simdgroup_sees_any);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return true;
  }

  // Slices of the head dim meet at a barrier in `dot`, which no SIMD group may miss.
  UA_INLINE bool publish(bool simdgroup_sees_any) const thread {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return simdgroup_sees_any || kDimSlices > 1;
  }
};

using KvStage = Stage<Keys, Values>;
using QueryStage = Stage<Tokens<kHeadDim>, Tokens<kValueDim>>;

}  // namespace ua
