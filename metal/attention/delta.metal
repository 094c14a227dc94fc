// delta = dout·out - dlse for each query: what the gradient of a softmax subtracts from every weight's gradient.
// It is 0 for a row past its sequence's length, whose contents are not read.
//
// A `RowTeam` owns a row. There is no threadgroup memory and no barrier.

#include "attention/row_team.h"

namespace ua {

UA_INLINE void attention_delta(const thread Arguments& args, Thread t) {
  const RowTeam row = RowTeam::of(t);
  int length = args.q_len;
  if (kPacked) length = int(args.cu_seqlens_q[args.batch]);
  if (kQLengths) length = min(length, int(args.q_lengths[row.batch]));

  const bool takes_part = row.token < length;
  float delta = RowTeam::sum(takes_part ? row.dot(args.dout, args.out, row.batch, args.value_dim) : 0.0f);
  if (row.member != 0 || row.token >= args.q_len) return;
  if (kDlse && takes_part) delta -= args.dlse[row.index(args.heads, args.q_len)];
  *args.delta.at(row.batch, row.head, row.token) = delta;
}

}  // namespace ua
