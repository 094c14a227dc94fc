// The forward pass where a KV head has few queries: decoding, short sequences, cross-attention (sm_80 and later).
//
// The queries of all GROUP heads that share a KV head are the rows of one matrix, token after token, so keys and values
// are read once. A team takes ROWS rows and one split of the keys that they see. Each of its warps owns 16 rows and
// WARP_KEYS keys of every tile; at the end, the warps of the first keys take over what the others have found.
// A lone split gives the result. Several leave their sums in the workspace, and `combine_splits` adds them up.
// Splits and tiles are counted from the rows' own first key and cut by the number of their own keys, so the other
// sequences and the arrays' capacity have no say in the bits of a result.
//
// Shared memory holds the queries and a ring of STAGES tiles of keys and values, which the hand-over reuses. One barrier
// says that a tile has landed, a second that its stage may be filled again.
#include "attention/softmax.cuh"
#include "attention/team.cuh"
#include "core/matrix.cuh"

using Warps = Team<ROW_WARPS * KEY_WARPS>;
constexpr int ROWS = 16 * ROW_WARPS, KEYS = WARP_KEYS * KEY_WARPS;

struct Splits {
  float* outs;     // [B, H, Tq, most, Dv], not yet divided by the sum
  float2* totals;  // [B, H, Tq, most]: top and sum
  int most;        // splits of a sequence
  int least_keys;  // for which another split is begun
};

// ROWS rows of one KV head.
struct Rows {
  Sequence sequence;
  int kv_head, first;
  KeySpan span;

  static INLINE Rows of(const Params& p, int sequence, int kv_head, int first) {
    Rows rows{Sequence::of(p, sequence), kv_head, first};
    auto keys_for = [&](int member) {
      return Head::of(p, rows.sequence, kv_head * GROUP + member).keys_for(rows.query(0), rows.query(ROWS - 1) - rows.query(0) + 1);
    };
    KeySpan& span = rows.span = keys_for(0);
    for (int member = 1; MASK && p.mask.strides[1] != 0 && member < GROUP; ++member) {
      const KeySpan more = keys_for(member);
      span = {min(span.begin, more.begin), max(span.end, more.end), max(span.solid_begin, more.solid_begin), min(span.solid_end, more.solid_end)};
    }
    if (span.end <= span.begin) span = {};
    return rows;
  }

  INLINE int head(int row) const { return kv_head * GROUP + u32(first + row) % GROUP; }
  INLINE int query(int row) const { return u32(first + row) / GROUP; }

  INLINE int count_splits(const Splits& splits) const {
    return SPLIT ? clamp(ceil_div(span.end - span.begin, splits.least_keys), 1, splits.most) : 1;
  }

  // Whole tiles, shared out evenly.
  INLINE Range keys_of_split(u32 split, u32 count) const {
    if (!SPLIT) return {span.begin, span.end};
    const u32 tiles = ceil_div(span.end - span.begin, KEYS), each = tiles / count, spare = tiles % count;
    auto start = [&](u32 n) { return min(span.begin + int(n * each + min(n, spare)) * KEYS, span.end); };
    return {start(split), start(split + 1)};
  }
};

// What a warp has found for its 16 rows.
struct Progress {
  OnlineSoftmax softmax;
  Slab<VALUE_DIM> out;
};

// A warp's `Progress`, lane beside lane.
struct HandOver {
  static constexpr int VECTORS = sizeof(Progress) / sizeof(float4);
  struct Vectors { float4 at[VECTORS]; };
  float4 at[VECTORS][32];

  INLINE void put(const Progress& progress) {
    const auto own = __builtin_bit_cast(Vectors, progress);
    UNROLL for (int n = 0; n < VECTORS; ++n) at[n][lane_index()] = own.at[n];
  }
  INLINE Progress take() const {
    Vectors own;
    UNROLL for (int n = 0; n < VECTORS; ++n) own.at[n] = at[n][lane_index()];
    return __builtin_bit_cast(Progress, own);
  }
};

struct Shared {
  SharedMatrix<Element, ROWS, HEAD_DIM> q;
  struct Stage {
    SharedMatrix<Element, KEYS, HEAD_DIM> k;
    SharedMatrix<Element, KEYS, VALUE_DIM> v;
  };
  Stage stages[STAGES];

  static_assert((KEY_WARPS - 1) * ROW_WARPS * sizeof(HandOver) <= STAGES * sizeof(Stage));
  INLINE HandOver& hand_over(int n) { return reinterpret_cast<HandOver*>(stages)[n]; }
};

// The factor that takes sums under the top `own` to the higher top `common`.
INLINE float shrink_to(const Params& p, float own, float common) {
  return own == -INF ? 0 : fast_exp2((own - common) * logit_unit_log2(p));
}

INLINE void merge(const Params& p, Progress& into, const Progress& more) {
  float keep[2], add[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const float top = max(into.softmax.top[half], more.softmax.top[half]);
    keep[half] = shrink_to(p, into.softmax.top[half], top), add[half] = shrink_to(p, more.softmax.top[half], top);
    into.softmax.top[half] = top;
    into.softmax.sum[half] = fmaf(more.softmax.sum[half], add[half], into.softmax.sum[half] * keep[half]);
  }
  into.out.scale_rows(keep);
  UNROLL for (int e = 0; e < into.out.SIZE; ++e) into.out.at[e] = fmaf(more.out.at[e], add[into.out.half_of(e)], into.out.at[e]);
}

KERNEL __launch_bounds__(TEAMS * Warps::THREADS, BLOCKS) small_forward(const __grid_constant__ Params p, const Splits splits) {
  if constexpr (SPLIT) let_next_grid_start();
  const u32 row_tiles = ceil_div(p.q_len * GROUP, ROWS), kv_head = Warps::index() / row_tiles;
  if (TEAMS > 1 && kv_head / p.kv_heads >= p.batch) return;
  const Rows rows = Rows::of(p, kv_head / p.kv_heads, kv_head % p.kv_heads, Warps::index() % row_tiles * ROWS);
  const Sequence& sequence = rows.sequence;
  const int split = blockIdx.y, split_count = rows.count_splits(splits);
  if (SPLIT && split >= split_count) return;
  const Range keys = rows.keys_of_split(split, split_count);

  Shared& shared = Warps::shared<Shared>();
  auto fetch = [&](Shared::Stage& stage, int j) {
    stage.k.fetch<Warps::THREADS>(sequence.key_row(p.k, rows.kv_head, j), p.k.strides[2], keys.end - j, p.head_dim, Warps::thread());
    stage.v.fetch<Warps::THREADS>(sequence.key_row(p.v, rows.kv_head, j), p.v.strides[2], keys.end - j, p.value_dim, Warps::thread());
  };
  shared.q.fetch<Warps::THREADS>([&](int row) { return sequence.query_row(p.q, rows.head(row), rows.query(row)); },
                                 sequence.q_len * GROUP - rows.first, p.head_dim, Warps::thread());
  UNROLL for (int stage = 0; stage < STAGES; ++stage) {
    if (keys.begin + stage * KEYS < keys.end) fetch(shared.stages[stage], keys.begin + stage * KEYS);
    commit_copies();
  }

  const int warp_row = Warps::warp() % ROW_WARPS * 16, key_warp = KEY_WARPS > 1 ? Warps::warp() / ROW_WARPS : 0;
  const int row = warp_row + slab_first_row(), queries[2] = {rows.query(row), rows.query(row + 8)};
  const Head heads[2] = {Head::of(p, sequence, rows.head(row)), Head::of(p, sequence, rows.head(row + 8))};
  const int warp_end = rows.query(warp_row) < sequence.q_len ? min(keys.end, sequence.keys_of(rows.query(warp_row + 15)).end) : 0;
  Progress progress;
  progress.out.fill(0);

  for (int j = keys.begin, stage = 0; j < keys.end; j += KEYS, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    wait_for_copies<STAGES - 1>();
    Warps::barrier();
    if (const int first_key = j + key_warp * WARP_KEYS; first_key < warp_end) {
      auto scores = row_products<WARP_KEYS>(shared.q, warp_row, shared.stages[stage].k, key_warp * WARP_KEYS);
      auto for_each_score = [&](auto visit) {
        UNROLL for (int e = 0; e < scores.SIZE; ++e)
          visit(scores.at[e], heads[scores.half_of(e)], queries[scores.half_of(e)], first_key + slab_first_column() + scores.column_of(e));
      };
      float shrink[2], unused;
      for_each_score([&](float& x, const Head& head, int i, int j) { x = head.logit(x, head.bias(i, j), i, j, unused); });
      if (!rows.span.is_solid(first_key, WARP_KEYS))
        for_each_score([](float& x, const Head& head, int i, int j) { x = head.visible(i, j) ? x : -INF; });
      if (progress.softmax.update(p, scores, shrink) && STAGES > 1) progress.out.scale_rows(shrink);
      for_each_score([](float& x, const Head& head, int i, int j) { x = head.kept(i, j) ? x : 0; });
      add_weighted_rows(progress.out, scores, shared.stages[stage].v, key_warp * WARP_KEYS);
    }
    if constexpr (STAGES == 1) break;  // the host knows that there is one tile
    if (j + STAGES * KEYS < keys.end) {
      Warps::barrier();
      fetch(shared.stages[stage], j + STAGES * KEYS);
    }
    commit_copies();
  }
  wait_for_copies();  // the queries, if there were no keys

  if constexpr (KEY_WARPS > 1) {
    Warps::barrier();
    if (key_warp > 0) shared.hand_over(Warps::warp() - ROW_WARPS).put(progress);
    Warps::barrier();
    if (key_warp > 0) return;
    for (int other = 0; other < KEY_WARPS - 1; ++other) merge(p, progress, shared.hand_over(other * ROW_WARPS + Warps::warp()).take());
  }

  UNROLL for (int half = 0; half < 2; ++half) {
    const int i = queries[half], head = heads[half].index, columns = i < p.q_len ? p.value_dim : 0;
    const bool leads = columns && slab_first_column() == 0;
    const i64 index = sequence.row_index(p, head, i);
    if (split_count == 1) {
      const RowEnd end = progress.softmax.finish(heads[half], half, i);
      write_row(sequence.query_row(p.out, head, i), columns, progress.out, half, end.factor);
      if (leads && p.lse) p.lse[index] = end.lse;
    } else {
      const float sum = reduce_lanes<4>(progress.softmax.sum[half], Sum());
      write_row(splits.outs + (index * splits.most + split) * p.value_dim, columns, progress.out, half, 1);
      if (leads) splits.totals[index * splits.most + split] = {progress.softmax.top[half], sum};
    }
  }
}

// A warp takes 32 columns of a row: 8 lanes side by side, in 4 strands that each add up every fourth split.
KERNEL __launch_bounds__(COMBINE_THREADS) combine_splits(const __grid_constant__ Params p, const Splits splits) {
  constexpr int PARTS = ceil_div(VALUE_DIM, 32);
  const u32 warp = blockIdx.x * (COMBINE_THREADS / 32) + warp_index(), index = warp / PARTS;
  const int i = index % p.q_len, head = index / p.q_len % p.heads, sequence = index / p.q_len / p.heads;
  if (sequence >= p.batch) return;
  const Rows rows = Rows::of(p, sequence, head / GROUP, (i * GROUP + head % GROUP) / ROWS * ROWS);
  const int count = rows.count_splits(splits), strand = lane_index() / 8, column = warp % PARTS * 32 + lane_index() % 8 * 4;
  wait_for_earlier_grid();  // only the sums come from it. Even without work, this grid must not end before it
  if (count == 1) return;

  const float2* totals = splits.totals + i64(index) * splits.most;
  const float* outs = splits.outs + i64(index) * splits.most * p.value_dim + min(column, p.value_dim - 4);
  float top = -INF, sum = 0, out[4] = {};
  for (int split = lane_index(); split < count; split += 32) top = max(top, totals[split].x);
  top = reduce_lanes(top, Max());
  constexpr int AT_ONCE = 5;  // loads in flight; two rounds then take the usual 33 splits
  for (int first = strand; first < count; first += 4 * AT_ONCE) {
    float2 total[AT_ONCE];
    Vector<float> part[AT_ONCE];
    UNROLL for (int n = 0; n < AT_ONCE; ++n) {
      const int split = min(first + 4 * n, count - 1);
      total[n] = totals[split], part[n] = Vector<float>::load(outs + split * p.value_dim);
    }
    UNROLL for (int n = 0; n < AT_ONCE; ++n) {
      if (first + 4 * n >= count) break;
      const float shrink = shrink_to(p, total[n].x, top);
      sum = fmaf(total[n].y, shrink, sum);
      UNROLL for (int e = 0; e < 4; ++e) out[e] = fmaf(part[n].at[e], shrink, out[e]);
    }
  }
  auto over_strands = [](float x) {
    x += __shfl_xor_sync(ALL_LANES, x, 8);
    return x + __shfl_xor_sync(ALL_LANES, x, 16);
  };
  sum = over_strands(sum);
  UNROLL for (float& x : out) x = over_strands(x);

  const RowEnd end = finish_row(Head::of(p, rows.sequence, head), top * logit_unit(p), i < rows.sequence.q_len ? sum : 0);
  const float own = strand == 0 ? out[0] : strand == 1 ? out[1] : strand == 2 ? out[2] : out[3];
  if (column < p.value_dim) rows.sequence.query_row(p.out, head, i)[column + strand] = narrow<Element>(end.factor == 0 ? 0 : own * end.factor);
  if (column + strand == 0 && p.lse) p.lse[index] = end.lse;
}
