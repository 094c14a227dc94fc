// The final weights and the gradient of scale * q·k for a patch (patches.cuh). A block finds one tile of both.
//
// The ring brings 64 channels at a time: first of q and k, and then of dout and v.
#include "attention/common/backward_weights.cuh"
#include "attention/panels/patches.cuh"

constexpr int BAND = 12;  // rows of tiles that are taken side by side, so that the running blocks share their operands

struct Channels {
  PartTiles<64> of_queries, of_keys;

  // Where a consumer's product finds channels 16k to 16k + 15 of a part.
  INLINE auto left() const {
    const int first = (warp_index() / 4 - 1) * 64 * 128;
    return [=, this](int part, int k) { return wgmma::describe(of_queries.part[part], first + 32 * k); };
  }
  INLINE auto right() const {
    return [this](int part, int k) { return wgmma::columns(of_keys.part[part], k); };
  }
};
using ChannelReader = Reader<Channels, STAGES>;

INLINE void add_to(Fragment<TILE>& sum, const Fragment<TILE>& more) {
  UNROLL for (int e = 0; e < sum.SIZE; ++e) sum.at[e] += more.at[e];
}

// With the bits that it has in forward.cu: products of 16 channels add up to a panel's, and those in their order.
INLINE Fragment<TILE> find_qk(ChannelReader& reader) {
  constexpr int SQUARES = ceil_div(HEAD_DIM, 16), PANEL_SQUARES = ceil_div(SQUARES, 8);
  auto multiply = [&](Fragment<TILE>& product, int square) {
    const int k = square % 4;
    if (k == 0) reader.take();
    const auto left = reader.held().left();
    const auto right = reader.held().right();
    start_f16x2_product<16, false>(
        product, [&](int part, int) { return left(part, k); }, [&](int part, int) { return right(part, k); });
    wgmma::finish<0>(product);
    if (k == 3 || square == SQUARES - 1) reader.release();
  };
  Fragment<TILE> sum{}, panel, more;
  NO_UNROLL for (int first = 0; first < SQUARES; first += PANEL_SQUARES) {
    multiply(panel, first);
    UNROLL for (int n = 1; n < PANEL_SQUARES; ++n)
      if (SQUARES % PANEL_SQUARES == 0 || first + n < SQUARES) multiply(more, first + n), add_to(panel, more);
    add_to(sum, panel);
  }
  return sum;
}

INLINE Fragment<TILE> find_dout_v(ChannelReader& reader) {
  Fragment<TILE> sum{}, more;
  NO_UNROLL for (int first = 0; first < VALUE_DIM; first += 64) {
    const Channels& channels = reader.take();
    start_f16x2_product<64, false>(more, channels.left(), channels.right());
    wgmma::finish<0>(more);
    reader.release();
    add_to(sum, more);
  }
  return sum;
}

INLINE void find_tile(const ScoresTile& tile, const F16x2Inputs& in, ChannelReader reader, StoredTile& final_weights,
                      StoredTile& dscores) {
  const Head& head = tile.head;
  const Params& p = head.p;
  const auto place = QueriesByKeys::of(tile.i + warp_row(), tile.j);
  auto of_row = [&](const float* by_query, int half, float past_the_end) {
    const int i = place.row + 8 * half;
    return i < p.q_len ? by_query[head.sequence.row_index(p, head.index, i)] : past_the_end;
  };

  const float qk_descale = tile.query_descale(in.q) * tile.key_descale(in);
  const float lse[2] = {of_row(p.lse, 0, -INF), of_row(p.lse, 1, -INF)};
  Fragment<TILE> scores = find_qk(reader);
  scores.scale_rows({qk_descale, qk_descale});
  const auto score_function = ScoreFunction::of(head);
  const auto derivatives = score_function.to_logits(scores, place);
  if (const auto keys = tile.walk().tile_at(tile.j); keys.is_partial()) keys.hide(head, scores, place);
  if (needs_rebase(lse[0]) || needs_rebase(lse[1])) rebase(head, scores, place);
  const float shifts[2] = {weight_shift(lse[0]), weight_shift(lse[1])};
  Fragment<TILE> sloped_weights;  // times the derivative of their logits
  UNROLL for (int e = 0; e < scores.SIZE; ++e) {
    const float shift = shifts[scores.half_of(e)];
    scores.at[e] = shift == INF ? 0 : weight_of(p, scores.at[e], shift);
    sloped_weights.at[e] = score_function.dscore(scores.at[e], derivatives.at[e]);
  }
  score_function.to_final_weights(scores, place);
  final_weights.store(warp_row(), scores);

  const float dweight_descale = tile.query_descale(in.dout) * tile.value_descale(in);
  const float delta[2] = {of_row(p.delta, 0, 0), of_row(p.delta, 1, 0)};
  Fragment<TILE> gradients = find_dout_v(reader);
  UNROLL for (int e = 0; e < gradients.SIZE; ++e) {
    const float weight = sloped_weights.at[e], dweight = rounded_product(gradients.at[e], dweight_descale);
    const float dscore = score_function.dlogit(weight, dweight, delta[scores.half_of(e)], place.query(e), place.key(e));
    gradients.at[e] = weight == 0 ? 0 : dscore;  // a hidden key's value may be anything
  }
  dscores.store(warp_row(), gradients);
}

KERNEL __launch_bounds__(THREADS, 1)
    patch_scores(const __grid_constant__ Params p, const __grid_constant__ Patch patch,
                 const __grid_constant__ F16x2Inputs in, const __grid_constant__ TensorMap q,
                 const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                 const __grid_constant__ TensorMap dout) {
  const int top = blockIdx.x / (BAND * patch.columns) * BAND, rows = min(BAND, patch.rows - top);
  const int in_band = blockIdx.x - top * patch.columns;
  const PatchTile own{int(blockIdx.y), top + in_band % rows, in_band / rows};
  const ScoresTile tile = patch.locate(p, own);

  auto fetch = [&](Writer<Channels, STAGES> writer) {
    auto all_channels = [&](const TensorMap& of_queries, const TensorMap& of_keys, int dim) {
      NO_UNROLL for (int first = 0; first < dim; first += 64)
        writer.fill([&](Channels& to, Barrier& full) {
          to.of_queries.load(full, tile.queries(of_queries, first), dim);
          to.of_keys.load(full, tile.keys(of_keys, first), dim);
        });
    };
    if (tile.is_visited()) all_channels(q, k, HEAD_DIM), all_channels(dout, v, VALUE_DIM);
  };
  auto consume = [&](ChannelReader reader) {
    const int index = patch.index_of(own);
    if (from_first_lane(tile.is_visited())) find_tile(tile, in, reader, patch.weights[index], patch.dscores[index]);
  };
  run_block<Channels>(2 * PARTS, fetch, consume);
}
