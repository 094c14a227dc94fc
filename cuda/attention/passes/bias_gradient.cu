// The gradient of the bias, for every family of kernels. Shared memory holds the operands, and at last the sum.
#include "attention/passes/logit_gradients.cuh"

#include "attention/passes/bias_sums.cuh"

KERNEL __launch_bounds__(THREADS)
    bias_gradient(const __grid_constant__ Params p, const __grid_constant__ Shares shares) {
  using Gradients = LogitGradients<TENSOR_CORES>;
  __shared__ union { Gradients::Shared operands; WideTile sums; } shared;
  const int share = blockIdx.x / shares.owned.count();
  const Tiles own = shares.owned.place_of(blockIdx.x % shares.owned.count());

  Wide sum[Gradients::SIZE] = {};
  for (i64 n = share; n < shares.summed.count(); n += shares.count) {
    const Tiles term = shares.summed.place_of(n);
    const Sequence sequence = Sequence::of(p, p.reader_of_bias(own.batch, term.batch));
    const Head head{p, sequence, own.heads + term.heads};
    const int i = (own.queries + term.queries) * ROWS, j = (own.keys + term.keys) * COLUMNS;
    const auto walk = TileWalk<COLUMNS>::of(head, i, ROWS);
    if (!walk.visits(j)) continue;
    const auto gradients = Gradients::of(shared.operands, head, i, walk.tile_at(j));
    const auto score_function = ScoreFunction::of(head);
    UNROLL for (int e = 0; e < gradients.SIZE; ++e)
      sum[e] += score_function.dbias(gradients.dlogit(e), gradients.product(e), i + gradients.row(e),
                                     j + gradients.column(e));
  }
  __syncthreads();
  UNROLL for (int e = 0; e < Gradients::SIZE; ++e) shared.sums[Gradients::row(e)][Gradients::column(e)] = sum[e];
  __syncthreads();
  store_share(p, shares, own, share, shared.sums);
}
