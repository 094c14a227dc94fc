// Makes cu_seqlens sound: from 0, never decreasing, and inside the array. Sound sums come out as they went in. With any
// others each token still belongs to exactly one sequence, so every output is written, and by one threadgroup.
//
// One SIMD group takes the queries' sums and another the keys', as a running maximum, 32 at a time.

#include "core/kernel.h"

namespace ua {

UA_INLINE void make_sound(View<const int> sums, View<int> sound, int count, int tokens, int lane) {
  int highest = 0;
  for (int first = 0; first < count; first += kLanes) {
    const int i = first + lane;
    int sum = i > 0 && i < count ? clamp(*sums.at(i), highest, tokens) : highest;
    for (int distance = 1; distance < kLanes; distance *= 2) sum = max(sum, simd_shuffle_up(sum, ushort(distance)));
    if (i < count) *sound.at(i) = sum;
    highest = simd_shuffle(sum, ushort(kLanes - 1));
  }
}

UA_INLINE void attention_packing(const thread Arguments& args, Thread t) {
  if (t.simdgroup == 0) make_sound(args.cu_seqlens_q, args.sound_q, args.batch + 1, args.q_len, t.lane);
  else make_sound(args.cu_seqlens_k, args.sound_k, args.batch + 1, args.kv_len, t.lane);
}

}  // namespace ua
