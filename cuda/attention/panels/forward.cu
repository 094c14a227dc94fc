// The forward pass of wide float32 heads, for any number of queries.
//
// A block owns OWN_ROWS rows of a KV head's group (decode/group_rows.cuh) and one KV split, and STEP keys pass it at a
// time. Each warp finds its panel's terms of their scores and sums its panel of the result (panel.cuh). In between, the
// block's threads share the softmax, a pair of scores each (exchange.cuh, which has the three barriers of a step).
//
// Shared memory has one step of keys and of values, and the queries unless registers do. A warp fetches its next keys
// as soon as it has its terms, and its next values as soon as it has added these.
#include "attention/decode/group_rows.cuh"
#include "attention/panels/exchange.cuh"

static_assert(ROWS == OWN_ROWS && KEYS == STEP);

struct Shared {
  WarpPanels<HEAD_DIM> qk[WARPS];
  Panel<VALUE_DIM> v[WARPS];
  Exchange exchange;
  float rescales[ROWS];
  RowTotal totals[ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must mirror Shared");
extern __shared__ Shared shared_memory[];

// The online softmax of the row in which a thread has a pair.
struct PairSoftmax {
  float row_max = -INF, sum = 0;  // this lane's share of the sum

  // Logits become weights. Returns the factor for what was summed with earlier ones.
  INLINE float update(float (&x)[2]) {
    const float earlier = row_max;
    row_max = max(row_max, reduce_lanes<ROW_LANES>(max(x[0], x[1]), Max()));
    const float base = row_max == -INF ? 0 : row_max;  // -inf - -inf would be NaN
    const float rescale = row_max == earlier ? 1 : fast_exp(earlier - base);
    UNROLL for (float& logit : x) logit = fast_exp(logit - base);
    sum = fmaf(sum, rescale, x[0] + x[1]);
    return rescale;
  }

  INLINE RowTotal total() const { return {row_max, reduce_lanes<ROW_LANES>(sum, Sum())}; }
};

INLINE void rescale(PanelSums<VALUE_DIM>& out, const Shared& shared) {
  UNROLL for (int s = 0; s < FRAGMENTS; ++s) {
    const float factors[2] = {shared.rescales[own_row(s, 0)], shared.rescales[own_row(s, 1)]};
    out.fragments[s].scale_rows(factors);
  }
}

KERNEL __launch_bounds__(THREADS, BLOCKS_PER_SM)
panels_forward(const __grid_constant__ Params p, const KvSplits splits, const Divisor row_tiles, const Divisor kv_heads,
               const __grid_constant__ F16x2Inputs in) {
  if constexpr (SPLIT_KV) let_next_grid_start();
  Shared& shared = *shared_memory;
  // Under a causal mask the last queries have the most work, so they come first.
  const auto rows = GroupRows::numbered(p, row_tiles, kv_heads, gridDim.x - 1 - blockIdx.x);
  const int split_count = rows.count_splits(splits);
  if (rows.is_spare() || blockIdx.y >= split_count) return;
  const Walk walk = SPLIT_KV ? rows.walk.splits(blockIdx.y, blockIdx.y + 1, split_count) : rows.walk;
  const Sequence& sequence = rows.sequence;

  PanelSums<VALUE_DIM> out;
  PairSoftmax softmax[TURNS];
  if (!walk.is_empty()) {
    const QueryOperands<HEAD_DIM> queries{p, sequence, {p.q, in.q}};
    const auto kv = kv_operands(p, in, sequence, rows.kv_head);
    OwnPanel<HEAD_DIM> q{shared.qk[warp_index()]};
    Panel<VALUE_DIM>& v = shared.v[warp_index()];
    auto fetch_keys = [&](const KeyTile<KEYS>& tile) {
      if (tile.exists()) q.shared.passing().fetch(kv.keys(tile.first).only(tile.keys_left()));
      commit_copies();
    };
    auto fetch_values = [&](const KeyTile<KEYS>& tile) {
      if (tile.exists()) v.fetch(kv.values(tile.first).only(tile.keys_left()));
      commit_copies();
    };
    q.load([&](Panel<HEAD_DIM>& to, int first) {
      auto row_at = [&](int row) { return queries.rows(rows.head(first + row), rows.query(first + row)).first; };
      to.fetch(row_at, sequence.q_len * GROUP - rows.first - first);
    });
    fetch_keys(walk.begin()), fetch_values(walk.begin());
    float q_descales[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; ++turn)
      q_descales[turn] = queries.note(rows.head(Pair::of(turn).row()), rows.query(Pair::of(turn).row())).descale();

    for (const auto tile : walk) {
      const auto next = tile.next();
      const int keys[2] = {tile.first + Pair::of(0).column(0), tile.first + Pair::of(0).column(1)};
      const KeyNotes notes[2] = {kv.notes(keys[0]), kv.notes(keys[1])};

      wait_for_panel<1>();
      q.multiply_passing(shared.exchange, [&] { fetch_keys(next); });
      __syncthreads();

      UNROLL for (int turn = 0; turn < TURNS && Pair::exists(); ++turn) {
        const Pair pair = Pair::of(turn);
        const int i = rows.query(pair.row());
        const auto score_function = ScoreFunction::of({p, sequence, rows.head(pair.row())});
        float x[2];
        shared.exchange.add_terms(pair, x);
        UNROLL for (int e = 0; e < 2; ++e) {
          x[e] = score_function.logit(x[e] * (q_descales[turn] * notes[e].k.descale()), i, keys[e]);
          if (tile.is_partial() && !tile.shows(score_function.head, i, keys[e])) x[e] = -INF;
        }
        const float factor = softmax[turn].update(x);
        if (pair.leads_row()) shared.rescales[pair.row()] = factor;
        UNROLL for (int e = 0; e < 2; ++e)
          x[e] = score_function.final_weight(x[e], i, keys[e]) * notes[e].weight_factor();
        shared.exchange.put_weights(pair, x);
      }
      __syncthreads();
      const Weights weights = shared.exchange.weights();
      __syncthreads();

      rescale(out, shared);
      wait_for_panel<1>();
      out.add(weights, v);
      fetch_values(next);
    }
  }

  UNROLL for (int turn = 0; turn < TURNS && Pair::exists(); ++turn)
    if (const RowTotal total = softmax[turn].total(); Pair::of(turn).leads_row())
      shared.totals[Pair::of(turn).row()] = total;
  __syncthreads();
  UNROLL for (int s = 0; s < FRAGMENTS; ++s) {
    const PartialOutput<Softmax, out.WIDTH> share{{shared.totals[own_row(s, 0)], shared.totals[own_row(s, 1)]},
                                                  out.fragments[s]};
    const auto own = LaneRows<out.WIDTH>::of(p, rows, 16 * s);
    own.store(p, splits, share, Panel<VALUE_DIM>::first_column(), split_count == 1);
  }
}
