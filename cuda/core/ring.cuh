// Hand-overs between the warps of a Hopper block: barriers in shared memory, and rings of buffers guarded by them.
#pragma once
#include "core/fragment.cuh"

// True in one lane of a converged warp.
INLINE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // One arrival, once all of the warp's lanes have come.
  INLINE void arrive_as_warp() {
    __syncwarp();
    if (elected()) arrive();
  }

  // The phase also stays open until copies have delivered this many bytes.
  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  INLINE void wait(u32 phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra AGAIN; }" ::"r"(shared_address(this)), "r"(phase) : "memory");
  }
};

// Between initialising barriers and the __syncthreads after which the copy engine may use them.
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders a thread's own accesses to shared memory before later ones by the copy engine or wgmma. It is needed after
// reads too: without it the release of a slot can overtake them.
INLINE void fence_async_accesses() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// `full[s]` opens when the writers have filled slot s, `empty[s]` when every reading warp has released it.
// The slots are apart from the barriers, as tiles want a 1024-byte boundary.
template <int STAGES> struct Ring {
  Barrier full[STAGES], empty[STAGES];

  INLINE void init(int writers, int reading_warps) {
    UNROLL for (int s = 0; s < STAGES; ++s) full[s].init(writers), empty[s].init(reading_warps);
  }
};

template <int STAGES> struct Cursor {
  u32 count = 0;  // of slots, modulo two laps: a barrier's phase only tells odd laps from even

  INLINE int stage() const { return count % STAGES; }
  INLINE u32 phase() const { return count / STAGES; }
  INLINE void advance() { count = count + 1 == 2 * STAGES ? 0 : count + 1; }
};

template <class Slot, int STAGES> struct Writer {
  Ring<STAGES>& ring;
  Slot (&slots)[STAGES];
  Cursor<STAGES> next;

  // `write(slot, barrier)` must see to one arrival on the barrier.
  template <class Write> INLINE void fill(Write write) {
    ring.empty[next.stage()].wait(next.phase() ^ 1);
    write(slots[next.stage()], ring.full[next.stage()]);
    next.advance();
  }

  // For a whole warp to call.
  INLINE void put(const Slot& value) {
    fill([&](Slot& slot, Barrier& full) {
      if (elected()) slot = value, full.arrive();
    });
  }
};

// A warp takes slots in order and releases them in the same order. It may hold several.
template <class Slot, int STAGES> struct Reader {
  Ring<STAGES>& ring;
  Slot (&slots)[STAGES];
  Cursor<STAGES> next, oldest;

  INLINE Slot& take() {
    const int stage = next.stage();
    ring.full[stage].wait(next.phase());
    next.advance();
    return slots[stage];
  }
  INLINE Slot& held() const { return slots[oldest.stage()]; }
  INLINE void release() {
    ring.empty[oldest.stage()].arrive_as_warp();
    oldest.advance();
  }
};

// Either side of a ring, by the number of a slot's filling. Rings that move in step then share one counter.
template <class Slot, int STAGES> struct NumberedSlots {
  Ring<STAGES>& ring;
  Slot (&slots)[STAGES];

  INLINE Slot& operator[](u32 n) const { return slots[n % STAGES]; }
  INLINE Slot& take(u32 n) const { return Reader<Slot, STAGES>{ring, slots, cursor(n)}.take(); }
  INLINE void release(u32 n) const { Reader<Slot, STAGES>{ring, slots, {}, cursor(n)}.release(); }
  template <class Write> INLINE void fill(u32 n, Write write) const {
    Writer<Slot, STAGES>{ring, slots, cursor(n)}.fill(write);
  }

 private:
  static INLINE Cursor<STAGES> cursor(u32 n) { return {n % (2 * STAGES)}; }
};

// Ping-pong scheduling: warpgroups take turns at the tensor cores, so that one multiplies while the others do the rest.
template <int WARPGROUPS> struct PingPong {
  int mine;  // hardware barrier 1 + mine admits this warpgroup; 0 is __syncthreads's

  INLINE explicit PingPong(int warpgroup) : mine(warpgroup) {
    if (mine == WARPGROUPS - 1) pass();
  }
  INLINE void wait() const {
    if constexpr (WARPGROUPS > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + mine) : "memory");
  }
  INLINE void pass() const {
    if constexpr (WARPGROUPS > 1)
      asm volatile("bar.arrive %0, 256;" ::"r"(mine == WARPGROUPS - 1 ? 1 : 2 + mine) : "memory");
  }
};

// A warpgroup sets its registers a thread; what one gives up another can take.
template <int REGISTERS> INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
