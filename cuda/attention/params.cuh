// The first argument of every attention kernel. params.py mirrors it, and supplies Element, BiasElement and a
// constant for each option. q, k, v, out, dout, dq, dk and dv have aligned rows of whole 16-byte vectors.
#pragma once

using Wide = WideOf<Element>;

// The keys that a block of queries may see, and among them a run that all of its queries do see.
struct alignas(16) KeySpan {
  int begin, end, solid_begin, solid_end;

  INLINE bool is_solid(int first, int count) const { return first >= solid_begin && first + count <= solid_end; }
};

struct Params {
  Strided<Element> q, k, v, out, dout, dq, dk, dv;
  Strided<const u8> mask;
  Strided<const BiasElement> bias;
  Strided<BiasElement> dbias;
  Wide *lse, *dlse, *delta;  // [B, H, Tq]; lse (forward) and dlse may be null
  const Wide *alibi_slopes, *sinks;
  KeySpan* mask_spans;
  const int *q_lengths, *kv_lengths, *q_offsets, *cu_seqlens_q, *cu_seqlens_k;
  const u64* device_seed;  // if null, `seed` holds it
  u64 seed;
  i64 span_batch_stride, span_head_stride;
  int batch, heads, kv_heads, group, q_len, kv_len, head_dim, value_dim;
  int slope_batch_stride;
  int q_offset;  // if OFFSET and q_offsets is null
  int window_left, window_right;
  u32 drop_below;
  Wide scale, scale_log2, softcap, scale_over_softcap, keep_scale;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "params.py must mirror Params");
