// The KV source of keys and values that have tangents.
#pragma once
#include "attention/common/kv_source.cuh"

// Rows of DIM elements, and their tangents if they MOVE.
template <int DIM, bool MOVE> struct DualRows { Rows<Element> value, tangent; };

// The keys and values of one KV head, from some key on.
struct KeyRows {
  DualRows<HEAD_DIM, TK> k;
  DualRows<VALUE_DIM, TV> v;

  static INLINE KeyRows of(const Params& p, const Sequence& sequence, int head, int j) {
    const KvSource kv{p, sequence, head};
    return {{kv.keys(j), key_rows(sequence, p.tk, head, j)}, {kv.values(j), key_rows(sequence, p.tv, head, j)}};
  }
};
