// A cache in fp8. An element is an e4m3 byte times its token's scale, and is rounded to the queries' type.
#pragma once

#include "attention/kv/pages.h"
#include "core/e4m3.h"

namespace ua {

template <int Dim>
struct Fp8Token {
  Strided<uint8_t> bytes;
  float scale;
  bool exists;

  UA_INLINE Quad quad(int dim) const thread {
    Quad values = Quad(T(0.0f));
    if (!exists) return values;
    if (dim + 4 <= Dim && (kUnitStrides || bytes.stride == 1)) {
      const uchar4 four = uchar4(*(const device packed_uchar4*)(bytes.data + dim));
      UA_UNROLL for (int i = 0; i < 4; ++i) values[i] = decode(four[i]);
    } else {
      for (int i = 0; i < min(Dim - dim, 4); ++i) values[i] = decode(bytes.at(dim + i));
    }
    return values;
  }

  UA_INLINE Run run(int dim) const thread {
    Run values;
    UA_UNROLL for (int i = 0; i < kRunElements; i += 4) values.at[i / 4] = quad(dim + i);
    return values;
  }

 private:
  UA_INLINE T decode(uint byte) const thread { return T(scale * from_e4m3(byte)); }
};

template <int Dim>
struct Fp8Arrays {
  using Item = Fp8Token<Dim>;

  View<const uint8_t> bytes;
  View<const KvScale> scales;

  // Bit i of `axes` is set if the scales differ along axis i.
  static UA_INLINE Fp8Arrays of(View<const uint8_t> bytes, View<const KvScale> scales, int axes) {
    UA_UNROLL for (int axis = 0; axis < 3; ++axis) scales.strides[axis] *= (axes >> axis) & 1;
    return {bytes, scales};
  }

  UA_INLINE Item token(Slot slot, bool exists) const thread {
    return {Strided<uint8_t>::of(bytes, slot), exists ? float(Strided<KvScale>::of(scales, slot).at(0)) : 0.0f, exists};
  }
};

using KeyArrays = Fp8Arrays<kHeadDim>;
using ValueArrays = Fp8Arrays<kValueDim>;

UA_INLINE KeyArrays key_arrays(const thread Arguments& args) {
  return KeyArrays::of(args.k, args.k_scales, args.k_scale_axes);
}

UA_INLINE ValueArrays value_arrays(const thread Arguments& args) {
  return ValueArrays::of(args.v, args.v_scales, args.v_scale_axes);
}

}  // namespace ua
