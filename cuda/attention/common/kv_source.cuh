// The KV source: where key j and its value are, and how they become operands. No kernel addresses K or V otherwise.
//
// A source gives `keys(j)` and `values(j)`, the rows from j on in the form that a tile's `fetch` takes, and the factors
// by which products with those rows must be multiplied. f16x2.cuh has the source for float32 on tensor cores,
// sm90/kv_source.cuh the one for the copy engine, and decode/kv_source.cuh that for paged and quantized caches.
#pragma once
#include "attention/common/rows.cuh"

// One KV head of one sequence, in the caller's arrays.
struct KvSource {
  const Params& p;
  const Sequence& sequence;
  int head;

  INLINE Rows<Element> keys(int j) const { return key_rows(sequence, p.k, head, j); }
  INLINE Rows<Element> values(int j) const { return key_rows(sequence, p.v, head, j); }
  INLINE float key_descale(int) const { return 1; }
  INLINE float value_descale(int) const { return 1; }
};
