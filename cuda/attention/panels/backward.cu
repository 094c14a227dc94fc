// The gradients of wide float32 heads.
//
// Some blocks own OWN_ROWS keys and sum their dk and dv, while STEP queries pass at a time. The others own queries and
// sum their dq, while keys pass. That is seven products and not five, but a single head has twice the blocks, none
// waits for another, and no gradient is added to in memory. Warps own panels of columns (panel.cuh), and share the work
// on the scores (exchange.cuh, which has the three barriers of a step). q·k has the bits that it has in forward.cu.
//
// Shared memory has one step of the passing tokens, and the own ones unless registers do. There is no room for a second
// step, so a warp moves one of its two passing panels to registers, and fetches the next during the work on the scores.
//
// Where one walk is more than an SM's share of the work, several blocks each take a split of it, and `sum_parts` adds
// up their results in order. With STORES_DSCORES all blocks own keys, and leave the gradients of the scores for dq.cu.
#include "attention/common/backward_weights.cuh"
#include "attention/common/gradient_parts.cuh"
#include "attention/common/transposed_walk.cuh"
#include "attention/panels/exchange.cuh"

static_assert(TURNS == 1);

struct Shared {
  WarpPanels<HEAD_DIM> qk[WARPS];
  WarpPanels<VALUE_DIM> dout_v[WARPS];
  Exchange scores, dweights;  // they become the weights, and the gradient of the scores
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must mirror Shared");
extern __shared__ Shared shared_memory[];

// A block's split of its walk, and where its sums go: to the gradient itself, if there is no other split.
struct Split {
  const GradientParts& parts;
  int number;

  INLINE Strided<float> own(const Strided<float>& all) const { return part_number(number, all); }

  INLINE auto keys_for(const Head& head, int i) const {
    return TileWalk<STEP>::of(head, i, OWN_ROWS).splits(number, number + 1, parts.count);
  }

  INLINE auto queries_for(const Params& p, const Block& block) const {
    const auto& [sequence, head, j, earlier] = block;
    if constexpr (WALKS_HAVE_HOLES) {
      return SparseQueryTile<STEP>::of<STEP>(p, sequence, head, j, OWN_ROWS, number, parts.count);
    } else {
      const auto all = TransposedIntervalWalk<STEP>::of<STEP>(p, sequence, head, j, OWN_ROWS);
      return TransposedSplit<STEP>::of(p, all, number, parts.count);
    }
  }
};

// What a score needs of its query. It is loaded well before it is used.
struct QueryTerms {
  float lse, delta;
  TokenNote q, dout;

  static INLINE QueryTerms of(const Params& p, const auto& q, const auto& dout, int head, int i) {
    const i64 row = q.sequence.row_index(p, head, min(i, q.sequence.q_len - 1));
    return {p.lse[row], p.delta[row], q.note(head, i), dout.note(head, i)};
  }
};

// The final weight of a visible key, and the gradient of scale * q·k.
struct ScoreGradient {
  float weight = 0, dscore = 0;

  static INLINE ScoreGradient of(const Head& head, int i, int j, QueryTerms query, KeyNotes key, float qk,
                                 float dout_v) {
    const Params& p = head.p;
    const auto score_function = ScoreFunction::of(head);
    float derivative, logit = score_function.logit(qk * (query.q.descale() * key.k.descale()), i, j, derivative);
    if (needs_rebase(query.lse)) logit = Rebase::of(p, head.sequence.row_index(p, head.index, i))(p, logit);
    const float weight = weight_of(p, logit, weight_shift(query.lse));
    const float dweight = dout_v * (query.dout.descale() * key.v.descale());
    const float dlogit = score_function.dlogit(weight, dweight, query.delta, i, j);
    return {score_function.final_weight(weight, i, j), score_function.dscore(dlogit, derivative)};
  }
};

INLINE void sum_dk_and_dv(const Params& p, const F16x2Inputs& in, const Block& block, Split split, Shared& shared,
                          float* stored_dscores) {
  const Sequence& sequence = block.sequence;
  if (block.first >= sequence.kv_rows) return;
  const auto walk = split.queries_for(p, block);
  PanelSums<HEAD_DIM> dk;
  PanelSums<VALUE_DIM> dv;

  if (!walk.is_empty()) {
    const QueryOperands<HEAD_DIM> q{p, sequence, {p.q, in.q}};
    const QueryOperands<VALUE_DIM> dout{p, sequence, {p.dout, in.dout}};
    const auto kv = kv_operands(p, in, sequence, block.head);
    OwnPanel<HEAD_DIM> k{shared.qk[warp_index()]};
    OwnPanel<VALUE_DIM> v{shared.dout_v[warp_index()]};
    auto fetch = [&](auto& own, const auto& from, const QueryTile<STEP>& tile) {
      if (tile.exists()) own.shared.passing().fetch(from.rows(tile.head, tile.first));
      commit_copies();
    };
    k.load([&](auto& to, int row) { to.fetch(kv.keys(block.first + row)); });
    v.load([&](auto& to, int row) { to.fetch(kv.values(block.first + row)); });
    fetch(v, dout, walk.begin()), fetch(k, q, walk.begin());
    const Pair pair = Pair::of(0);
    const int j = block.first + pair.row();
    const KeyNotes key = kv.notes(j);

    for (auto tile = walk.begin(); tile.exists();) {
      const auto next = tile.next();
      HeldPanel<VALUE_DIM> held_dout;
      wait_for_panel<1>();
      v.multiply_passing<true>(shared.dweights, [&] { held_dout.read(v.shared.passing()), fetch(v, dout, next); });
      QueryTerms queries[2];
      UNROLL for (int e = 0; e < 2; ++e)
        queries[e] = QueryTerms::of(p, q, dout, tile.head, tile.first + pair.column(e));
      wait_for_panel<1>();
      k.multiply_passing<true>(shared.scores, [] {});
      __syncthreads();

      if (Pair::exists()) {
        const Head head{p, sequence, tile.head};
        float weights[2], dscores[2];
        shared.scores.add_terms(pair, weights), shared.dweights.add_terms(pair, dscores);
        UNROLL for (int e = 0; e < 2; ++e) {
          const int i = tile.first + pair.column(e);
          ScoreGradient own;
          if (tile.shows(head, i, j)) {
            own = ScoreGradient::of(head, i, j, queries[e], key, weights[e], dscores[e]);
            if constexpr (STORES_DSCORES)
              stored_dscores[sequence.row_index(p, tile.head, i) * p.kv_len + j] = own.dscore;
          }
          weights[e] = own.weight * queries[e].dout.descale(), dscores[e] = own.dscore * queries[e].q.descale();
        }
        shared.scores.put_weights(pair, weights), shared.dweights.put_weights(pair, dscores);
      }
      __syncthreads();

      dk.add(shared.dweights.weights(), k.shared.passing());
      fetch(k, q, next);
      const Weights weights = shared.scores.weights();
      __syncthreads();
      dv.add(weights, held_dout);
      tile = next;
    }
  }
  dk.write(key_results(sequence, split.own(split.parts.of_ds), block.head, block.first), p.scale);
  dv.write(key_results(sequence, split.own(split.parts.of_p), block.head, block.first),
           ScoreFunction::weight_factor(p));
}

INLINE void sum_dq(const Params& p, const F16x2Inputs& in, const Block& block, Split split, Shared& shared) {
  const Sequence& sequence = block.sequence;
  if (block.first >= sequence.q_rows) return;
  const Head head{p, sequence, block.head};
  const auto walk = split.keys_for(head, block.first);
  PanelSums<HEAD_DIM> dq;

  if (!walk.is_empty()) {
    const QueryOperands<HEAD_DIM> queries{p, sequence, {p.q, in.q}};
    const QueryOperands<VALUE_DIM> douts{p, sequence, {p.dout, in.dout}};
    const auto kv = kv_operands(p, in, sequence, head.kv_index());
    OwnPanel<HEAD_DIM> q{shared.qk[warp_index()]};
    OwnPanel<VALUE_DIM> dout{shared.dout_v[warp_index()]};
    auto fetch_keys = [&](const KeyTile<STEP>& tile) {
      if (tile.exists()) q.shared.passing().fetch(kv.keys(tile.first).only(tile.keys_left()));
      commit_copies();
    };
    auto fetch_values = [&](const KeyTile<STEP>& tile) {
      if (tile.exists()) dout.shared.passing().fetch(kv.values(tile.first).only(tile.keys_left()));
      commit_copies();
    };
    q.load([&](auto& to, int row) { to.fetch(queries.rows(head.index, block.first + row)); });
    dout.load([&](auto& to, int row) { to.fetch(douts.rows(head.index, block.first + row)); });
    fetch_values(walk.begin()), fetch_keys(walk.begin());
    const Pair pair = Pair::of(0);
    const int i = block.first + pair.row();
    const QueryTerms query = QueryTerms::of(p, queries, douts, head.index, i);

    for (const auto tile : walk) {
      const auto next = tile.next();
      KeyNotes keys[2];
      UNROLL for (int e = 0; e < 2; ++e) keys[e] = kv.notes(tile.first + pair.column(e));
      wait_for_panel<1>();
      dout.multiply_passing(shared.dweights, [&] { fetch_values(next); });
      HeldPanel<HEAD_DIM> held_k;
      wait_for_panel<1>();
      q.multiply_passing(shared.scores, [&] { held_k.read(q.shared.passing()), fetch_keys(next); });
      __syncthreads();

      if (Pair::exists()) {
        float scores[2], dscores[2];
        shared.scores.add_terms(pair, scores), shared.dweights.add_terms(pair, dscores);
        UNROLL for (int e = 0; e < 2; ++e) {
          const int j = tile.first + pair.column(e);
          ScoreGradient own;
          if (tile.shows(head, i, j)) own = ScoreGradient::of(head, i, j, query, keys[e], scores[e], dscores[e]);
          dscores[e] = own.dscore * keys[e].k.descale();
        }
        shared.dweights.put_weights(pair, dscores);
      }
      __syncthreads();
      const Weights dscores = shared.dweights.weights();
      __syncthreads();
      dq.add(dscores, held_k);
    }
  }
  dq.write(query_results(sequence, split.own(split.parts.of_ds), head.index, block.first), p.scale);
}

// Blocks that own keys are numbered first. The grid starts at `first_number`, so that the longer walks do.
KERNEL __launch_bounds__(THREADS, BLOCKS_PER_SM)
panels_backward(const __grid_constant__ Params p, BlockOrder key_order, BlockOrder query_order, int first_number,
                const __grid_constant__ GradientParts of_keys, const __grid_constant__ GradientParts of_queries,
                const __grid_constant__ F16x2Inputs in, float* dscores) {
  const int key_blocks = key_order.tiles * key_order.heads * of_keys.count;
  if (const int n = (first_number + blockIdx.x) % gridDim.x; STORES_DSCORES || n < key_blocks) {
    const Block block = key_block<OWN_ROWS>(p, key_order, n / of_keys.count);
    sum_dk_and_dv(p, in, block, {of_keys, n % of_keys.count}, *shared_memory, dscores);
  } else {
    const Block block = query_block<OWN_ROWS>(p, query_order, (n - key_blocks) / of_queries.count);
    sum_dq(p, in, block, {of_queries, (n - key_blocks) % of_queries.count}, *shared_memory);
  }
}

KERNEL __launch_bounds__(PARTS_THREADS)
sum_parts(const __grid_constant__ Params p, const __grid_constant__ GradientParts parts) {
  add_up_parts(p, parts, gridDim.y == 2, blockIdx.y);
}
