// standin_simd.h for the proxy compiler (proxy.py). Nothing here runs: each function only takes the registers that
// Apple's instruction would, and stays where it is.
#pragma once

namespace standin {

template <class T> struct LaneElements {
  T& operator[](int index) { return own[index]; }
  T own[2];
};

template <class T> T exchanged(T value, uint lane) {
  uint bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = __builtin_amdgcn_ds_bpermute(4 * lane, bits);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint lane() { return __builtin_amdgcn_mbcnt_lo(~0u, 0); }

}  // namespace standin

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };
inline void simdgroup_barrier(mem_flags) {
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "wavefront");
  __builtin_amdgcn_sched_barrier(0);
}
inline void threadgroup_barrier(mem_flags flags) {
  simdgroup_barrier(flags);
  __builtin_amdgcn_s_barrier();
  simdgroup_barrier(flags);
}

template <class T> T simd_shuffle(T value, ushort n) { return standin::exchanged(value, n); }
template <class T> T simd_shuffle_xor(T value, ushort n) { return standin::exchanged(value, standin::lane() ^ n); }
template <class T> T simd_shuffle_down(T, ushort);
template <class T> T simd_shuffle_up(T, ushort);
template <class T> T simd_shuffle_and_fill_up(T, T, ushort);
template <class T> T simd_prefix_inclusive_sum(T);
template <class T> T simd_sum(T value) { return standin::exchanged(value, 0); }
template <class T> T simd_max(T value) { return standin::exchanged(value, 1); }
template <class T> T simd_min(T value) { return standin::exchanged(value, 2); }
inline bool simd_any(bool value) { return __builtin_amdgcn_ballot_w32(value) != 0; }

template <class T, int Rows, int Columns = Rows> struct simdgroup_matrix {
  standin::LaneElements<T>& thread_elements() { return *(standin::LaneElements<T>*)&pair; }
  auto bits() const { return __builtin_bit_cast(conditional_t<sizeof(T) == 2, uint, ulong>, pair); }
  vec<T, 2> pair;
};

template <class A, class B>
void simdgroup_multiply_accumulate(simdgroup_matrix<float, 8>& d, simdgroup_matrix<A, 8> a, simdgroup_matrix<B, 8> b,
                                   simdgroup_matrix<float, 8> c) {
  asm volatile("; multiply" : "+v"(c.pair) : "v"(a.bits()), "v"(b.bits()));
  d = c;
}

}  // namespace metal
