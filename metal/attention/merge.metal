// merge_attention and its backward pass: each part counts by its share of the row's sum of exponentials.
//
// A `RowTeam` owns a row in all parts, which lie one after another along the batch axis. The out of a part whose lse is
// -inf is never read. There is no threadgroup memory and no barrier.

#include "attention/row_end.h"
#include "attention/row_team.h"

namespace ua {

struct Parts {
  const device float* lses;
  long step;
  float base;
  RowEnd end;

  static UA_INLINE Parts of(const thread Arguments& args, RowTeam row) {
    const long rows = long(args.batch) * args.heads * args.tokens;
    Parts parts = {args.lses + row.index(args.heads, args.tokens), rows, 0.0f, {}};
    float top = -INFINITY, sum = 0.0f;
    for (int part = 0; part < args.parts; ++part) top = max(top, parts.lse(part));
    parts.base = base_of(top);
    for (int part = 0; part < args.parts; ++part) sum += precise::exp(parts.lse(part) - parts.base);
    parts.end = finish_row(top, sum, -INFINITY);
    return parts;
  }

  UA_INLINE float lse(int part) const thread { return lses[part * step]; }
  UA_INLINE bool is_empty(int part) const thread { return lse(part) == -INFINITY; }
  UA_INLINE float share(int part) const thread { return precise::exp(lse(part) - base) * end.factor; }
};

template <class Args>
UA_INLINE void merge_forward(const thread Args& args, Thread t) {
  const RowTeam row = RowTeam::of(t);
  if (row.token >= args.tokens) return;
  const Parts parts = Parts::of(args, row);
  for (int dim = 4 * row.member; dim < args.width; dim += 4 * kTeamLanes) {
    float4 out = 0.0f;
    for (int part = 0; part < args.parts; ++part) {
      if (parts.is_empty(part)) continue;
      out += parts.share(part) * row.in_batch(part * args.batch + row.batch).load(args.outs, dim, args.width);
    }
    row.store(args.out, dim, args.width, out);
  }
  if (row.member == 0) *args.lse.at(row.batch, row.head, row.token) = parts.end.lse();
}

// The team's first member parks the gradient of each share in `dlses` until their weighted sum is known.
template <class Args>
UA_INLINE void merge_backward(const thread Args& args, Thread t) {
  const RowTeam row = RowTeam::of(t);
  if (row.token >= args.tokens) return;
  const Parts parts = Parts::of(args, row);
  float delta = kDlse ? -args.dlse[row.index(args.heads, args.tokens)] : 0.0f;
  for (int part = 0; part < args.parts; ++part) {
    const int batch = part * args.batch + row.batch;
    const float share = parts.share(part);
    for (int dim = 4 * row.member; dim < args.width; dim += 4 * kTeamLanes) {
      row.in_batch(batch).store(args.douts, dim, args.width, share * row.load(args.dout, dim, args.width));
    }
    const float dshare = RowTeam::sum(parts.is_empty(part) ? 0.0f : row.dot(args.dout, args.outs, batch, args.width));
    delta = fma(share, dshare, delta);
    if (row.member == 0) *args.dlses.at(batch, row.head, row.token) = dshare;
  }
  for (int part = 0; part < args.parts && row.member == 0; ++part) {
    device float* dlse = args.dlses.at(part * args.batch + row.batch, row.head, row.token);
    *dlse = parts.share(part) * (*dlse - delta);
  }
}

}  // namespace ua
