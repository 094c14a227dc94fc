// What warps wait at: named barriers, mbarriers, and the cluster's barrier.
#pragma once
#include "machine.h"

struct Mbarrier {
  u32 phase : 1, expected : 15, pending : 16;
  int bytes;

  static Mbarrier& at(const Warp& w, const Instruction& i, int operand, int lane) {
    return *reinterpret_cast<Mbarrier*>(w.shared(w.address(i, operand, lane), 8, 8));
  }

  void update(u32 arrivals, int more_bytes) {
    require(pending <= expected && arrivals <= pending, "an arrival that an mbarrier does not expect");
    pending -= arrivals, bytes += more_bytes;
    if (pending == 0 && bytes == 0) phase ^= 1, pending = expected;
  }
};

inline Execute mbarrier(Mnemonic m) {
  if (m.starts("mbarrier.init"))
    return [](Warp& w, const Instruction& i, u32 lanes) {
      return each_lane(lanes, [&](int lane) {
        const u32 count = w.get<u32>(i[2], lane);
        Mbarrier::at(w, i, 0, lane) = {0, count, count, 0};
      });
    };
  if (m.starts("mbarrier.arrive"))
    return [](Warp& w, const Instruction& i, u32 lanes) {
      return each_lane(lanes, [&](int lane) {
        Mbarrier::at(w, i, 1, lane).update(1, i.count > 3 ? w.get<int>(i[3], lane) : 0);
      });
    };
  if (m.starts("mbarrier.try_wait.parity"))  // it never gives up
    return [](Warp& w, const Instruction& i, u32 lanes) {
      bool open = true;
      each_lane(lanes, [&](int lane) { open &= Mbarrier::at(w, i, 1, lane).phase != w.get<u32>(i[3], lane); });
      return open && each_lane(lanes, [&](int lane) { w.set(i[0], lane, true); });
    };
  return nullptr;
}

// Without a count of threads, it is for all that have not ended.
template <bool WAITS, bool REDUCES> bool named_barrier(Warp& w, const Instruction& i, u32 lanes) {
  const int lane = std::countr_zero(lanes);
  NamedBarrier& barrier = w.block->barriers[w.get<u32>(i[REDUCES], lane) % 16];
  if (w.awaited_generation < 0) {
    w.awaited_generation = barrier.generation, barrier.arrived += 32;
    if (REDUCES) each_lane(lanes, [&](int each) { barrier.any |= w.get<bool>(i[2], each); });
  }
  if (barrier.arrived >= (!REDUCES && i.count > 1 ? w.get<u32>(i[1], lane) : w.block->live_threads))
    barrier = {0, barrier.generation + 1, false, barrier.any};
  if (WAITS && barrier.generation == w.awaited_generation) return false;
  w.awaited_generation = -1;
  return !REDUCES || each_lane(lanes, [&](int each) { w.set(i[0], each, barrier.result); });
}

inline Execute barrier(Mnemonic m) {
  if (m.starts("bar.sync") || m.starts("barrier.sync")) return named_barrier<true, false>;
  if (m.starts("bar.arrive")) return named_barrier<false, false>;
  if (m.starts("bar.red.or")) return named_barrier<true, true>;
  if (m.starts("barrier.cluster.arrive"))
    return [](Warp& w, const Instruction&, u32) { return ++w.cluster->arrived > 0; };
  if (m.starts("barrier.cluster.wait"))
    return [](Warp& w, const Instruction&, u32) { return w.cluster->arrived >= w.cluster->warps; };
  return nullptr;
}
