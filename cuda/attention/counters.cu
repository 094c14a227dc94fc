// Zeroes the counters of hopper/schedule.cuh. The next kernel can start beside this one, as it cannot beside a memset.
#include "core/threads.cuh"

KERNEL clear_counters(u32* counters) {
  let_next_grid_start();
  wait_for_earlier_grid();
  counters[threadIdx.x] = 0;
}
