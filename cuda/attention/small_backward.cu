// The whole backward pass in one kernel, for short sequences and for few queries (sm_80 and later).
//
// A team takes KEYS keys of one KV head. Each warp owns 16 of them and keeps their dk and dv in registers, while the
// queries of all heads of the group pass by, QUERIES in a step. Keys are on the rows of the scores, so weights and
// dscores feed dv and dk straight from registers. dscores also go to shared memory, where the warps share out dq.
// If one team has all keys, that is dq itself. Otherwise it goes to the workspace, and `sum_splits` adds up in order.
//
// Shared memory holds the keys, the values, dscores, and a ring of STAGES steps. A step has three barriers: its arrays
// have landed (and the last dscores are used up); its rows' shift and delta are known; its dscores are there (and its
// stage may be filled again).
#include "attention/team.cuh"
#include "attention/weights.cuh"
#include "core/matrix.cuh"

using Warps = Team<KEY_WARPS>;
constexpr int THREADS = Warps::THREADS, KEYS = 16 * KEY_WARPS;

struct Splits {
  float* dqs;  // [B, H, Tq, count, D]
  int count;
};

// QUERIES queries of one head.
struct Step {
  int head, first;

  INLINE Step next(const Params& p) const {
    return first + QUERIES < p.q_len ? Step{head, first + QUERIES} : Step{head + 1, 0};
  }
};

struct Stage {
  SharedMatrix<Element, QUERIES, HEAD_DIM> q;
  SharedMatrix<Element, QUERIES, VALUE_DIM> dout, out;
  float shift[QUERIES], delta[QUERIES];  // lse and dlse until `prepare_rows`

  INLINE void fetch(const Params& p, const Sequence& sequence, Step step) {
    const int rows = sequence.q_len - step.first, thread = Warps::thread();
    q.fetch<THREADS>(sequence.query_row(p.q, step.head, step.first), p.q.strides[2], rows, p.head_dim, thread);
    dout.fetch<THREADS>(sequence.query_row(p.dout, step.head, step.first), p.dout.strides[2], rows,
                        p.value_dim, thread);
    out.fetch<THREADS>(sequence.query_row(p.out, step.head, step.first), p.out.strides[2], rows, p.value_dim, thread);
    if (thread < QUERIES) {
      const i64 row = sequence.row_index(p, step.head, step.first + thread);
      copy_async<4>(shared_address(shift + thread), p.lse + row, thread < rows);
      copy_async<4>(shared_address(delta + thread), (p.dlse ? p.dlse : p.lse) + row, thread < rows && p.dlse);
    }
  }

  // delta = rowsum(dout * out) - dlse. passes.cu has the reason for the two ways.
  INLINE void prepare_rows() {
    auto note = [&](int row, float product) { shift[row] = weight_shift(shift[row]), delta[row] = product - delta[row]; };
    if constexpr (SAME<Element, float>) {
      constexpr int LANES = THREADS / QUERIES, VECTORS = VALUE_DIM / Vector<Element>::SIZE;
      const int row = Warps::thread() / LANES, lane = Warps::thread() % LANES;
      float sum = 0;
      UNROLL for (int n = 0; n < VECTORS; n += LANES) {
        if (n + LANES > VECTORS && n + lane >= VECTORS) break;
        const auto a = dout.vector(row, n + lane), b = out.vector(row, n + lane);
        UNROLL for (int e = 0; e < a.SIZE; ++e) sum = fmaf(widen(a.at[e]), widen(b.at[e]), sum);
      }
      sum = reduce_lanes<LANES>(sum, Sum());
      if (lane == 0) note(row, sum);
    } else if (const int first = 16 * Warps::warp(); first < QUERIES) {
      static_assert(QUERIES <= 16 * KEY_WARPS);
      const Slab<16> products = row_products<16>(out, first, dout, first);
      if (holds_diagonal())
        UNROLL for (int half = 0; half < 2; ++half)
          note(first + slab_first_row() + 8 * half, diagonal_of(products.at + 6 * half));
    }
  }

  // For the whole warp.
  INLINE bool has_rebased_rows() const {
    bool found = false;
    UNROLL for (int n = 0; n < QUERIES; n += 32) found |= is_rebased(shift[(n + lane_index()) % QUERIES]);
    return MAY_REBASE && __any_sync(ALL_LANES, found);
  }
};

struct Shared {
  SharedMatrix<Element, KEYS, HEAD_DIM> k;
  SharedMatrix<Element, KEYS, VALUE_DIM> v;
  SharedMatrix<Element, KEYS, QUERIES> dscores;
  Stage stages[STAGES];
};

// dq = transpose(dscores) * k. A warp takes 16 queries, and as many columns as leaves work for the others.
INLINE void write_dq(const Params& p, const Splits& splits, const Sequence& sequence, Step step, const Shared& shared) {
  constexpr int SLABS = QUERIES / 16, SHARES = even_shares(HEAD_DIM, KEY_WARPS / SLABS), COLUMNS = HEAD_DIM / SHARES;
  if (Warps::warp() >= SLABS * SHARES) return;
  const int row = Warps::warp() % SLABS * 16, column = SHARES > 1 ? Warps::warp() / SLABS * COLUMNS : 0;
  Slab<COLUMNS> dq;
  dq.fill(0);
  _Pragma("unroll STEPS_AT_ONCE<Element>") for (int key = 0; key < KEYS; key += DEPTH<Element>) {
    const Piece dscores = shared.dscores.turned_piece(key, row);
    UNROLL for (int n = 0; n < COLUMNS; n += 16)
      add_product<Element>(dq, n, dscores, shared.k.turned_piece<true>(key, column + n));
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    const int i = step.first + row + slab_first_row() + 8 * half, columns = i < p.q_len ? p.head_dim - column : 0;
    const float factor = i < sequence.q_len ? p.scale : 0;
    if constexpr (SPLIT) {
      const i64 part = sequence.row_index(p, step.head, i) * splits.count + blockIdx.y;
      write_row(splits.dqs + part * p.head_dim + column, columns, dq, half, factor);
    } else {
      write_row(sequence.query_row(p.dq, step.head, i) + column, columns, dq, half, factor);
    }
  }
}

KERNEL __launch_bounds__(TEAMS * THREADS, BLOCKS)
small_backward(const __grid_constant__ Params p, const Splits splits) {
  if constexpr (SPLIT) let_next_grid_start();
  if (TEAMS > 1 && Warps::index() / p.kv_heads >= p.batch) return;
  const Sequence sequence = Sequence::of(p, Warps::index() / p.kv_heads);
  const int kv_head = Warps::index() % p.kv_heads, first_key = SPLIT ? blockIdx.y * KEYS : 0;
  const int end_head = (kv_head + 1) * p.group;

  Shared& shared = Warps::shared<Shared>();
  const int keys = sequence.kv_len - first_key;
  shared.k.fetch<THREADS>(sequence.key_row(p.k, kv_head, first_key), p.k.strides[2], keys, p.head_dim, Warps::thread());
  shared.v.fetch<THREADS>(sequence.key_row(p.v, kv_head, first_key), p.v.strides[2], keys, p.value_dim,
                          Warps::thread());
  Step step{kv_head * p.group, 0}, ahead = step;
  auto fetch_ahead = [&](Stage& stage) {
    if (ahead.head < end_head) stage.fetch(p, sequence, ahead);
    commit_copies();
    ahead = ahead.next(p);
  };
  __builtin_assume(step.head < end_head);
  UNROLL for (Stage& stage : shared.stages) fetch_ahead(stage);

  const int warp_key = 16 * Warps::warp(), j = first_key + warp_key;
  const Range seeing = sequence.queries_for(j, 16);
  Slab<HEAD_DIM> dk;
  Slab<VALUE_DIM> dv;
  dk.fill(0), dv.fill(0);

  for (int n = 0; step.head < end_head; step = step.next(p), n = n == STAGES - 1 ? 0 : n + 1) {
    Stage& stage = shared.stages[n];
    wait_for_copies<STAGES - 1>();
    Warps::barrier();
    stage.prepare_rows();
    Warps::barrier();

    Slab<QUERIES> dscores;
    if (step.first < seeing.end && step.first + QUERIES > seeing.begin) {
      const Head head = Head::of(p, sequence, step.head);
      const auto place = KeysByQueries::of(j, step.first);
      Slab<QUERIES> weights = row_products<QUERIES, true>(shared.k, warp_key, stage.q, 0), cap_slopes;
      dscores = row_products<QUERIES>(shared.v, warp_key, stage.dout, 0);
      head.to_logits(weights, place, cap_slopes);
      if (stage.has_rebased_rows()) rebase(head, weights, place);
      UNROLL for (int e = 0; e < weights.SIZE; ++e)
        weights.at[e] = weight_of(p, weights.at[e], stage.shift[place.query(e) - step.first]);
      head.hide(weights, place, 0);
      UNROLL for (int e = 0; e < weights.SIZE; ++e) {
        const float dweight = head.through_dropout(dscores.at[e], head.kept(place.query(e), place.key(e)));
        dscores.at[e] = weights.at[e] * (dweight - stage.delta[place.query(e) - step.first]) * cap_slopes.at[e];
      }
      head.drop(weights, place);
      add_weighted_rows(dv, weights, stage.dout, 0);
      add_weighted_rows(dk, dscores, stage.q, 0);
    } else {
      dscores.fill(0);
    }
    shared.dscores.store(warp_key, dscores);
    Warps::barrier();
    if constexpr (STAGES > 1) fetch_ahead(stage);
    write_dq(p, splits, sequence, step, shared);
    if constexpr (STAGES == 1) break;  // the host knows that there is one step
  }

  UNROLL for (int half = 0; half < 2; ++half) {
    const int key = j + slab_first_row() + 8 * half;
    const bool exists = key < p.kv_len, takes_part = key < sequence.kv_len;
    write_row(sequence.key_row(p.dk, kv_head, key), exists ? p.head_dim : 0, dk, half, takes_part ? p.scale : 0);
    write_row(sequence.key_row(p.dv, kv_head, key), exists ? p.value_dim : 0, dv, half, takes_part ? p.keep_scale : 0);
  }
}

// A thread takes one element of dq.
KERNEL __launch_bounds__(COMBINE_THREADS) sum_splits(const __grid_constant__ Params p, const Splits splits) {
  const u32 element = blockIdx.x * COMBINE_THREADS + threadIdx.x;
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
