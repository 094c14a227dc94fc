// The forward pass where a KV head has few queries: decoding, short sequences, cross-attention (sm_80 and later).
//
// The queries of all GROUP heads that share a KV head are the rows of one matrix, token after token, so keys and values
// are read once. A team takes ROWS rows. Each of its warps owns 16 rows and WARP_KEYS keys of every tile; at the end of
// a split the warps trade, so that each has a share of the columns, summed over all keys.
//
// The keys that the rows see are cut into splits by their own number alone, and sums are always added in one order:
// warps into splits, RUN splits into a run, runs into the result. A team takes one split, or in a large batch a run or
// the whole sequence; what several teams have summed, `combine` adds up. So a sequence's batch and its arrays' capacity
// decide where an addition takes place, and never a bit of the result.
//
// Shared memory holds the queries and a ring of STAGES tiles of keys and values. One barrier says that a tile has
// landed, a second that its stage may be filled again. A trade goes through that stage, between two more barriers.
#include "attention/softmax.cuh"
#include "attention/team.cuh"
#include "core/divisor.cuh"
#include "core/matrix.cuh"

constexpr bool SPLIT = SPLIT_KEYS > 0;  // another split is begun for every so many keys, up to `Splits::most`
using Warps = Team<ROW_WARPS * KEY_WARPS>;
using Softmax = OnlineSoftmax<0>;
constexpr int ROWS = 16 * ROW_WARPS, KEYS = WARP_KEYS * KEY_WARPS;
constexpr int SHARES = even_shares(VALUE_DIM, KEY_WARPS), SHARE = VALUE_DIM / SHARES;

// The weights of some keys in one row add up to `sum`, if the logit `top` weighs `Softmax::TOP_WEIGHT`.
struct alignas(8) Total {
  float top = -INF, sum = 0;

  // Adds sums over more keys to sums over these.
  struct Adder {
    float keep, add;
    INLINE void operator()(float& sum, float more) const { sum = fmaf(more, add, sum * keep); }
  };

  // Returns what does the same for the weighted values. Adding to or from an empty total is exact.
  INLINE Adder add(const Params& p, Total more) {
    const float common = max(top, more.top);
    auto shrink = [&](float own) { return own == -INF ? 0 : fast_exp2((own - common) * logit_unit_log2(p)); };
    const Adder adder{shrink(top), shrink(more.top)};
    top = common;
    adder(sum, more.sum);
    return adder;
  }

  INLINE RowEnd finish(const Head& head, int i) const {
    const float logit = rounded_product(top, logit_unit(head.p));
    return finish_row(head, logit, i < head.sequence.q_len ? sum : 0, Softmax::TOP_WEIGHT);
  }
};

// The totals of a lane's two rows, and N columns of their weighted values.
template <int N> struct Sums {
  Total totals[2];
  Slab<N> out = {};

  INLINE void add(const Params& p, const Sums& more) {
    const Total::Adder adders[2] = {totals[0].add(p, more.totals[0]), totals[1].add(p, more.totals[1])};
    UNROLL for (int e = 0; e < out.SIZE; ++e) adders[out.half_of(e)](out.at[e], more.out.at[e]);
  }
};

struct Splits {
  float* outs;     // [B, H, Tq, teams, Dv]
  Total* totals;   // [B, H, Tq, teams]
  int most;        // splits of a sequence
  int per_team;    // 1, RUN or `most`
  int teams;       // for `most` splits
};

// ROWS rows of one KV head.
struct Rows {
  Sequence sequence;
  int kv_head, first;
  KeySpan span;

  static INLINE Rows of(const Params& p, int sequence, int kv_head, int first) {
    Rows rows{Sequence::of(p, sequence), kv_head, first};
    auto keys_for = [&](int member) {
      return Head::of(p, rows.sequence, kv_head * GROUP + member)
          .keys_for(rows.query(0), rows.query(ROWS - 1) - rows.query(0) + 1);
    };
    KeySpan& span = rows.span = keys_for(0);
    for (int member = 1; SPANS && p.span_head_stride != 0 && member < GROUP; ++member) {
      const KeySpan more = keys_for(member);
      span = {min(span.begin, more.begin), max(span.end, more.end),
              max(span.solid_begin, more.solid_begin), min(span.solid_end, more.solid_end)};
    }
    if (span.end <= span.begin) span = {};
    return rows;
  }

  INLINE int head(int row) const { return kv_head * GROUP + u32(first + row) % GROUP; }
  INLINE int query(int row) const { return u32(first + row) / GROUP; }

  INLINE int count_splits(const Splits& splits) const {
    return clamp<int>(ceil_div<u32>(span.end - span.begin, SPLIT ? SPLIT_KEYS : 1), 1, SPLIT ? splits.most : 1);
  }

  // The first key of split n of `count`, which share out whole tiles evenly.
  INLINE int split_begin(u32 n, u32 count) const {
    if (!SPLIT) return n == 0 ? span.begin : span.end;
    const u32 tiles = ceil_div<u32>(span.end - span.begin, KEYS);
    return min(span.begin + int(n * (tiles / count) + min(n, tiles % count)) * KEYS, span.end);
  }
};

union Stage {
  struct {
    SharedMatrix<Element, KEYS, HEAD_DIM> k;
    SharedMatrix<Element, KEYS, VALUE_DIM> v;
  } tile;
  float4 traded[KEY_WARPS > 1 ? KEY_WARPS * ROW_WARPS * VALUE_DIM / 8 : 1][32];  // by warp, 8 columns and lane
};

struct NoTotals {};
struct Totals { float2 traded[KEY_WARPS * ROWS]; };  // by warp and row

struct Shared : Choose<(KEY_WARPS > 1), Totals, NoTotals> {
  SharedMatrix<Element, ROWS, HEAD_DIM> q;
  Stage stages[STAGES];
};

// From all columns over the warp's own keys to the warp's share of the columns over all keys.
INLINE Sums<SHARE> trade(const Params& p, const auto& own, auto& shared, Stage& stage) {
  if constexpr (KEY_WARPS == 1) {
    return own;
  } else {
    constexpr int VECTORS = VALUE_DIM / 8;
    const int warp = Warps::warp(), share = warp / ROW_WARPS;
    Warps::barrier();
    UNROLL for (int n = 0; n < VECTORS; ++n) {
      const float* x = own.out.at + 4 * n;
      stage.traded[warp * VECTORS + n][lane_index()] = {x[0], x[1], x[2], x[3]};
    }
    if (lane_index() % 4 == 0)
      UNROLL for (int half = 0; half < 2; ++half)
        shared.traded[16 * warp + 8 * half + slab_first_row()] = {own.totals[half].top, own.totals[half].sum};
    Warps::barrier();
    Sums<SHARE> all;
    if (share >= SHARES) return all;
    UNROLL for (int key_warp = 0; key_warp < KEY_WARPS; ++key_warp) {
      const int other = key_warp * ROW_WARPS + warp % ROW_WARPS;
      Sums<SHARE> more;
      UNROLL for (int half = 0; half < 2; ++half)
        more.totals[half] = __builtin_bit_cast(Total, shared.traded[16 * other + 8 * half + slab_first_row()]);
      UNROLL for (int n = 0; n < SHARE / 8; ++n) {
        const float4 x = stage.traded[other * VECTORS + share * (SHARE / 8) + n][lane_index()];
        more.out.at[4 * n] = x.x, more.out.at[4 * n + 1] = x.y;
        more.out.at[4 * n + 2] = x.z, more.out.at[4 * n + 3] = x.w;
      }
      if (key_warp == 0) all = more;
      else all.add(p, more);
    }
    return all;
  }
}

KERNEL __launch_bounds__(TEAMS * Warps::THREADS, BLOCKS)
small_forward(const __grid_constant__ Params p, const Splits splits, const Divisor row_tiles, const Divisor kv_heads) {
  if constexpr (SPLIT) let_next_grid_start();
  const u32 kv_head = row_tiles.quotient(Warps::index()), batch = kv_heads.quotient(kv_head);
  if (TEAMS > 1 && batch >= p.batch) return;
  const Rows rows = Rows::of(p, batch, kv_heads.remainder(kv_head), row_tiles.remainder(Warps::index()) * ROWS);
  const Sequence& sequence = rows.sequence;
  const int split_count = rows.count_splits(splits), first_split = SPLIT ? blockIdx.y * splits.per_team : 0;
  if (first_split >= split_count) return;
  const int end_split = SPLIT ? min(first_split + splits.per_team, split_count) : 1;
  const Range keys{rows.split_begin(first_split, split_count), rows.split_begin(end_split, split_count)};

  Shared& shared = Warps::shared<Shared>();
  auto fetch = [&](Stage& stage, int j) {
    const Element *k = sequence.key_row(p.k, rows.kv_head, j), *v = sequence.key_row(p.v, rows.kv_head, j);
    stage.tile.k.fetch<Warps::THREADS>(k, p.k.strides[2], keys.end - j, p.head_dim, Warps::thread());
    stage.tile.v.fetch<Warps::THREADS>(v, p.v.strides[2], keys.end - j, p.value_dim, Warps::thread());
  };
  shared.q.fetch<Warps::THREADS>([&](int row) { return sequence.query_row(p.q, rows.head(row), rows.query(row)); },
                                 sequence.q_len * GROUP - rows.first, p.head_dim, Warps::thread());
  NO_UNROLL for (int n = 0; n < STAGES; ++n) {
    if (keys.begin + n * KEYS < keys.end) fetch(shared.stages[n], keys.begin + n * KEYS);
    commit_copies();
  }

  const int warp_row = Warps::warp() % ROW_WARPS * 16, key_warp = KEY_WARPS > 1 ? Warps::warp() / ROW_WARPS : 0;
  const int row = warp_row + slab_first_row(), queries[2] = {rows.query(row), rows.query(row + 8)};
  const Head heads[2] = {Head::of(p, sequence, rows.head(row)), Head::of(p, sequence, rows.head(row + 8))};
  const int warp_end =
      rows.query(warp_row) < sequence.q_len ? min(keys.end, sequence.keys_of(rows.query(warp_row + 15)).end) : 0;

  // The warp's keys of one tile.
  auto attend = [&](const Stage& stage, int first_key, Softmax& softmax, Slab<VALUE_DIM>& out) {
    auto scores = row_products<WARP_KEYS>(shared.q, warp_row, stage.tile.k, key_warp * WARP_KEYS);
    auto for_each_score = [&](auto visit) {
      UNROLL for (int e = 0; e < scores.SIZE; ++e)
        visit(scores.at[e], heads[scores.half_of(e)], queries[scores.half_of(e)],
              first_key + slab_first_column() + scores.column_of(e));
    };
    float shrink[2], unused;
    for_each_score([&](float& x, const Head& head, int i, int j) { x = head.logit(x, head.bias(i, j), i, j, unused); });
    if (!rows.span.is_solid(first_key, WARP_KEYS))
      for_each_score([](float& x, const Head& head, int i, int j) { x = head.visible(i, j) ? x : -INF; });
    if (softmax.update(p, scores, shrink) && STAGES > 1) out.scale_rows(shrink);
    for_each_score([](float& x, const Head& head, int i, int j) { x = head.kept(i, j) ? x : 0; });
    add_weighted_rows(out, scores, stage.tile.v, key_warp * WARP_KEYS);
  };

  Softmax softmax;
  Slab<VALUE_DIM> out = {};
  auto own_sums = [&] {
    auto total = [&](int half) { return Total{softmax.top[half], reduce_lanes<4>(softmax.sum[half], Sum())}; };
    return Sums<VALUE_DIM>{{total(0), total(1)}, out};
  };
  const bool whole = SPLIT && splits.per_team > RUN;
  Sums<SHARE> sums, earlier_runs;
  int split = first_split, split_end = rows.split_begin(split + 1, split_count);
  for (int j = keys.begin, n = 0; j < keys.end; j += KEYS, n = n == STAGES - 1 ? 0 : n + 1) {
    Stage& stage = shared.stages[n];
    wait_for_copies<STAGES - 1>();
    Warps::barrier();
    if (j + key_warp * WARP_KEYS < warp_end) attend(stage, j + key_warp * WARP_KEYS, softmax, out);
    if (SPLIT && j + KEYS >= split_end) {
      sums.add(p, trade(p, own_sums(), shared, stage));
      softmax = {}, out = {};
      split_end = rows.split_begin(++split + 1, split_count);
      if (whole && split % RUN == 0) earlier_runs.add(p, sums), sums = {};
    }
    if constexpr (STAGES == 1) break;  // the host knows that there is one tile
    if (j + STAGES * KEYS < keys.end) {
      Warps::barrier();
      fetch(stage, j + STAGES * KEYS);
    }
    commit_copies();
  }
  wait_for_copies();  // the queries, if there were no keys
  if (!SPLIT) sums = trade(p, own_sums(), shared, shared.stages[0]);
  if (whole) earlier_runs.add(p, sums), sums = earlier_runs;
  if (key_warp >= SHARES) return;

  UNROLL for (int half = 0; half < 2; ++half) {
    const int i = queries[half], head = heads[half].index, column = key_warp * SHARE;
    const int columns = i < p.q_len ? p.value_dim - column : 0;
    const bool leads = i < p.q_len && column + slab_first_column() == 0;
    const i64 index = sequence.row_index(p, head, i);
    if (!SPLIT || split_count <= splits.per_team) {
      const RowEnd end = sums.totals[half].finish(heads[half], i);
      write_row(sequence.query_row(p.out, head, i) + column, columns, sums.out, half, end.factor);
      if (leads && p.lse) p.lse[index] = end.lse;
    } else {
      const i64 part = index * splits.teams + blockIdx.y;
      write_row(splits.outs + part * p.value_dim + column, columns, sums.out, half, 1);
      if (leads) splits.totals[part] = sums.totals[half];
    }
  }
}

// Four columns of one row.
struct RowSums {
  Total total;
  Vector<float> out = {};

  INLINE void add(const Params& p, const RowSums& more) {
    const Total::Adder adder = total.add(p, more.total);
    UNROLL for (int e = 0; e < 4; ++e) adder(out.at[e], more.out.at[e]);
  }

  INLINE RowSums of_lane(int lane) const {
    auto get = [&](float x) { return __shfl_sync(ALL_LANES, x, lane); };
    return {{get(total.top), get(total.sum)}, {get(out.at[0]), get(out.at[1]), get(out.at[2]), get(out.at[3])}};
  }
};

// A warp takes columns of one row. Where teams have left single splits, a small batch waits for this kernel, so the
// warp forms four strands that each fetch and add up a run at the same time.
template <int PER_TEAM> INLINE void combine(const Params& p, const Splits& splits) {
  constexpr int PER_RUN = RUN / PER_TEAM, STRANDS = PER_TEAM == 1 ? 4 : 1, LANES = 32 / STRANDS;
  constexpr int WARPS = ceil_div(VALUE_DIM, 4 * LANES);
  const u32 warp = blockIdx.x * (COMBINE_THREADS / 32) + warp_index(), index = warp / WARPS;
  const int i = index % p.q_len, head = index / p.q_len % p.heads, sequence = index / p.q_len / p.heads;
  if (sequence >= p.batch) return;
  const Rows rows = Rows::of(p, sequence, head / GROUP, (i * GROUP + head % GROUP) / ROWS * ROWS);
  const int teams = ceil_div<u32>(rows.count_splits(splits), PER_TEAM);
  const int strand = lane_index() / LANES, lane = lane_index() % LANES, column = 4 * (warp % WARPS * LANES + lane);
  const Total* totals = splits.totals + i64(index) * splits.teams;
  const float* outs = splits.outs + i64(index) * splits.teams * p.value_dim + min(column, p.value_dim - 4);
  wait_for_earlier_grid();  // only the sums come from it. Even without work, this grid must not end before it
  if (teams == 1) return;

  RowSums sums;
  NO_UNROLL for (int first = 0; first < teams; first += STRANDS * PER_RUN) {
    RowSums run[PER_RUN];
    UNROLL for (int n = 0; n < PER_RUN; ++n)
      if (const int team = first + strand * PER_RUN + n; team < teams)
        run[n] = {totals[team], Vector<float>::load(outs + team * p.value_dim)};
    UNROLL for (int n = 1; n < PER_RUN; ++n) run[0].add(p, run[n]);
    UNROLL for (int n = 0; n < STRANDS; ++n) sums.add(p, STRANDS == 1 ? run[0] : run[0].of_lane(n * LANES + lane));
  }
  if (strand > 0 || column >= p.value_dim) return;

  const RowEnd end = sums.total.finish(Head::of(p, rows.sequence, head), i);
  struct alignas(4 * sizeof(Element)) Four { Element at[4]; } out;
  UNROLL for (int e = 0; e < 4; ++e) out.at[e] = narrow<Element>(end.factor == 0 ? 0 : sums.out.at[e] * end.factor);
  *reinterpret_cast<Four*>(rows.sequence.query_row(p.out, head, i) + column) = out;
  if (column == 0 && p.lse) p.lse[index] = end.lse;
}

KERNEL __launch_bounds__(COMBINE_THREADS) combine_splits(const __grid_constant__ Params p, const Splits splits) {
  combine<1>(p, splits);
}
KERNEL __launch_bounds__(COMBINE_THREADS) combine_runs(const __grid_constant__ Params p, const Splits splits) {
  combine<RUN>(p, splits);
}
