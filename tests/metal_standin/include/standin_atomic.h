// Metal's atomics on 32-bit words of device memory. Fibers never interrupt each other, so plain arithmetic does.
#pragma once

namespace metal {

struct atomic_uint {
 private:
  uint word;
};
enum memory_order { memory_order_relaxed };

#define STANDIN_ATOMIC(NAME, OPERATOR)                                                         \
  inline uint NAME(volatile device atomic_uint* object, uint operand, memory_order,            \
                   standin::Site site = standin::Site::here()) {                               \
    uint* word = standin_atomic(ulong(object), site);                                          \
    const uint before = *word;                                                                 \
    *word = before OPERATOR operand;                                                           \
    return before;                                                                             \
  }
STANDIN_ATOMIC(atomic_fetch_add_explicit, +)
STANDIN_ATOMIC(atomic_fetch_sub_explicit, -)
STANDIN_ATOMIC(atomic_fetch_or_explicit, |)

}  // namespace metal
