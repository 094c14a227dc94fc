// Blocks that share a walk of the backward pass each leave float32 sums, and a last kernel adds those in order.
#pragma once
#include "attention/common/params.cuh"
#include "core/packet.cuh"
#include "core/threads.cuh"

constexpr int PARTS_THREADS = 256;

struct GradientParts { GRADIENT_PARTS_FIELDS };

INLINE Strided<float> part_number(int n, Strided<float> parts) {
  parts.data += n * parts.strides[3];
  return parts;
}

// The body of that kernel: dv if `is_of_p`, and otherwise dk or dq. A thread takes four columns of one row.
INLINE void add_up_parts(const Params& p, const GradientParts& parts, bool of_keys, bool is_of_p) {
  wait_for_earlier_grid();
  let_next_grid_start();
  auto add_up = [&](const Strided<float>& from, const Strided<Element>& to, u32 columns) {
    const u32 first = 4 * (blockIdx.x * PARTS_THREADS + threadIdx.x);
    if (first >= from.strides[3]) return;
    Vector<float> sum{};
    _Pragma("unroll 8") for (int n = 0; n < parts.count; ++n) {
      const auto part = Vector<float>::load(part_number(n, from).data + first);
      UNROLL for (int e = 0; e < 4; ++e) sum.at[e] += part.at[e];
    }
    const u32 tokens = of_keys ? p.kv_len : p.q_len, heads = of_keys ? p.kv_heads : p.heads, row = first / columns;
    Element* own = to.row(row / tokens / heads, row / tokens % heads, row % tokens) + first % columns;
    Packet<Element, 4>::of([&](int e) { return sum.at[e]; }).store(own);
  };
  if (is_of_p) add_up(parts.of_p, p.dv, p.value_dim);
  else if (of_keys) add_up(parts.of_ds, p.dk, p.head_dim);
  else add_up(parts.of_ds, p.dq, p.head_dim);
}
