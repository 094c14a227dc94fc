// The gradient of a tile of logits, computed again from the inputs, for the passes that sum it into something small.
//
// A tile has ROWS queries and COLUMNS keys. Shared memory holds the operands, 64 columns at a time.
#pragma once
#include "attention/common/tile_walk.cuh"
#include "attention/simt/gradients.cuh"
#include "attention/sm80/gradients.cuh"
#include "attention/sm80/tiles.cuh"

constexpr int COLUMNS = 64;
using WideTile = Wide[ROWS][COLUMNS + 1];

// The two ways to find it. A thread has SIZE of the tile's scores, and knows the row and column of each.
template <bool TENSOR_CORES> struct LogitGradients;

template <> struct LogitGradients<false> {
  using Shared = SimtProducts<ROWS>;
  using Tile = SimtTile<ROWS>;
  static constexpr int SIZE = 4 * Tile::OWN_ROWS;
  SimtGradients<ROWS> all;

  static INLINE LogitGradients of(Shared& shared, const Head& head, int i, const KeyTile<COLUMNS>& keys) {
    return {SimtGradients<ROWS>::of<false>(shared, head, keys, i, keys.first)};
  }
  static INLINE int row(int e) { return Tile::row(e / 4); }
  static INLINE int column(int e) { return Tile::score_column(e % 4); }
  INLINE Wide product(int e) const { return all.qk.at[e / 4][e % 4]; }
  INLINE Wide dlogit(int e) const { return all.dlogits.at[e / 4][e % 4]; }
};

template <bool TENSOR_CORES> struct LogitGradients {
  struct Shared { OperandTile<ROWS, 64> q, dout; OperandTile<COLUMNS, 64> k, v; };
  static constexpr int SIZE = Fragment<COLUMNS>::SIZE;
  Fragment<COLUMNS> products, dlogits;

  static INLINE int own_rows() { return threadIdx.x / 32 * 16; }

  static INLINE LogitGradients of(Shared& shared, const Head& head, int i, const KeyTile<COLUMNS>& keys) {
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
    const Fragment<COLUMNS> products = scores[0];
    to_gradients<true>(head, keys, scores, dweights, terms, i + own_rows(), keys.first);
    return {products, dweights[0]};
  }
  static INLINE int row(int e) { return QueriesByKeys::of(own_rows(), 0).query(e); }
  static INLINE int column(int e) { return QueriesByKeys::of(own_rows(), 0).key(e); }
  INLINE Wide product(int e) const { return products.at[e]; }
  INLINE Wide dlogit(int e) const { return dlogits.at[e]; }
};
