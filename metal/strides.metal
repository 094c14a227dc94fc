// Copies the strides of a kernel's views into one array, for a kernel that has no buffer to spare for those of each.
// One thread does it all.

#include "core/kernel.h"

namespace ua {

template <class Element>
UA_INLINE void copy_strides(const thread Arguments& args, int number, View<Element> view) {
  UA_UNROLL for (int axis = 0; axis < 4; ++axis) *args.gathered.at(4 * number + axis) = view.strides[axis];
}

// Calls `copy_strides` for each view. The host writes it behind the kernel (`strides.py`).
UA_INLINE void copy_all_strides(const thread Arguments& args);

UA_INLINE void gather_strides(const thread Arguments& args, Thread t) {
  if (t.index == 0) copy_all_strides(args);
}

}  // namespace ua
