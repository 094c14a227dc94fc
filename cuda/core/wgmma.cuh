// Hopper's matrix products. A warpgroup starts one on 64 rows, a fragment for each warp, and later waits for it.
#pragma once
#include "core/tma.cuh"
#include "core/wgmma_operands.cuh"

namespace wgmma {

// How the tensor cores find 16 steps of a sum in a `Panels` tile. The high word is the same for all: 128-byte swizzle,
// and 1024 bytes from one group of 8 rows to the next. The low word has the address and the distance between panels.
struct Descriptor { u32 low; };
#define DESCRIBE(name, low) ".reg .b64 " name "; mov.b64 " name ", {" low ", 0x40000040};\n"

template <class Tile> INLINE Descriptor describe(const Tile& tile, int offset) {
  const u32 address = shared_address(&tile) % (1 << 18);  // in a cluster, the block's rank lies above
  return {(address >> 4) + (offset >> 4) + (Tile::PANEL_BYTES >> 4 << 16)};
}
template <class Tile> INLINE Descriptor columns(const Tile& tile, int k) {
  return describe(tile, k / 4 * Tile::PANEL_BYTES + k % 4 * 32);
}
template <class Tile> INLINE Descriptor rows(const Tile& tile, int k) { return describe(tile, k * 16 * 128); }

struct Registers { u32 at[4]; };

template <int N> INLINE Registers columns(const HalfFragment<N>& fragment, int k) {
  return {fragment.at[4 * k], fragment.at[4 * k + 1], fragment.at[4 * k + 2], fragment.at[4 * k + 3]};
}

// sums = a * b, plus sums if `add`. The sum runs along b's columns, or with B_BY_ROWS along its rows; likewise a's.
// Operands that are only read are bound as outputs all the same, so that their numbers do not depend on N.
template <class T, bool B_BY_ROWS, bool A_BY_ROWS = false, int N, class A>
INLINE void step(Fragment<N>& sums, A a, Descriptor b, u32 add) {
  Registers f{};
  if constexpr (SAME<A, Descriptor>) f.at[0] = a.low;
  else f = a;
#define ISSUE(n, type, left, flags)                                                                          \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %5, 0;\n" DESCRIBE("a", "%0") DESCRIBE("b", "%4")         \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" SUMS_##n "}, " left      \
               ", b, add, 1, 1, " flags "; }"                                                                \
               : "+r"(f.at[0]), "+r"(f.at[1]), "+r"(f.at[2]), "+r"(f.at[3]), "+r"(b.low), "+r"(add), OPERANDS_##n)
#define BY_SOURCE(n, type)                                                        \
  if constexpr (A_BY_ROWS) ISSUE(n, type, "a", "1, 1");                           \
  else if constexpr (SAME<A, Descriptor> && B_BY_ROWS) ISSUE(n, type, "a", "0, 1"); \
  else if constexpr (SAME<A, Descriptor>) ISSUE(n, type, "a", "0, 0");            \
  else if constexpr (B_BY_ROWS) ISSUE(n, type, "{%0, %1, %2, %3}", "1");          \
  else ISSUE(n, type, "{%0, %1, %2, %3}", "0");
#define BY_TYPE(n)                                      \
  if constexpr (N == n && SAME<T, f16>) { BY_SOURCE(n, "f16") } \
  else if constexpr (N == n) { BY_SOURCE(n, "bf16") }
  static_assert(SAME<T, f16> || SAME<T, bf16>);
  static_assert(N % 16 == 0 && N <= 256 && (!A_BY_ROWS || (B_BY_ROWS && SAME<A, Descriptor>)));
  FOR_EACH_WIDTH(BY_TYPE)
#undef BY_TYPE
#undef BY_SOURCE
#undef ISSUE
}

// The compiler does not know that a product runs on after its statement. This ties the registers to a point in time.
template <int N> INLINE void pin(Fragment<N>& fragment) {
  UNROLL for (int e = 0; e < fragment.SIZE; ++e) asm volatile("" : "+f"(fragment.at[e])::"memory");
}
template <int N> INLINE void pin(HalfFragment<N>& fragment) {
  UNROLL for (int r = 0; r < fragment.SIZE; ++r) asm volatile("" : "+r"(fragment.at[r])::"memory");
}

INLINE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts sums = a * transposed(b), over DEPTH columns. `a` is a tile of 64 rows or a HalfFragment.
template <class T, int DEPTH, int N, class A, class B>
INLINE void start_times_transposed(Fragment<N>& sums, const A& a, const B& b) {
  begin();
  UNROLL for (int k = 0; k < DEPTH / 16; ++k) step<T, false>(sums, columns(a, k), columns(b, k), k > 0);
  commit();
}

// Starts sums = transposed(a) * b, over DEPTH rows of two tiles.
template <class T, int DEPTH, int N, class A, class B>
INLINE void start_transposed_times(Fragment<N>& sums, const A& a, const B& b) {
  begin();
  UNROLL for (int k = 0; k < DEPTH / 16; ++k) step<T, true, true>(sums, rows(a, k), rows(b, k), k > 0);
  commit();
}

// Starts sums += a * b.
template <class T, int N, int DEPTH, class B>
INLINE void start_adding(Fragment<N>& sums, HalfFragment<DEPTH>& a, const B& b) {
  pin(sums), pin(a);
  begin();
  UNROLL for (int k = 0; k < DEPTH / 16; ++k) step<T, true>(sums, columns(a, k), rows(b, k), true);
  commit();
}

// Waits until at most the RUNNING latest products are unfinished; `results` are those of the ones that this ends.
template <int RUNNING, class... Fragments> INLINE void finish(Fragments&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
  (pin(results), ...);
}

}  // namespace wgmma
