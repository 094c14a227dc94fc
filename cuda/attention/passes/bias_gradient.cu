// The gradient of the bias, for every family of kernels.
//
// A block owns a tile of dbias. It recomputes each tile of scores that the bias's tile is broadcast to, its terms, and
// adds up their gradients in a fixed order. If dbias has too few tiles to fill the GPU, several blocks each take a
// share of the terms, and `sum_shares` adds those up. Shared memory holds the operands, and at last the sum.
#include "attention/passes/logit_gradients.cuh"

// A place among the tiles of scores, or a count of them along each axis.
struct Tiles {
  TILES_FIELDS

  INLINE i64 count() const { return i64(batch) * heads * queries * keys; }
  INLINE Tiles place_of(i64 n) const {
    const u32 head = n / (i64(queries) * keys);
    const i64 tile = n - head * (i64(queries) * keys);
    return {int(head / heads), int(head % heads), int(tile / keys), int(tile % keys)};
  }
};

struct Shares { SHARES_FIELDS };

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

  // A bias that is broadcast along queries or keys gets the sum along that side of the tile.
  const int rows_summed = shares.queries == 1 ? ROWS : 1, columns_summed = shares.keys == 1 ? COLUMNS : 1;
  for (int n = threadIdx.x; n < ROWS * COLUMNS; n += THREADS) {
    const int row = n / COLUMNS, column = n % COLUMNS, i = own.queries * ROWS + row, j = own.keys * COLUMNS + column;
    if (i >= shares.queries || j >= shares.keys) continue;
    Wide total = 0;
    for (int r = row; r < row + rows_summed; ++r) {
      Wide along_row = 0;
      for (int c = column; c < column + columns_summed; ++c) along_row += shared.sums[r][c];
      total += along_row;
    }
    const i64 head = (i64(share) * shares.owned.batch + own.batch) * shares.owned.heads + own.heads;
    const i64 index = (head * shares.queries + i) * shares.keys + j;
    if (shares.count > 1) shares.partial[index] = total;
    else p.dbias.data[index] = narrow<BiasElement>(total);
  }
}

KERNEL __launch_bounds__(THREADS) sum_shares(const __grid_constant__ Params p, const __grid_constant__ Shares shares) {
  const i64 size = i64(shares.owned.batch) * shares.owned.heads * shares.queries * shares.keys;
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= size) return;
  Wide total = 0;
  for (int share = 0; share < shares.count; ++share) total += shares.partial[share * size + index];
  p.dbias.data[index] = narrow<BiasElement>(total);
}
