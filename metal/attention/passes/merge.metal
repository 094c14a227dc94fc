// Attention over all keys from attention over KV splits, and its gradient. Each split counts by its share of the row's
// sum of exponentials. This is both `merge_attention` and the second launch of decoding.
//
// A `RowTeam` owns a row in all splits, which lie one after another along the batch axis. They are added in order, and
// one whose lse is -inf adds an exact zero whatever its out holds, so empty splits do not show in the result.
// There is no threadgroup memory and no barrier.

#include "attention/common/row_end.h"
#include "attention/passes/row_team.h"

// Has the loads of several splits in flight at once: decoding has too few threads for others to hide their latency.
#define UA_OVERLAP_LOADS _Pragma("clang loop unroll_count(8)")

namespace ua {

// Of one row.
struct KvSplits {
  View<const float> lses;      // by split
  View<const float> row_sums;  // with kRowSums, `lses` are the splits' row_max, and these their row_sum
  float shift;
  RowEnd end;

  static UA_INLINE KvSplits of(const thread Arguments& args, RowTeam team) {
    KvSplits splits = {by_split(args.lses, team, args.batch), by_split(args.row_sums, team, args.batch), 0.0f, {}};
    float row_max = -INFINITY, row_sum = 0.0f;
    UA_OVERLAP_LOADS for (int split = 0; split < args.kv_splits; ++split) row_max = max(row_max, splits.lse(split));
    splits.shift = shift_of(row_max);
    UA_OVERLAP_LOADS for (int split = 0; split < args.kv_splits; ++split) row_sum += splits.weight(split);
    splits.end = finish_row(row_max, 0.0f, row_sum, kSinks ? args.sinks[team.head] : -INFINITY);
    return splits;
  }

  UA_INLINE bool is_empty(int split) const thread { return lse(split) == -INFINITY; }
  UA_INLINE float share(int split) const thread { return end.share(weight(split), shift); }

 private:
  static UA_INLINE View<const float> by_split(View<const float> x, RowTeam team, int batch) {
    return {x.at(team.batch, team.head, team.token), {batch * x.strides[0]}};
  }

  UA_INLINE float lse(int split) const thread { return *lses.at(split); }

  UA_INLINE float weight(int split) const thread {
    return precise::exp(lse(split) - shift) * (kRowSums ? *row_sums.at(split) : 1.0f);
  }
};

template <class Args>
UA_INLINE void merge_forward(const thread Args& args, Thread t) {
  const RowTeam team = RowTeam::of(t);
  if (team.token >= args.tokens) return;
  const KvSplits splits = KvSplits::of(args, team);
  for (int dim = 4 * team.member; dim < args.width; dim += 4 * kTeamLanes) {
    float4 out = 0.0f;
    UA_OVERLAP_LOADS for (int split = 0; split < args.kv_splits; ++split) {
      const float4 values = team.in_batch(split * args.batch + team.batch).load(args.outs, dim, args.width);
      out = fma(splits.is_empty(split) ? float4(0.0f) : values, float4(splits.share(split)), out);
    }
    team.store(args.out, dim, args.width, out);
  }
  if (team.member == 0) *args.lse.at(team.batch, team.head, team.token) = splits.end.lse();
}

// The team's first member keeps the gradient of each share in `dlses` until their weighted sum is known.
template <class Args>
UA_INLINE void merge_backward(const thread Args& args, Thread t) {
  const RowTeam team = RowTeam::of(t);
  if (team.token >= args.tokens) return;
  const KvSplits splits = KvSplits::of(args, team);
  float delta = 0.0f;
  for (int split = 0; split < args.kv_splits; ++split) {
    const int batch = split * args.batch + team.batch;
    const float share = splits.share(split);
    for (int dim = 4 * team.member; dim < args.width; dim += 4 * kTeamLanes) {
      team.in_batch(batch).store(args.douts, dim, args.width, share * team.load(args.dout, dim, args.width));
    }
    const float own = splits.is_empty(split) ? 0.0f : team.dot(args.dout, args.outs, batch, args.width);
    const float dshare = RowTeam::sum(own);
    delta = fma(share, dshare, delta);
    if (team.member == 0) *args.dlses.at(batch, team.head, team.token) = dshare;
  }
  const float dlse = kDlse ? args.dlse[team.index(args.heads, args.tokens)] : 0.0f;
  for (int split = 0; split < args.kv_splits && team.member == 0; ++split) {
    device float* result = args.dlses.at(split * args.batch + team.batch, team.head, team.token);
    *result = splits.share(split) * ((*result - delta) + dlse);
  }
}

}  // namespace ua
