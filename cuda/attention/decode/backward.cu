// The whole backward pass in one kernel, for short sequences and for few queries.
//
// A team takes KEYS keys of one KV head. Each warp owns 16 of them and keeps their dk and dv in registers, while the
// queries of all heads of the group pass by, QUERIES in a step. Keys are on the rows of the scores, so weights and
// dscores feed dv and dk straight from registers. dscores also go to shared memory, where the warps share out dq.
// If one team has all keys, that is dq itself. Otherwise it goes to the workspace, and `sum_splits` adds up in order.
// With SPLIT_STEPS several teams share the steps for the same keys, and leave parts of dk and dv.
//
// Shared memory holds the keys, the values, dscores, and a ring of STAGES steps. A step has three barriers: its arrays
// have landed (and the last dscores are used up); its rows' shift and delta are known; its dscores are there (and its
// stage may be filled again).
#include "attention/common/backward_weights.cuh"
#include "attention/common/gradient_parts.cuh"
#include "attention/common/kv_source.cuh"
#include "attention/common/store.cuh"
#include "attention/common/transposed_walk.cuh"
#include "attention/decode/team.cuh"
#include "core/matrix.cuh"

using Warps = Team<KEY_WARPS>;
constexpr int THREADS = Warps::THREADS, KEYS = 16 * KEY_WARPS, SUM_THREADS = 128;
using Step = IntervalQueryTile<QUERIES>;

// With SPLIT_KV, the workspace for each team's dq.
struct DqSplits { DQ_SPLITS_FIELDS };

struct Stage {
  SharedMatrix<Element, QUERIES, HEAD_DIM> q;
  SharedMatrix<Element, QUERIES, VALUE_DIM> dout, out;
  float shift[QUERIES], delta[QUERIES];  // lse and dlse until `prepare_rows`

  INLINE void fetch(const Params& p, const Sequence& sequence, Step step) {
    const int rows = sequence.q_len - step.first, thread = Warps::thread();
    q.fetch<THREADS>(query_rows(sequence, p.q, step.head, step.first), p.head_dim, thread);
    dout.fetch<THREADS>(query_rows(sequence, p.dout, step.head, step.first), p.value_dim, thread);
    out.fetch<THREADS>(query_rows(sequence, p.out, step.head, step.first), p.value_dim, thread);
    if (thread < QUERIES) {
      const i64 row = sequence.row_index(p, step.head, step.first + thread);
      copy_async<4>(shared_address(shift + thread), p.lse + row, thread < rows);
      copy_async<4>(shared_address(delta + thread), (p.dlse ? p.dlse : p.lse) + row, thread < rows && p.dlse);
    }
  }

  // delta = rowsum(dout * out) - dlse, by the same product as dout·v: passes/delta.cuh has the reason.
  INLINE void prepare_rows() {
    static_assert(QUERIES <= 16 * KEY_WARPS);
    const int first = 16 * Warps::warp();
    if (first >= QUERIES) return;
    const Fragment<16> products = row_products<16>(out, first, dout, first);
    if (holds_diagonal())
      UNROLL for (int half = 0; half < 2; ++half) {
        const int row = first + lane_row_offset() + 8 * half;
        const float product = is_tiny(row) ? plain_product(row) : diagonal_of(products.at + 6 * half);
        shift[row] = weight_shift(shift[row]), delta[row] = product - delta[row];
      }
  }

  // Whether a row of out, by its first elements, is so small that its low tf32 parts would be subnormal and lose bits.
  INLINE bool is_tiny(int row) const {
    if (!SAME<Element, float>) return false;
    const auto first = out.vector(row, 0);
    float largest = 0;
    UNROLL for (const Element x : first.at) largest = max(largest, abs(widen(x)));
    return largest > 0 && largest < 0x1p-100f;
  }

  INLINE float plain_product(int row) const {
    float sum = 0;
    NO_UNROLL for (int n = 0; n < VALUE_DIM / Vector<Element>::SIZE; ++n) {
      const auto a = dout.vector(row, n), b = out.vector(row, n);
      UNROLL for (int e = 0; e < a.SIZE; ++e) sum = fmaf(widen(a.at[e]), widen(b.at[e]), sum);
    }
    return sum;
  }

  // For the whole warp.
  INLINE bool has_rebased_rows() const {
    bool found = false;
    UNROLL for (int n = 0; n < QUERIES; n += 32) found |= is_rebased(shift[(n + lane_index()) % QUERIES]);
    return MAY_REBASE && __any_sync(ALL_LANES, found);
  }
};

// With very few queries there is time to keep what rounding takes off dscores, as a second part. That shows in dq
// wherever keys have much in common.
constexpr int DSCORE_PARTS = SPLIT_KV && QUERIES == 16 && sizeof(Element) == 2 ? 2 : 1;

struct Shared {
  SharedMatrix<Element, KEYS, HEAD_DIM> k;
  SharedMatrix<Element, KEYS, VALUE_DIM> v;
  SharedMatrix<Element, KEYS, QUERIES> dscores[DSCORE_PARTS];
  Stage stages[STAGES];
};

// dq = transpose(dscores) * k. A warp takes 16 queries, and as many columns as leaves work for the others.
INLINE void write_dq(const Params& p, const DqSplits& splits, const Sequence& sequence, Step step,
                     const Shared& shared) {
  constexpr int FRAGMENTS = QUERIES / 16, SHARES = even_shares(HEAD_DIM, KEY_WARPS / FRAGMENTS);
  constexpr int COLUMNS = HEAD_DIM / SHARES;
  if (Warps::warp() >= FRAGMENTS * SHARES) return;
  const int row = Warps::warp() % FRAGMENTS * 16, column = SHARES > 1 ? Warps::warp() / FRAGMENTS * COLUMNS : 0;
  Fragment<COLUMNS> dq;
  dq.fill(0);
  _Pragma("unroll STEPS_AT_ONCE<Element>") for (int key = 0; key < KEYS; key += DEPTH<Element>) {
    UNROLL for (const auto& part : shared.dscores) {
      const Piece dscores = part.transposed_piece(key, row);
      UNROLL for (int n = 0; n < COLUMNS; n += 16)
        add_product<Element>(dq, n, dscores, shared.k.transposed_piece<true>(key, column + n));
    }
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    const int i = step.first + row + lane_row_offset() + 8 * half, columns = p.head_dim - column;
    const float factor = i < sequence.q_len ? p.scale : 0;
    if constexpr (SPLIT_KV) {
      const i64 part = sequence.row_index(p, step.head, i) * splits.count + blockIdx.y;
      store_row(splits.dqs + part * p.head_dim + column, i < p.q_len, columns, dq, half, factor);
    } else {
      store_row(sequence.query_row(p.dq, step.head, i) + column, i < p.q_len, columns, dq, half, factor);
    }
  }
}

// Adds a step to the dk and dv of the warp's 16 keys, which start at key j, and returns its dscores.
INLINE Fragment<QUERIES> differentiate(const Head& head, const Step& step, int j, const Shared& shared,
                                       const Stage& stage, Fragment<HEAD_DIM>& dk, Fragment<VALUE_DIM>& dv) {
  const auto score_function = ScoreFunction::of(head);
  const auto place = KeysByQueries::of(j, step.first);
  auto weights = row_products<QUERIES, true>(shared.k, 16 * Warps::warp(), stage.q, 0);
  auto dscores = row_products<QUERIES>(shared.v, 16 * Warps::warp(), stage.dout, 0);
  const auto derivatives = score_function.to_logits(weights, place);
  if (stage.has_rebased_rows()) rebase(head, weights, place);
  UNROLL for (int e = 0; e < weights.SIZE; ++e)
    weights.at[e] = weight_of(head.p, weights.at[e], stage.shift[place.query(e) - step.first]);
  step.hide(head, weights, place, 0);
  UNROLL for (int e = 0; e < weights.SIZE; ++e) {
    const float delta = stage.delta[place.query(e) - step.first];
    const float dlogit = score_function.dlogit(weights.at[e], dscores.at[e], delta, place.query(e), place.key(e));
    dscores.at[e] = score_function.dscore(dlogit, derivatives.at[e]);
  }
  score_function.to_final_weights(weights, place);
  add_weighted_rows(dv, weights, stage.dout, 0);
  add_weighted_rows(dk, dscores, stage.q, 0);
  return dscores;
}

KERNEL __launch_bounds__(TEAMS * THREADS, BLOCKS)
decode_backward(const __grid_constant__ Params p, const DqSplits splits, const GradientParts parts) {
  if constexpr (SPLIT_KV || SPLIT_STEPS) let_next_grid_start();
  if (TEAMS > 1 && Warps::index() / p.kv_heads >= p.batch) return;
  const Sequence sequence = Sequence::of(p, Warps::index() / p.kv_heads);
  const KvSource kv{p, sequence, int(Warps::index() % p.kv_heads)};
  const int first_key = SPLIT_KV ? blockIdx.y * KEYS : 0;

  Shared& shared = Warps::shared<Shared>();
  shared.k.fetch<THREADS>(kv.keys(first_key), p.head_dim, Warps::thread());
  shared.v.fetch<THREADS>(kv.values(first_key), p.value_dim, Warps::thread());
  __builtin_assume(p.q_len > 0);
  const auto all = TransposedIntervalWalk<QUERIES>::over(p, kv.head, {0, p.q_len});  // each needs its dq written
  const TransposedSplit<QUERIES> walk{
      SPLIT_STEPS ? TransposedSplit<QUERIES>::of(p, all, blockIdx.z, parts.count).begin() : all.begin()};
  Step ahead = walk.begin();
  auto fetch_ahead = [&](Stage& stage) {
    if (ahead.exists()) stage.fetch(p, sequence, ahead);
    commit_copies();
    ahead = ahead.next();
  };
  __builtin_assume(ahead.exists());
  UNROLL for (Stage& stage : shared.stages) fetch_ahead(stage);
  if constexpr (HAS_RESIDUALS) wait_for_earlier_grid();  // only those come from it

  const int j = first_key + 16 * Warps::warp();
  const Range seeing = sequence.queries_for(j, 16);
  Fragment<HEAD_DIM> dk;
  Fragment<VALUE_DIM> dv;
  dk.fill(0), dv.fill(0);

  int n = 0;
  for (const Step step : walk) {
    Stage& stage = shared.stages[n];
    wait_for_copies<STAGES - 1>();
    Warps::barrier();
    stage.prepare_rows();
    Warps::barrier();

    Fragment<QUERIES> dscores;
    if (step.overlaps(seeing)) dscores = differentiate({p, sequence, step.head}, step, j, shared, stage, dk, dv);
    else dscores.fill(0);
    UNROLL for (auto& part : shared.dscores) {
      part.store(16 * Warps::warp(), dscores);
      UNROLL for (float& x : dscores.at) x -= widen(narrow<Element>(x));
    }
    Warps::barrier();
    if constexpr (!ONE_STEP) fetch_ahead(stage);
    write_dq(p, splits, sequence, step, shared);
    if constexpr (ONE_STEP) break;
    n = n == STAGES - 1 ? 0 : n + 1;
  }

  const int keys_left = sequence.kv_len - j - lane_row_offset();
  auto store = [&](const auto& gradient, const auto& its_parts, int columns, const auto& sums, float factor) {
    const float factors[2] = {keys_left > 0 ? factor : 0, keys_left > 8 ? factor : 0};
    auto store_in = [&](const auto& to) { store_rows(key_results(sequence, to, kv.head, j), columns, sums, factors); };
    if constexpr (SPLIT_STEPS) store_in(part_number(blockIdx.z, its_parts));
    else store_in(gradient);
  };
  store(p.dk, parts.of_ds, p.head_dim, dk, p.scale);
  store(p.dv, parts.of_p, p.value_dim, dv, ScoreFunction::weight_factor(p));
}

KERNEL __launch_bounds__(PARTS_THREADS)
sum_parts(const __grid_constant__ Params p, const __grid_constant__ GradientParts parts) {
  if constexpr (SPLIT_STEPS) add_up_parts(p, parts, true, blockIdx.y);
}

// A thread takes one element of dq.
// Aiming for more blocks on an SM, ptxas would start only three loads at a time.
KERNEL __launch_bounds__(SUM_THREADS, 8) sum_splits(const __grid_constant__ Params p, const DqSplits splits) {
  const u32 element = blockIdx.x * SUM_THREADS + threadIdx.x;
  const u32 index = element / p.head_dim, column = element % p.head_dim;
  const int i = index % p.q_len, head = index / p.q_len % p.heads, sequence = index / p.q_len / p.heads;
  wait_for_earlier_grid();
  if (sequence >= p.batch) return;
  const float* parts = splits.dqs + i64(index) * splits.count * p.head_dim + column;
  constexpr int AT_ONCE = 24;  // loads in flight, which is what the time of so small a kernel hangs on
  float sum = 0;
  for (int first = 0; first < splits.count; first += AT_ONCE) {
    float some = 0;
    UNROLL for (int n = 0; n < AT_ONCE; ++n) some += first + n < splits.count ? parts[(first + n) * p.head_dim] : 0;
    sum += some;
  }
  p.dq.row(sequence, head, i)[column] = narrow<Element>(sum);
}
