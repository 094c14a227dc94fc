// A cache in int8 or int4: unsigned integers of kKvBits bits in 32-bit words, lowest bits first. An element is
// scale * integer + bias, with a scale and a bias for each group of elements, and is rounded to the queries' type.
#pragma once

#include "attention/kv/pages.h"

namespace ua {

constant constexpr int kWordElements = 32 / kKvBits;

// Dim is a multiple of Group, and that of a run.
template <int Dim, int Group, class Word>
struct AffineToken {
  Strided<Word> words;
  Strided<KvScale> scales, biases;
  bool exists;

  UA_INLINE Quad quad(int dim) const thread {
    if (!exists || dim >= Dim) return Quad(T(0.0f));
    return decode(word(dim / kWordElements), dim, float(scales.at(dim / Group)), float(biases.at(dim / Group)));
  }

  UA_INLINE Run run(int dim) const thread {
    Run values = {};
    if (!exists || dim >= Dim) return values;
    const float scale = float(scales.at(dim / Group)), bias = float(biases.at(dim / Group));
    UA_UNROLL for (int i = 0; i < kRunElements; i += kWordElements) {
      const uint bits = word((dim + i) / kWordElements);
      UA_UNROLL for (int e = 0; e < kWordElements; e += 4) values.at[(i + e) / 4] = decode(bits, e, scale, bias);
    }
    return values;
  }

 private:
  UA_INLINE uint word(int index) const thread { return uint(kUnitStrides ? words.data[index] : words.at(index)); }

  // The quad that starts at `dim`, from the word that holds it.
  static UA_INLINE Quad decode(uint bits, int dim, float scale, float bias) {
    Quad values;
    UA_UNROLL for (int i = 0; i < 4; ++i) {
      const uint integer = (bits >> ((dim % kWordElements + i) * kKvBits)) & ((1u << kKvBits) - 1);
      values[i] = T(fma(scale, float(integer), bias));
    }
    return values;
  }
};

template <int Dim, int Group, class Word>
struct AffineArrays {
  using Item = AffineToken<Dim, Group, Word>;

  View<const Word> words;
  View<const KvScale> scales, biases;

  UA_INLINE Item token(Slot slot, bool exists) const thread {
    return {Strided<Word>::of(words, slot), Strided<KvScale>::of(scales, slot), Strided<KvScale>::of(biases, slot),
            exists};
  }
};

using KeyArrays = AffineArrays<kHeadDim, kKeyGroup, KeyWord>;
using ValueArrays = AffineArrays<kValueDim, kValueGroup, ValueWord>;

UA_INLINE KeyArrays key_arrays(const thread Arguments& args) { return {args.k, args.k_scales, args.k_biases}; }
UA_INLINE ValueArrays value_arrays(const thread Arguments& args) { return {args.v, args.v_scales, args.v_biases}; }

}  // namespace ua
