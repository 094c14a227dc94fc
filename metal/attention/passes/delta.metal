// delta = dout·out - dlse for each query: what the gradient of a softmax subtracts from every weight's gradient.
// It is 0 for a row past its sequence's length, whose contents are not read.
//
// A threadgroup owns kTileRows queries of one head, with dout in registers and out in threadgroup memory, behind one
// barrier. It keeps the diagonal of their product, which is rounded exactly as the other kernels round dout·v. Where
// one key has all of a row's weight the two then cancel, and leave no noise in dq and dk.

#include "attention/common/token_tile.h"
#include "attention/common/tokens.h"

namespace ua {

using Shared = TileMemory<kValueDim>;

UA_INLINE void attention_delta(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  using Rows = Tokens<kValueDim>;
  const Lane lane = Lane::of(t);
  const int first = int(t.group.x) * kTileRows, head = int(t.group.y), batch = int(t.group.z);
  int length = args.q_len;
  if (kPacked) length = int(args.cu_seqlens_q[args.batch]);
  if (kQLengths) length = clamp(int(args.q_lengths[batch]), 0, length);
  const int count = min(length - first, int(kTileRows));

  const auto dout = Operand<kValueDim>::load(Rows::of(args.dout, batch, head, first, count).token(lane.row), lane);
  TokenTile<kValueDim, Rows> out = {&shared, t};
  out.load(Rows::of(args.out, batch, head, first, count));
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const Fragment products = out.dot(for_products(dout, lane));

  const int query = first + lane.row;
  if (t.simdgroup % kDimSlices != 0 || query >= args.q_len) return;
  UA_UNROLL for (int e = 0; e < kScores; ++e) {
    if (lane.column + Fragment::column_of(e) != lane.row) continue;
    const long row = (long(batch) * args.heads + head) * args.q_len + query;
    *args.delta.at(batch, head, query) = products.at[e] - (kDlse && query < length ? args.dlse[row] : 0.0f);
  }
}

}  // namespace ua
