// Runs the threads of one threadgroup as fibers on the calling thread. x86-64 only.
//
// A SIMD group runs at a time: each of its lanes runs until it has to wait, then switches straight to the next lane,
// and the last one returns to `run_simdgroup`. When all SIMD groups wait at a barrier, `run_threadgroup` opens it.
#pragma once

extern "C" void standin_switch(void** saved_stack, void* next_stack);
asm(R"(
  .text
  .globl standin_switch
  .hidden standin_switch
standin_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace standin {

constexpr uint kMaxThreads = 1024;
constexpr ulong kStackBytes = 256 * 1024 + 320;  // not a power of two, or all stacks would share their cache sets

enum class Wait { kNone, kShare, kMatrixAccess, kMultiply, kTensorMultiply, kSimdBarrier, kBarrier, kFinished };

// A clock ticks whenever threads meet. The second and third tick only if the meeting also fences that memory.
enum Clock { kAnyMeeting, kDeviceFence, kThreadgroupFence, kClocks };

struct Fiber {
  void* stack;
  Fiber* next;  // the lane to run after this one
  Wait wait;
  int flags;
  Site site;
  uint index;
};

struct SimdGroup {
  Lanes lanes[2];  // alternating, so that a lane may hand in its next value while others still read the last
  uint meetings;
  uint clocks[kClocks];
};

Fiber fibers[kMaxThreads];
SimdGroup simdgroups[kMaxThreads / 32];
uint threadgroup_clocks[kClocks];
uint threadgroup_number;  // counts from 1
uint shuffle;             // varies the order of lanes and SIMD groups from one threadgroup to the next
Fiber scheduler;
Fiber* current;
char error[512];
long multiplies, tensor_multiplies;  // of 8 x 8 x 8 and of 16 x 32 x 16, in this dispatch

void wait(Wait reason, Site site) {
  Fiber* self = current;
  self->wait = reason;
  self->site = site;
  current = self->next;
  standin_switch(&self->stack, current->stack);
}

// Ends the dispatch with a message about `fiber`.
template <class... Values> void report(const Fiber& fiber, Site site, const char* format, Values... values) {
  const int used = snprintf(error, sizeof error / 2, format, values...);
  snprintf(error + used, sizeof error / 2, " (%s:%d, threadgroup %u, thread %u)", site.file, site.line,
           threadgroup_number - 1, fiber.index);
}

template <class... Values> [[noreturn, gnu::noinline]] void fail(Site site, const char* format, Values... values) {
  report(*current, site, format, values...);
  standin_switch(&current->stack, scheduler.stack);
  __builtin_unreachable();
}

// Hands in the caller's value and waits for the rest of its SIMD group.
template <class Value> [[gnu::always_inline]] Lanes& meet(Wait reason, const Value& value, Site site) {
  const uint lane = current->index % 32;
  SimdGroup& group = simdgroups[current->index / 32];
  Lanes& lanes = group.lanes[group.meetings % 2];
  __builtin_memcpy(lanes.values[lane], &value, sizeof value);
  wait(reason, site);
  lanes.caller = lane;
  return lanes;
}

struct MatrixOperands {
  Pair a, b, c;
};

bool has_other_layout;  // lanes hold a matrix's pairs in row-major order, as a future GPU's might

// Replaces each lane's part of `c` with its part of `a * b + c`.
void multiply_accumulate(Lanes& lanes) {
  using Row = float __attribute__((ext_vector_type(8)));
  union Matrix {
    Row rows[8];
    Pair pairs[32];
    Pair& of(uint lane) { return pairs[has_other_layout ? lane : 4 * row(lane) + column(lane) / 2]; }
  } a, b, c;
  ++multiplies;
#pragma unroll
  for (uint lane = 0; lane < 32; ++lane) {
    const auto& operands = *(MatrixOperands*)lanes.values[lane];
    a.of(lane) = operands.a;
    b.of(lane) = operands.b;
    c.of(lane) = operands.c;
  }
#pragma unroll
  for (uint k = 0; k < 8; ++k)
#pragma unroll
    for (uint i = 0; i < 8; ++i) c.rows[i] = __builtin_elementwise_fma(Row(a.rows[i][k]), b.rows[k], c.rows[i]);
#pragma unroll
  for (uint lane = 0; lane < 32; ++lane) ((MatrixOperands*)lanes.values[lane])->c = c.of(lane);
}

bool has_other_tensor_layout;  // lanes hold a block's quads in row-major order

void multiply_tensors(Lanes& lanes) {
  using Row = float __attribute__((ext_vector_type(32)));
  union {
    Row rows[16];
    float at[16][32];
  } b, c;
  float a[16][16];
  auto for_each_element = [&](auto visit) {  // of two blocks side by side
    for (uint lane = 0; lane < 32; ++lane) {
      const uint top = has_other_tensor_layout ? lane / 4 : row(lane);
      const uint left = has_other_tensor_layout ? lane % 4 * 4 : 2 * column(lane);
#pragma unroll
      for (uint i = 0; i < 16; ++i) visit(**(TensorOperands**)lanes.values[lane], i, top + i / 4 % 2 * 8, left + i % 4);
    }
  };
  for_each_element([&](TensorOperands& own, uint i, uint y, uint x) {
    const uint block = i / 8 * 16;
    if (i < 8) a[y][x] = own.left[i];
    (own.transposes_right ? b.at[x][block + y] : b.at[y][block + x]) = own.right[i];
    c.at[y][block + x] = own.sum[i];
  });
  for (uint y = 0; y < 16; ++y)
    for (uint k = 0; k < 16; ++k) c.rows[y] = __builtin_elementwise_fma(Row(a[y][k]), b.rows[k], c.rows[y]);
  for_each_element([&](TensorOperands& own, uint i, uint y, uint x) { own.sum[i] = c.at[y][i / 8 * 16 + x]; });
  ++tensor_multiplies;
}

bool same_place(const Fiber& a, const Fiber& b) { return a.wait == b.wait && a.site.line == b.site.line; }

// Runs `count` lanes until they all finish or wait at a threadgroup barrier.
void run_simdgroup(SimdGroup& group, Fiber* lanes, uint count) {
  for (uint active = ~0u >> (32 - count); active;) {
    current = &scheduler;
    for (uint i = 0; i < 32; ++i) {
      const uint lane = i ^ shuffle % 32;
      if (active >> lane & 1) lanes[lane].next = current, current = lanes + lane;
    }
    // The chain stands for as long as the same lanes keep meeting.
    for (Fiber* const first = current;;) {
      current = first;
      standin_switch(&scheduler.stack, first->stack);
      if (*error) return;

      const uint ran = active;
      const Fiber* leader = nullptr;
      for (uint lane = 0; lane < count; ++lane) {
        const Fiber& fiber = lanes[lane];
        if (fiber.wait == Wait::kFinished)
          active &= ~(1u << lane);
        else if (!leader)
          leader = &fiber;
        else if (!same_place(fiber, *leader))
          return report(fiber, fiber.site, "divergent barrier or SIMD-group function: thread %u is at line %d",
                        leader->index, leader->site.line);
      }
      if (!leader || leader->wait == Wait::kBarrier) return;

      Lanes& shared = group.lanes[group.meetings++ % 2];
      shared.active = active;
      ++group.clocks[kAnyMeeting];
      if (leader->wait == Wait::kSimdBarrier) {
        ++group.clocks[kDeviceFence],
            ++group.clocks[kThreadgroupFence];  // whatever its flags: MLX's kernels rely on that
      } else if (leader->wait != Wait::kShare) {
        if (active != ~0u)
          return report(*leader, leader->site, "divergent matrix operation: %s", "it needs all 32 lanes");
        if (leader->wait == Wait::kMultiply) multiply_accumulate(shared);
        if (leader->wait == Wait::kTensorMultiply) multiply_tensors(shared);
      }
      if (active != ran) break;
    }
  }
}

void run_threadgroup(uint threads, void (*thread_main)()) {
  static char* const stacks = (char*)aligned_alloc(64, kMaxThreads * kStackBytes);
  for (uint i = 0; i < threads; ++i) {
    void** top = (void**)(stacks + (i + 1) * kStackBytes) - 2;
    *top = (void*)thread_main;
    fibers[i] = {top - 6, nullptr, Wait::kNone, 0, {}, i};  // below the return address, six saved registers
  }
  const uint count = (threads + 31) / 32;
  for (;;) {
    shuffle = shuffle * 1664525 + 1013904223;
    for (uint i = 0; i < count && !*error; ++i) {
      const uint s = ((shuffle >> 20 & 1 ? i : count - 1 - i) + (shuffle >> 21)) % count;
      run_simdgroup(simdgroups[s], fibers + s * 32, threads - s * 32 < 32 ? threads - s * 32 : 32);
    }
    const Fiber* leader = fibers;
    while (leader < fibers + threads && leader->wait != Wait::kBarrier) ++leader;
    if (*error || leader == fibers + threads) return;
    for (uint i = 0; i < threads; ++i)
      if (!same_place(fibers[i], *leader))
        return report(fibers[i], leader->site, "divergent barrier: %s", "not reached");
    ++threadgroup_clocks[kAnyMeeting];
    threadgroup_clocks[kDeviceFence] += leader->flags & 1;
    threadgroup_clocks[kThreadgroupFence] += leader->flags >> 1 & 1;
  }
}

}  // namespace standin
