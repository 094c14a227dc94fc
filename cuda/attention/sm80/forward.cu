// Attention on mma.sync.
//
// A block owns BLOCK_Q queries of one head and walks their keys, BLOCK_KV at a time. A warp owns whole rows, so its
// weights go from one product to the next in registers. Shared memory has the queries and one tile each of keys and
// values: values arrive during the product with the keys, and the next keys during the product with the values. Each of
// the two barriers says that one of these has arrived and that all warps have done with the other.
#include "attention/common/blocks.cuh"
#include "attention/common/forward_weights.cuh"
#include "attention/common/store.cuh"
#include "attention/common/tile_walk.cuh"
#include "attention/sm80/tiles.cuh"

constexpr int THREADS = 32 * WARPS, FRAGMENTS = BLOCK_Q / WARPS / 16;
constexpr int HEAD_COLUMNS = tile_columns(HEAD_DIM), VALUE_COLUMNS = tile_columns(VALUE_DIM);
using Softmax = OnlineSoftmax<SAFE_HEADROOM>;

struct Shared {
  OperandTile<BLOCK_Q, HEAD_COLUMNS> q;
  OperandTile<BLOCK_KV, HEAD_COLUMNS> k;
  OperandTile<BLOCK_KV, VALUE_COLUMNS> v;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must mirror Shared");
extern __shared__ Shared shared_memory[];

KERNEL __launch_bounds__(THREADS, BLOCKS_PER_SM)
mma_forward(const __grid_constant__ Params p, BlockOrder order, const __grid_constant__ F16x2Inputs in) {
  Shared& shared = *shared_memory;
  const Block block = query_block<BLOCK_Q>(p, order, blockIdx.x);
  const Sequence& sequence = block.sequence;
  if (block.first >= sequence.q_rows) return;
  const Head head{p, sequence, block.head};
  const auto score_function = ScoreFunction::of(head);
  const auto walk = TileWalk<BLOCK_KV>::of(head, block.first, BLOCK_Q);
  const auto kv = operand_source(p, in, sequence, head.kv_index());
  const int own_rows = threadIdx.x / 32 * 16 * FRAGMENTS, own_queries = block.first + own_rows;

  Fragment<VALUE_COLUMNS> out[FRAGMENTS] = {};
  Softmax softmax[FRAGMENTS];

  if (!walk.is_empty()) {
    const QueryOperand q{p.q, in.q};
    shared.q.fetch<THREADS>(q.rows(sequence, head.index, block.first), HEAD_DIM);
    shared.k.fetch<THREADS>(kv.keys(walk.begin().first), HEAD_DIM);
    const float q_descale = q.descale(sequence, head.index, block.first);

    for (const auto tile : walk) {
      const float descale = q_descale * kv.key_descale(tile.first);
      const auto forward_weights = ForwardWeights<BLOCK_KV, decltype(kv)>::of(kv, tile.first);
      wait_for_all_copies();
      shared.v.fetch<THREADS>(kv.values(tile.first), VALUE_DIM);
      Fragment<BLOCK_KV> scores[FRAGMENTS];
      find_scores<ceil_div(HEAD_DIM, 16) * 16>(scores, shared.q.rows(own_rows), shared.k.rows(), descale);

      wait_for_all_copies();
      if (!tile.is_last()) shared.k.fetch<THREADS>(kv.keys(tile.next().first), HEAD_DIM);
      auto place = [&](int s) { return QueriesByKeys::of(own_queries + 16 * s, tile.first); };
      UNROLL for (int s = 0; s < FRAGMENTS; ++s) score_function.to_logits(scores[s], place(s));
      if (tile.is_partial())
        UNROLL for (int s = 0; s < FRAGMENTS; ++s) tile.hide(head, scores[s], place(s));

      Operand<BLOCK_KV> weights[FRAGMENTS];
      float descales[FRAGMENTS][2];
      UNROLL for (int s = 0; s < FRAGMENTS; ++s) {
        float rescale[2];
        if (softmax[s].update_max(p, scores[s], rescale)) out[s].scale_rows(rescale);
        weights[s] = forward_weights.operand(score_function, softmax[s], scores[s], place(s), descales[s]);
      }
      auto in_registers = [&](auto, int row, int key) { return weights[row / 16].piece(key); };
      add_product<BLOCK_KV>(out, in_registers, shared.v.columns(), descales);
    }
  }

  UNROLL for (int s = 0; s < FRAGMENTS; ++s)
    OutputRows::finish(head, softmax[s], block.first + 16 * (warp_index() * FRAGMENTS + s))
        .store<16>(p, out[s], VALUE_DIM);
}
