// Clamps cu_seqlens, so that it starts at 0, never decreases and stays inside the array. Valid values are unchanged.
// With any others each token still belongs to exactly one sequence, so every output is written, and by one threadgroup.
//
// One SIMD group takes cu_seqlens_q and a second cu_seqlens_k, which pages lack, as a running maximum, 32 at a time.
// There is no threadgroup memory and no barrier.

#include "core/kernel.h"

namespace ua {

template <class Index>
UA_INLINE void clamp_sums(View<const Index> sums, View<Index> clamped, int count, int tokens, int lane) {
  int highest = 0;
  for (int first = 0; first < count; first += kLanes) {
    const int i = first + lane;
    int sum = i > 0 && i < count ? clamp(int(*sums.at(i)), highest, tokens) : highest;
    for (int distance = 1; distance < kLanes; distance *= 2) sum = max(sum, simd_shuffle_up(sum, ushort(distance)));
    if (i < count) *clamped.at(i) = Index(sum);
    highest = simd_shuffle(sum, ushort(kLanes - 1));
  }
}

UA_INLINE void attention_packing(const thread Arguments& args, Thread t) {
  if (t.simdgroup == 0) clamp_sums(args.cu_seqlens_q, args.clamped_q, args.batch + 1, args.q_len, t.lane);
  else clamp_sums(args.cu_seqlens_k, args.clamped_k, args.batch + 1, args.kv_len, t.lane);
}

}  // namespace ua
