// The two tiles that pass by a threadgroup's rows at each step: of k and v, or in the dK/dV kernel of q and dout.
#pragma once

#include "attention/matrix_tile.h"
#include "attention/plain_tile.h"

namespace ua {

template <int Dim>
using Tile = conditional_t<kMatrix, MatrixTile<Dim>, PlainTile<Dim>>;

struct Shared {
  Tile<kHeadDim>::Memory head;
  Tile<kValueDim>::Memory value;
  short votes[2][kSimdgroups];  // steps take turns, so that a skipped one needs a single barrier
};

struct Tiles {
  Tile<kHeadDim> head;    // k or q
  Tile<kValueDim> value;  // v or dout
  int turn;

  static UA_INLINE Tiles of(threadgroup Shared& shared, Thread t) { return {{&shared.head, t}, {&shared.value, t}, 0}; }

  // Whether any SIMD group says yes. It is a barrier.
  UA_INLINE bool vote(bool yes, threadgroup Shared& shared) thread {
    if (head.t.lane == 0) shared.votes[turn][head.t.simdgroup] = short(yes);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    int votes = 0;
    UA_UNROLL for (int i = 0; i < kSimdgroups; ++i) votes |= shared.votes[turn][i];
    turn ^= 1;
    return votes != 0;
  }

  // Loads the first kTileColumns of the given rows, and says whether this SIMD group has work to do on them.
  // All threads must call it. The first barrier waits for the readers of the last tiles, the second for the copy.
  // A tile that a mask or bias hides from the whole threadgroup is not read.
  UA_INLINE bool load(Rows<kHeadDim> head_rows, Rows<kValueDim> value_rows, bool lane_sees_any,
                      threadgroup Shared& shared) thread {
    const bool slab_sees_any = simd_any(lane_sees_any);
    if (!(kMask || kBias)) threadgroup_barrier(mem_flags::mem_threadgroup);
    else if (!vote(slab_sees_any, shared)) return false;
    head.load(head_rows);
    value.load(value_rows);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return slab_sees_any || kParts > 1;  // parts meet at a barrier in `dot`, which no SIMD group may miss
  }
};

}  // namespace ua
