// dq in 3xTF32 from the gradients of the scores, where backward.cu has stored those: one product and not three.
//
// A block owns OWN_ROWS queries. Each warp reads all of a step's dscores and multiplies them with its own panel of the
// keys, so no warp waits for another.
#include "attention/common/blocks.cuh"
#include "attention/common/tile_walk.cuh"
#include "attention/panels/panel.cuh"

static_assert(IN_TF32);

struct Shared { Panel<HEAD_DIM> keys[WARPS][2]; };
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must mirror Shared");
extern __shared__ Shared shared_memory[];

// For the block's queries, from query `first`. Only those of visible keys have been stored.
INLINE Weights load_dscores(const Head& head, const float* dscores, int first, const KeyTile<STEP>& tile) {
  const Params& p = head.p;
  Weights all;
  UNROLL for (int s = 0; s < FRAGMENTS; ++s) {
    const auto place = QueriesByKeys::of(first + 16 * s, tile.first);
    Fragment<STEP> own;
    UNROLL for (int e = 0; e < own.SIZE; ++e) {
      const int i = place.query(e), j = place.key(e);
      own.at[e] = tile.shows(head, i, j) ? dscores[head.sequence.row_index(p, head.index, i) * p.kv_len + j] : 0;
    }
    all.squares[s] = {narrowed_piece<float>(own, 0), narrowed_piece<float>(own, 8)};
    all.descales[s][0] = all.descales[s][1] = 1;
  }
  return all;
}

KERNEL __launch_bounds__(THREADS, BLOCKS_PER_SM)
panels_dq(const __grid_constant__ Params p, BlockOrder order, const float* dscores) {
  const Block block = query_block<OWN_ROWS>(p, order, blockIdx.x);
  const Head head{p, block.sequence, block.head};
  const KvSource kv{p, block.sequence, head.kv_index()};
  const auto walk = TileWalk<STEP>::of(head, block.first, OWN_ROWS);
  PanelSums<HEAD_DIM> dq;
  if (!walk.is_empty()) {
    auto& keys = shared_memory->keys[warp_index()];
    auto fetch = [&](int stage, const KeyTile<STEP>& tile) {
      if (tile.exists()) keys[stage].fetch(kv.keys(tile.first).only(tile.keys_left()));
      commit_copies();
    };
    int stage = 0;
    fetch(stage, walk.begin());
    for (const auto tile : walk) {
      fetch(stage ^ 1, tile.next());
      const Weights weights = load_dscores(head, dscores, block.first, tile);
      wait_for_panel<1>();
      dq.add(weights, keys[stage]);
      stage ^= 1;
    }
  }
  dq.write(query_results(block.sequence, p.dq, head.index, block.first), p.scale);
}
