// Moves four neighbouring elements between device memory and a float4.
// Packed vectors need only the alignment of one element, so a view may start anywhere and rows may have any length.
#pragma once

#include "core/kernel.h"

namespace ua {

UA_INLINE float4 load4(const device float* p) { return float4(*(const device packed_float4*)p); }
UA_INLINE float4 load4(const device half* p) { return float4(half4(*(const device packed_half4*)p)); }
UA_INLINE float4 load4(const device bfloat* p) { return float4(bfloat4(*(const device packed_bfloat4*)p)); }

UA_INLINE void store4(device float* p, float4 values) { *(device packed_float4*)p = values; }
UA_INLINE void store4(device half* p, float4 values) { *(device packed_half4*)p = half4(values); }
UA_INLINE void store4(device bfloat* p, float4 values) { *(device packed_bfloat4*)p = bfloat4(values); }

// Up to four elements that are `stride` apart. Those from `count` on are not read, and are `missing`.
template <class T>
UA_INLINE float4 load4(const device T* p, long stride, long count, float missing) {
  if (stride == 1 && count >= 4) return load4(p);
  float4 values = missing;
  UA_UNROLL for (int i = 0; i < 4; ++i) {
    if (i < count) values[i] = float(p[i * stride]);
  }
  return values;
}

template <class T>
UA_INLINE void store4(device T* p, long stride, long count, float4 values) {
  if (stride == 1 && count >= 4) return store4(p, values);
  UA_UNROLL for (int i = 0; i < 4; ++i) {
    if (i < count) p[i * stride] = T(values[i]);
  }
}

UA_INLINE float max_of(float4 values) { return max(max(values.x, values.y), max(values.z, values.w)); }
UA_INLINE float sum_of(float4 values) { return (values.x + values.y) + (values.z + values.w); }

}  // namespace ua
