// The gradient of the bias, for every family of kernels.
//
// A block owns a tile of dbias. It recomputes each tile of scores that the bias's tile is broadcast to, its terms, and
// adds up their gradients in a fixed order. If dbias has too few tiles to fill the GPU, several blocks each take a
// share of the terms, and `sum_shares` adds those up. Shared memory holds the operands, 64 columns at a time, and at
// last the sum.
#include "attention/common/tile_walk.cuh"
#include "attention/simt/gradients.cuh"
#if ARCH >= 80
#include "attention/sm80/gradients.cuh"
#include "attention/sm80/tiles.cuh"
#endif

constexpr int COLUMNS = 64;
using TileOfSums = Wide[ROWS][COLUMNS + 1];

// The two ways to find terms. Each has `Shared`, `add` and `store`.
template <bool TENSOR_CORES> struct Terms;

template <> struct Terms<false> {
  using Shared = SimtProducts<ROWS>;
  using Tile = SimtTile<ROWS>;
  Tile sum;

  INLINE void add(Shared& shared, const Head& head, int i, const KeyTile<COLUMNS>& keys) {
    sum += SimtGradients<ROWS>::of<false>(shared, head, keys, i, keys.first).dlogits;
  }
  INLINE void store(TileOfSums& to) const {
    Tile::each([&](int r, int c) { to[Tile::row(r)][Tile::score_column(c)] = sum.at[r][c]; });
  }
};

#if ARCH >= 80
template <bool TENSOR_CORES> struct Terms {
  struct Shared { OperandTile<ROWS, 64> q, dout; OperandTile<COLUMNS, 64> k, v; };
  Fragment<COLUMNS> sum{};

  static INLINE int own_rows() { return threadIdx.x / 32 * 16; }

  INLINE void add(Shared& shared, const Head& head, int i, const KeyTile<COLUMNS>& keys) {
    const Params& p = head.p;
    const Sequence& sequence = head.sequence;
    const KvSource kv{p, sequence, head.kv_index()};
    const RowTerms terms = RowTerms::of(p, sequence, head.index, i + own_rows());
    Fragment<COLUMNS> scores[1] = {}, dweights[1] = {};
    NO_UNROLL for (int d = 0; d < max(HEAD_DIM, VALUE_DIM); d += 64) {
      auto fetch = [&](auto& tile, auto rows, int dim) { tile.template fetch<THREADS>(rows.from_column(d), dim - d); };
      __syncthreads();
      fetch(shared.q, query_rows(sequence, p.q, head.index, i), HEAD_DIM);
      fetch(shared.k, kv.keys(keys.first), HEAD_DIM);
      fetch(shared.dout, query_rows(sequence, p.dout, head.index, i), VALUE_DIM);
      fetch(shared.v, kv.values(keys.first), VALUE_DIM);
      wait_for_all_copies();
      multiply_add<64>(scores, shared.q.rows(own_rows()), shared.k.rows());
      multiply_add<64>(dweights, shared.dout.rows(own_rows()), shared.v.rows());
    }
    to_gradients<true>(head, keys, scores, dweights, terms, i + own_rows(), keys.first);
    UNROLL for (int e = 0; e < sum.SIZE; ++e) sum.at[e] += dweights[0].at[e];
  }

  INLINE void store(TileOfSums& to) const {
    const auto place = QueriesByKeys::of(own_rows(), 0);
    UNROLL for (int e = 0; e < sum.SIZE; ++e) to[place.query(e)][place.key(e)] = sum.at[e];
  }
};
#endif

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
  using Sum = Terms<TENSOR_CORES>;
  __shared__ union { Sum::Shared operands; TileOfSums sums; } shared;
  const int share = blockIdx.x / shares.owned.count();
  const Tiles own = shares.owned.place_of(blockIdx.x % shares.owned.count());

  Sum sum;
  for (i64 n = share; n < shares.summed.count(); n += shares.count) {
    const Tiles term = shares.summed.place_of(n);
    const Sequence sequence = Sequence::of(p, p.reader_of_bias(own.batch, term.batch));
    const Head head{p, sequence, own.heads + term.heads};
    const int i = (own.queries + term.queries) * ROWS, j = (own.keys + term.keys) * COLUMNS;
    const auto walk = TileWalk<COLUMNS>::of(head, i, ROWS);
    if (walk.visits(j)) sum.add(shared.operands, head, i, walk.tile_at(j));
  }
  __syncthreads();
  sum.store(shared.sums);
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
