// What a patch (patches.cuh) adds to the gradients. A block owns 128 columns of one of them for a tile's tokens:
//
//   dq += dS·K, along a row of tiles        dk += dSᵀ·Q and dv += Pᵀ·dO, down a column
//
// The ring brings the right factor, a tile at a time. The left one goes from the workspace to registers, half a tile
// ahead, and is converted to f16x2 there, with a descale for each row.
#include "attention/common/rows.cuh"
#include "attention/common/score_function.cuh"
#include "attention/panels/patches.cuh"

using Tokens = PartTiles<TILE>;

struct Product {
  const StoredTile* left;
  const TensorMap& right;
  const F16x2Array* of_queries;  // q or dout, if that is the right factor
  const Strided<float>& gradient;
  int dim;
  float factor;
};

template <bool OWNS_KEYS> struct Sums {
  const Params& p;
  const Patch& patch;
  Product product;
  int head, own, first_column;

  // Block `number` of the product's.
  static INLINE Sums of(const Params& p, const Patch& patch, Product product, u32 number) {
    const u32 across = ceil_div(product.dim, TILE), tiles = OWNS_KEYS ? patch.columns : patch.rows;
    return {p, patch, product, int(number / across / tiles), int(number / across % tiles), int(number % across * TILE)};
  }

  INLINE int steps() const { return OWNS_KEYS ? patch.rows : patch.columns; }
  INLINE PatchTile tile_of(int step) const { return {head, OWNS_KEYS ? step : own, OWNS_KEYS ? own : step}; }
  INLINE ScoresTile scores_of(int step) const { return patch.locate(p, tile_of(step)); }

  // The first from `step` on that patch_scores.cu has found.
  INLINE int visited_from(int step) const {
    NO_UNROLL while (step < steps() && !scores_of(step).is_visited()) ++step;
    return from_first_lane(step);
  }

  INLINE void fetch(Writer<Tokens, STAGES> writer) const {
    NO_UNROLL for (int step = visited_from(0); step < steps(); step = visited_from(step + 1)) {
      const ScoresTile tile = scores_of(step);
      const auto source = OWNS_KEYS ? tile.queries(product.right, first_column) : tile.keys(product.right, first_column);
      writer.fill([&](Tokens& to, Barrier& full) { to.load(full, source, product.dim); });
    }
  }

  INLINE Fragment<64> load_left(int step, int half) const {
    return product.left[patch.index_of(tile_of(step))].template load<OWNS_KEYS>(warp_row(), 64 * half);
  }

  INLINE void consume(Reader<Tokens, STAGES> reader, const F16x2Inputs& in) const {
    const bool is_first_patch = (OWNS_KEYS ? patch.first_row : patch.first_column) == 0;
    int step = visited_from(0);
    if (step == steps() && !is_first_patch) return;
    Fragment<TILE> sums{}, more;
    Fragment<64> left{};
    if (step < steps()) left = load_left(step, 0);

    NO_UNROLL while (step < steps()) {
      const ScoresTile tile = scores_of(step);
      const float right_descale = OWNS_KEYS ? tile.query_descale(*product.of_queries) : tile.key_descale(in);
      const int next = visited_from(step + 1);
      const Tokens& right = reader.take();
      UNROLL for (int half = 0; half < 2; ++half) {
        float descales[2];
        find_row_descales(descales, left);
        auto operand = Operand<64>::of(left, descales);
        UNROLL for (auto& part : operand.part) wgmma::pin(part);
        left = load_left(half == 0 ? step : min(next, steps() - 1), 1 - half);
        start_f16x2_product<64, true>(
            more, [&](int part, int k) { return wgmma::columns(operand.part[part], k); },
            [&](int part, int k) { return wgmma::rows(right.part[part], 4 * half + k); });
        wgmma::finish<0>(more, operand.part[0], operand.part[1]);
        UNROLL for (int e = 0; e < sums.SIZE; ++e)
          sums.at[e] += more.at[e] * (descales[sums.half_of(e)] * right_descale);
      }
      reader.release();
      step = next;
    }
    write(sums, is_first_patch);
  }

  // Later patches add to what is there.
  INLINE void write(const Fragment<TILE>& sums, bool is_first_patch) const {
    const ScoresTile tile = scores_of(0);
    const Head& head = tile.head;
    const Rows<float> all = OWNS_KEYS ? key_results(head.sequence, product.gradient, head.kv_index(), tile.j)
                                      : query_results(head.sequence, product.gradient, head.index, tile.i);
    const auto place = FragmentPlace<OWNS_KEYS>::of(warp_row(), first_column);
    auto for_each_pair = [&](auto visit) {
      UNROLL for (int e = 0; e < sums.SIZE; e += 2)
        if (place.row_of(e) < all.count && place.column_of(e) < product.dim)
          visit(e, *reinterpret_cast<float2*>(all[place.row_of(e)] + place.column_of(e)));
    };
    float2 earlier[TILE / 4] = {};
    if (!is_first_patch) for_each_pair([&](int e, const float2& pair) { earlier[e / 2] = pair; });
    for_each_pair([&](int e, float2& pair) {
      pair = {earlier[e / 2].x + sums.at[e] * product.factor, earlier[e / 2].y + sums.at[e + 1] * product.factor};
    });
  }
};

// Blocks are numbered through dq, dk and dv. Those with the longer walks start first.
KERNEL __launch_bounds__(THREADS, 1)
    patch_sums(const __grid_constant__ Params p, const __grid_constant__ Patch patch,
               const __grid_constant__ F16x2Inputs in, const __grid_constant__ TensorMap q,
               const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap dout) {
  const int dq_blocks = patch.heads * patch.rows * ceil_div(HEAD_DIM, TILE);
  const int dk_blocks = patch.heads * patch.columns * ceil_div(HEAD_DIM, TILE);
  const int number = (blockIdx.x + (patch.rows > patch.columns ? dq_blocks : 0)) % gridDim.x;
  auto with_sums = [&](auto visit) {
    if (number < dq_blocks)
      return visit(Sums<false>::of(p, patch, {patch.dscores, k, nullptr, p.dq, HEAD_DIM, p.scale}, number));
    if (number < dq_blocks + dk_blocks)
      return visit(Sums<true>::of(p, patch, {patch.dscores, q, &in.q, p.dk, HEAD_DIM, p.scale}, number - dq_blocks));
    const Product dv{patch.weights, dout, &in.dout, p.dv, VALUE_DIM, ScoreFunction::weight_factor(p)};
    visit(Sums<true>::of(p, patch, dv, number - dq_blocks - dk_blocks));
  };
  run_block<Tokens>(
      PARTS, [&](auto writer) { with_sums([&](const auto& sums) { sums.fetch(writer); }); },
      [&](auto reader) { with_sums([&](const auto& sums) { sums.consume(reader, in); }); });
}
