// The tiles that the kernels of this folder are written in, with or without tensor cores.
//
// A block owns ROWS queries, or with OWNS_KEYS keys, and walks the other side COLUMNS at a time. Every form defines:
//
//   Scores         a thread's share of a tile, in OWN_ROWS rows that it shares with LANES neighbouring lanes. `hidden`
//                  has a bit for each of them that the walk hides, and `may_skip` says that the warp can leave them out
//   Sums<DIM>      a thread's share of a result
//   products       own * transpose(walked)
//   add_weighted   tangents += the tangent of factors * walked. WITH_VALUES, also values += its value
//   for_each_tile  calls `visit(tile, own, walked)` along a walk, with operands that those two take
//   with_tile      calls `visit(own, walked)` for a single tile. f16x2 lacks it
//
// A product with a tangent that the call lacks is left out.
#pragma once
#include "attention/common/head_notes.cuh"
#include "attention/common/transposed_walk.cuh"
#if F16X2_TILES
#include "attention/tangents/f16x2_tiles.cuh"
#elif TENSOR_CORES
#include "attention/tangents/fragment_tiles.cuh"
#else
#include "attention/tangents/simt_tiles.cuh"
#endif

static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must mirror Shared");
static_assert(Scores::SIZE <= 32);

// Where float32 runs as f16x2, each kernel comes a second time in another form, for the heads that f16x2 cannot hold.
INLINE bool is_for_other_form(const Params& p, const Sequence& sequence, int kv_head) {
  return SAME<Element, float> && p.head_notes && HeadNotes::of(p, sequence, kv_head).needs_simt == F16X2_TILES;
}

// The values among a visit's `keys`, after which it may not use their k. Overloaded where that frees shared memory.
template <class Keys> INLINE const auto& on_to_values(const Keys& keys) { return keys.v; }

// A tile of one head's scores, from query i and key j.
struct ScoreTile {
  DualScoreFunction function;
  int i, j;
  u32 hidden;

  template <class WalkTile>
  static INLINE ScoreTile of(const DualScoreFunction& function, const WalkTile& tile, int i, int j) {
    return {function, i, j, Scores::hidden(function.plain.head, tile, i, j)};
  }

  static INLINE int query_offset(int e) { return OWNS_KEYS ? Scores::column(e) : Scores::row(Scores::own_row(e)); }
  static INLINE int key_offset(int e) { return OWNS_KEYS ? Scores::row(Scores::own_row(e)) : Scores::column(e); }
  INLINE int query(int e) const { return i + query_offset(e); }
  INLINE int key(int e) const { return j + key_offset(e); }

  INLINE Logit logit(const Scores& qk, int e) const {
    Logit logit = function.logit(qk.at[e], query(e), key(e));
    if (hidden >> e & 1) logit.logit.value = -INF;
    return logit;
  }
  INLINE Scores logits(Scores qk) const {
    UNROLL for (int e = 0; e < qk.SIZE; ++e) qk.at[e] = logit(qk, e).logit;
    return qk;
  }
  INLINE Scores final_weights(Scores weights) const {
    UNROLL for (int e = 0; e < weights.SIZE; ++e)
      weights.at[e] = function.final_weight(weights.at[e], query(e), key(e));
    return weights;
  }
  INLINE Scores dweights(Scores dout_v) const {
    UNROLL for (int e = 0; e < dout_v.SIZE; ++e) dout_v.at[e] = function.dweight(dout_v.at[e], query(e), key(e));
    return dout_v;
  }
};

// Calls `visit(tile, queries, keys)` for each `ScoreTile` of a block that owns the queries from i on.
template <class Visit> INLINE void for_each_key_tile(const Head& head, int i, Visit visit) {
  const auto function = DualScoreFunction::of(head);
  auto keys_of = [&](const auto& tile) {
    Sequence sequence = head.sequence;
    int kv_head = head.kv_index();
    // Or four addresses are computed once, and take registers throughout the main loop.
    asm volatile("" : "+r"(sequence.index), "+r"(kv_head));
    return KeyRows::of(head.p, sequence, kv_head, tile.first);
  };
  for_each_tile(TileWalk<COLUMNS>::of(head, i, ROWS), QueryRows::of(head, i), keys_of,
                [&](const auto& tile, const auto& queries, const auto& keys) {
                  const auto scores = ScoreTile::of(function, tile, i, tile.first);
                  if (!Scores::may_skip(scores.hidden)) visit(scores, queries, keys);
                });
}

// Of all lanes that share a row.
INLINE Dual row_total(Dual x) {
  return {reduce_lanes<Scores::LANES>(x.value, Sum()), reduce_lanes<Scores::LANES>(x.tangent, Sum())};
}

// The thread's own row r, in a block that owns the queries from i on.
struct OwnRow {
  i64 index;    // in lse and its kin
  bool exists;  // within the sequence's length
  bool stores;  // whether this is the thread to write that entry

  static INLINE OwnRow of(const Head& head, int i, int r) {
    const Sequence& sequence = head.sequence;
    const int query = i + Scores::row(r);
    return {sequence.row_index(head.p, head.index, query), query < sequence.q_len,
            query < sequence.q_rows && threadIdx.x % Scores::LANES == 0 && blockIdx.y == 0};
  }
};
