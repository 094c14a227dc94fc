// Rotary position embedding of [B, H, T, D]. The backward pass is the same with the sine negated.
//
// A thread owns four pairs of one token in up to kHeads heads, so that it works out each angle once for all of them;
// past the rotated part it owns eight elements, and copies them. No other thread touches its elements, which is what
// makes `out=x` safe. There is no threadgroup memory and no barrier.

#include "rope_angles.h"

namespace ua {

UA_INLINE void rope(const thread Arguments& args, Thread t) {
  // A threadgroup takes a run of (batch, token) places, and its threads cycle through the slots of each.
  const int slots = min(args.slots, int(kThreads)), places = kThreads / slots;
  const long place = long(t.group.y) * places + t.index / slots;
  const int slot = int(t.group.z) * kThreads + t.index % slots;
  if (t.index >= places * slots || slot >= args.slots || place >= args.batch * args.tokens) return;
  const long batch = place / args.tokens, token = place - batch * args.tokens;

  const int first_head = int(t.group.x) * kHeads;
  const Slot own = slot_of(args, slot);
  const Rotation by = rotation_of(args, own, batch, first_head, token);
  for (int head = first_head; head < min(first_head + kHeads, args.heads); ++head) {
    const Halves x = own.load(args.x.at(batch, head, token), args.x.strides[3]);
    own.store(args.y.at(batch, head, token), args.y.strides[3], own.turned(x, by));
  }
}

}  // namespace ua
