// Quantizes rows to int8, int4 or fp8. `QuantizeProblem` in problems.py has the arithmetic, which must hold to the bit,
// so no operation here may be fused or approximate.
//
// LANES neighbouring lanes take a group, which in fp8 is a whole row. Each holds PACKETS runs of 8 elements.
#include "core/threads.cuh"

constexpr int RUN = 8;
using Scale = Choose<FP8, float, Element>;

struct Params { PARAMS_FIELDS };

struct Extremes {
  float low = INF, high = -INF;
  int has_nan = 0;

  INLINE void add(float x) { low = min(low, x), high = max(high, x), has_nan |= x != x; }
  INLINE Extremes of_group() const {
    return {reduce_lanes<LANES>(low, Min()), reduce_lanes<LANES>(high, Max()), reduce_lanes<LANES>(has_nan, Max())};
  }
  INLINE bool are_finite() const { return !has_nan && low > -INF && high < INF; }
};

// value = scale * integer + bias. The end of the range that is further from zero, and zero, are both exact.
struct Affine {
  static constexpr float TOP = (1 << BITS) - 1;
  float scale, bias;

  static INLINE Affine of(Extremes range) {
    const bool from_low = abs(range.low) > abs(range.high);
    const float size = max((range.high - range.low) / TOP, 1e-7f), step = from_low ? size : -size;
    const float edge = from_low ? range.low : range.high, steps = rintf(edge / step);
    return steps != 0 ? Affine{edge / steps, edge} : Affine{step, 0};
  }
  INLINE u32 code(float x) const { return clamp(rintf((x - bias) / scale), 0.f, TOP); }
};

struct E4m3 {
  float scale, bias;

  static INLINE E4m3 of(Extremes range) { return {max(max(-range.low, range.high) / 448, 0x1p-100f)}; }
  INLINE u32 code(float x) const {
    const float size = min(abs(x / scale), 448.f);
    const u32 bits = __float_as_uint(size);
    const u32 normal = (bits + 0x7ffff + (bits >> 20 & 1) >> 20) - (127 - 7 << 3);
    return __float_as_uint(x) >> 31 << 7 | (size < 0x1p-6f ? u32(rintf(size * 0x1p9f)) : normal);
  }
};

KERNEL __launch_bounds__(THREADS) quantize(const __grid_constant__ Params p) {
  const i64 own = (i64(blockIdx.x) * THREADS + threadIdx.x) / LANES, group = min(own, p.groups - 1);
  const Element* from = p.x + group / p.per_row * p.row_stride + group % p.per_row * p.size * p.column_stride;
  auto first_of = [](int packet) { return (packet * LANES + int(threadIdx.x % LANES)) * RUN; };

  float values[PACKETS][RUN] = {};
  Extremes range;
  UNROLL for (int packet = 0; packet < PACKETS; ++packet)
    UNROLL for (int n = 0; n < RUN; ++n)
      if (const int column = first_of(packet) + n; column < p.size)
        range.add(values[packet][n] = widen(from[column * p.column_stride]));
  range = range.of_group();
  if (own != group) return;

  const auto format = Choose<FP8, E4m3, Affine>::of(range);
  if (threadIdx.x % LANES == 0) {
    p.scales[group] = narrow<Scale>(range.are_finite() ? format.scale : INF - INF);
    if constexpr (!FP8) p.biases[group] = narrow<Scale>(format.bias);
  }
  UNROLL for (int packet = 0; packet < PACKETS; ++packet) {
    u64 codes = 0;
    UNROLL for (int n = 0; n < RUN; ++n) codes |= u64(format.code(values[packet][n])) << n * BITS;
    u8* to = p.data + (group * p.size + first_of(packet)) * BITS / 8;
    if (p.size % RUN == 0) {
      if (first_of(packet) < p.size) *reinterpret_cast<Choose<BITS == 4, u32, u64>*>(to) = codes;
    } else {
      for (int n = 0; n < min(p.size - first_of(packet), RUN); ++n) to[n] = codes >> 8 * n;
    }
  }
}
