// Attention without tensor cores: any dtype and head dim, on any GPU.
//
// A block owns ROWS queries of one head and walks their keys, 64 at a time. Sixteen neighbouring lanes share a row.
// Shared memory and its barriers are those of `PlainProducts`.
#include "attention/plain_tiles.cuh"

KERNEL __launch_bounds__(PLAIN_THREADS) plain_forward(const __grid_constant__ Params p, BlockOrder order) {
  using Tile = PlainTile<ROWS>;
  __shared__ PlainProducts<ROWS> products;
  const Block block = query_block<ROWS>(p, order, blockIdx.x);
  const Sequence& sequence = block.sequence;
  const Head head = Head::of(p, sequence, block.head);
  const KeySpan span = head.keys_for(block.first, ROWS);

  PlainResult<ROWS, VALUE_DIM> out;
  Wide top[Tile::OWN_ROWS], sum[Tile::OWN_ROWS] = {};
  UNROLL for (Wide& x : top) x = -INF;

  for (int j = span.begin / PLAIN_COLUMNS * PLAIN_COLUMNS; overlaps(span, j, PLAIN_COLUMNS); j += PLAIN_COLUMNS) {
    Tile scores = products.scores<HEAD_DIM>(query_rows(sequence, p.q, head.index, block.first),
                                            key_rows(sequence, p.k, head.kv_index(), j));
    UNROLL for (int r = 0; r < Tile::OWN_ROWS; ++r) {
      const int query = block.first + Tile::row(r);
      Wide highest = top[r], unused, tile_sum = 0;
      UNROLL for (int c = 0; c < 4; ++c) {
        const int key = j + Tile::score_column(c);
        Wide& x = scores.at[r][c];
        x = head.visible(query, key) ? head.logit(x, head.bias(query, key), query, key, unused) : -Wide(INF);
        highest = max(highest, x);
      }
      highest = reduce_lanes<16>(highest, Max());
      const Wide base = highest == -INF ? 0 : highest;  // -inf - -inf would be NaN
      UNROLL for (int c = 0; c < 4; ++c) {
        const Wide weight = fast_exp((scores.at[r][c] - base) * logit_unit(p));
        tile_sum += weight;
        scores.at[r][c] = head.kept(query, j + Tile::score_column(c)) ? weight : 0;
      }
      const Wide shrink = fast_exp((top[r] - base) * logit_unit(p));
      top[r] = highest;
      sum[r] = sum[r] * shrink + tile_sum;
      out.scale_row(r, shrink);
    }
    products.add_weighted(out, scores, key_rows(sequence, p.v, head.kv_index(), j));
  }

  UNROLL for (int r = 0; r < Tile::OWN_ROWS; ++r) {
    const int query = block.first + Tile::row(r);
    const RowEnd end = finish_row(head, top[r] * logit_unit(p), reduce_lanes<16>(sum[r], Sum()));
    out.scale_row(r, end.factor);
    if (p.lse && query < sequence.q_rows && threadIdx.x % 16 == 0)
      p.lse[sequence.row_index(p, head.index, query)] = end.lse;
  }
  out.write(query_results(sequence, p.out, head.index, block.first));
}
