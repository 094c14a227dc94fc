// Attention on mma.sync.
//
// A block owns BLOCK_Q queries of one head and walks their keys, BLOCK_KV at a time. A warp owns whole rows, so its
// weights go from one product to the next in registers. Shared memory has the queries and one tile each of keys and
// values: values arrive during the product with the keys, and the next keys during the product with the values. Each of
// the two barriers says that one of these has arrived and that all warps have done with the other.
#include "attention/forward_weights.cuh"
#include "attention/mma_tiles.cuh"
#include "attention/results.cuh"

constexpr int THREADS = 32 * WARPS, SLABS = BLOCK_Q / WARPS / 16;
constexpr int HEAD_COLUMNS = tile_columns(HEAD_DIM), VALUE_COLUMNS = tile_columns(VALUE_DIM);
constexpr int WEIGHT_HEADROOM = 8;

struct Shared {
  OperandTile<BLOCK_Q, HEAD_COLUMNS> q;
  OperandTile<BLOCK_KV, HEAD_COLUMNS> k;
  OperandTile<BLOCK_KV, VALUE_COLUMNS> v;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "mma_tiles.py must mirror Shared");
extern __shared__ Shared shared_memory[];

KERNEL __launch_bounds__(THREADS, BLOCKS_PER_SM)
mma_forward(const __grid_constant__ Params p, BlockOrder order, const __grid_constant__ Inputs split_inputs) {
  Shared& shared = *shared_memory;
  const Inputs in = split_inputs.or_own(p);
  const Block block = query_block<BLOCK_Q>(p, order, blockIdx.x);
  const Sequence& sequence = block.sequence;
  if (block.first >= sequence.q_rows) return;
  const Head head = Head::of(p, sequence, block.head);
  const KeySpan span = head.keys_for(block.first, BLOCK_Q);
  const int kv_head = head.kv_index(), own_rows = threadIdx.x / 32 * 16 * SLABS, own_queries = block.first + own_rows;

  Slab<VALUE_COLUMNS> out[SLABS] = {};
  OnlineSoftmax<WEIGHT_HEADROOM> softmax[SLABS];

  if (span.begin < span.end) {
    int j = span.begin / BLOCK_KV * BLOCK_KV;
    shared.q.fetch<THREADS>(query_rows(sequence, in.q.parts, head.index, block.first), HEAD_DIM);
    shared.k.fetch<THREADS>(key_rows(sequence, in.k.parts, kv_head, j), HEAD_DIM);
    const float q_unit = in.q.query_unit(sequence, head.index, block.first);

    for (; j < span.end; j += BLOCK_KV) {
      const float k_unit = in.k.key_unit(sequence, kv_head, j);
      const auto weigher = Weigher<BLOCK_KV>::of(in.v, sequence, kv_head, j);
      wait_for_all_copies();
      shared.v.fetch<THREADS>(key_rows(sequence, in.v.parts, kv_head, j), VALUE_DIM);
      Slab<BLOCK_KV> scores[SLABS];
      find_scores<ceil_div(HEAD_DIM, 16) * 16>(scores, shared.q.rows(own_rows), shared.k.rows(), q_unit * k_unit);

      wait_for_all_copies();
      if (j + BLOCK_KV < span.end)
        shared.k.fetch<THREADS>(key_rows(sequence, in.k.parts, kv_head, j + BLOCK_KV), HEAD_DIM);
      auto place = [&](int s) { return QueriesByKeys::of(own_queries + 16 * s, j); };
      UNROLL for (int s = 0; s < SLABS; ++s) head.to_logits(scores[s], place(s));
      if (!span.is_solid(j, BLOCK_KV))
        UNROLL for (int s = 0; s < SLABS; ++s) head.hide(scores[s], place(s));
      Operand<BLOCK_KV> weights[SLABS];
      float units[SLABS][2];
      UNROLL for (int s = 0; s < SLABS; ++s) {
        float shrink[2];
        if (softmax[s].follow(p, scores[s], shrink)) out[s].scale_rows(shrink);
        weights[s] = weigher.weigh(head, softmax[s], scores[s], place(s), units[s]);
      }
      auto in_registers = [&](auto, int row, int key) { return weights[row / 16].piece(key); };
      add_product<BLOCK_KV>(out, in_registers, shared.v.columns(), units);
    }
  }

  UNROLL for (int s = 0; s < SLABS; ++s)
    write_output(head, softmax[s], block.first + warp_index() * 16 * SLABS + 16 * s, out[s], VALUE_DIM);
}
