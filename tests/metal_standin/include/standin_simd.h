// Barriers, SIMD-group functions and simdgroup_matrix: everything for which threads wait for each other.
#pragma once

#define STANDIN_SITE standin::Site site = standin::Site::here()

namespace standin {

template <class T> const Lanes* share(T value, Site site) {
  static_assert(sizeof(T) <= 16 && !__is_class(T) && !__is_same(T, long) && !__is_same(T, ulong) &&
                    !__is_same(T, bool) && !__is_same(T, bfloat),
                "Metal has no SIMD-group functions for this type");
  Bytes16 bytes = 0;
  __builtin_memcpy(&bytes, &value, sizeof value);
  return standin_share(bytes, site);
}

// A lane that is not there reads as all ones, which is a NaN.
template <class T> T value_of(const Lanes* lanes, uint lane) {
  T value;
  if (lane < 32 && (lanes->active >> lane & 1))
    __builtin_memcpy(&value, lanes->values[lane], sizeof value);
  else
    __builtin_memset(&value, 255, sizeof value);
  return value;
}

// Metal declares `thread_elements()` as a vector of 64, of which a lane owns the first two. So it can be indexed, but
// neither assigned nor read as a vector of two.
template <class T> struct LaneElements {
  T& operator[](int index) { return own[index]; }
  LaneElements& operator=(const LaneElements&) = delete;
  T own[2];
};

}  // namespace standin

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
inline void threadgroup_barrier(mem_flags flags, STANDIN_SITE) { standin_threadgroup_barrier(int(flags), site); }
inline void simdgroup_barrier(mem_flags flags, STANDIN_SITE) { standin_simdgroup_barrier(int(flags), site); }

#define STANDIN_SHUFFLE(NAME, SOURCE)                          \
  template <class T> T NAME(T value, ushort n, STANDIN_SITE) { \
    const standin::Lanes* lanes = standin::share(value, site); \
    const uint lane = lanes->caller;                           \
    return standin::value_of<T>(lanes, SOURCE);                \
  }
STANDIN_SHUFFLE(simd_shuffle, n)
STANDIN_SHUFFLE(simd_broadcast, n)
STANDIN_SHUFFLE(simd_shuffle_xor, lane ^ n)
STANDIN_SHUFFLE(simd_shuffle_down, lane + n < 32 ? lane + n : lane)
STANDIN_SHUFFLE(simd_shuffle_up, lane >= n ? lane - n : lane)

// MLX's prelude names these. A shader that calls one fails to load.
template <class T> T simd_shuffle_and_fill_up(T, T, ushort);
template <class T> T simd_prefix_inclusive_sum(T);

#define STANDIN_REDUCTION(NAME, COMBINED)                        \
  template <class T> T NAME(T value, STANDIN_SITE) {             \
    const standin::Lanes* lanes = standin::share(value, site);   \
    uint rest = lanes->active;                                   \
    T a = *(const T*)lanes->values[__builtin_ctz(rest)];         \
    while (rest &= rest - 1) {                                   \
      const T b = *(const T*)lanes->values[__builtin_ctz(rest)]; \
      a = COMBINED;                                              \
    }                                                            \
    return a;                                                    \
  }
STANDIN_REDUCTION(simd_sum, a + b)
STANDIN_REDUCTION(simd_max, max(a, b))
STANDIN_REDUCTION(simd_min, min(a, b))
inline bool simd_any(bool value, STANDIN_SITE) { return simd_max(uint(value), site); }
inline bool simd_all(bool value, STANDIN_SITE) { return simd_min(uint(value), site); }

template <class T, int Rows, int Columns = Rows> struct simdgroup_matrix {
  static_assert(Rows == 8 && Columns == 8 && !__is_integral(T), "a simdgroup_matrix is 8 x 8 float, half or bfloat");
  standin::LaneElements<T>& thread_elements() { return *(standin::LaneElements<T>*)&standin_pair; }
  vec<T, 2> standin_pair = T(NAN);
};
using simdgroup_float8x8 = simdgroup_matrix<float, 8>;
using simdgroup_half8x8 = simdgroup_matrix<half, 8>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat, 8>;

template <class T, int Rows, int Columns = Rows>
simdgroup_matrix<T, Rows, Columns> make_filled_simdgroup_matrix(T value) {
  return {vec<T, 2>(value)};
}

#define STANDIN_MATRIX_MOVE(NAME, MATRIX, SPACE, MOVE)                                                  \
  template <class T>                                                                                    \
  __attribute__((noinline)) void NAME(simdgroup_matrix<T, 8> MATRIX, SPACE T* memory, ulong stride = 8, \
                                      ulong2 origin = 0, bool transposed = false, STANDIN_SITE) {       \
    memory += origin.y * stride + origin.x;                                                             \
    const uint lane = standin_matrix_access(ulong(memory), stride, site);                               \
    for (uint i = 0; i < 2; ++i) {                                                                      \
      const uint row = standin::row(lane), column = standin::column(lane) + i;                          \
      SPACE T& element = memory[transposed ? column * stride + row : row * stride + column];            \
      MOVE;                                                                                             \
    }                                                                                                   \
  }
STANDIN_MATRIX_MOVE(simdgroup_load, &matrix, const device, matrix.standin_pair[i] = element)
STANDIN_MATRIX_MOVE(simdgroup_load, &matrix, const threadgroup, matrix.standin_pair[i] = element)
STANDIN_MATRIX_MOVE(simdgroup_store, matrix, device, element = matrix.standin_pair[i])
STANDIN_MATRIX_MOVE(simdgroup_store, matrix, threadgroup, element = matrix.standin_pair[i])

template <class D, class A, class B, class C>
void simdgroup_multiply_accumulate(simdgroup_matrix<D, 8>& d, simdgroup_matrix<A, 8> a, simdgroup_matrix<B, 8> b,
                                   simdgroup_matrix<C, 8> c, STANDIN_SITE) {
  const float2 sum =
      standin_multiply_accumulate(float2(a.standin_pair), float2(b.standin_pair), float2(c.standin_pair), site);
  d.standin_pair = __builtin_convertvector(sum, vec<D, 2>);
}

}  // namespace metal
