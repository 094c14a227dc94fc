// The first argument of every attention kernel. params.py mirrors it, and supplies Element, BiasElement and a
// constant for each option. q, k, v, out, dout, dq, dk and dv have aligned rows of whole 16-byte vectors.
#pragma once

using Wide = WideOf<Element>;

// The keys that a block of queries may see, and among them a run that all of its queries do see.
struct alignas(16) KeySpan {
  int begin, end, solid_begin, solid_end;

  INLINE bool is_solid(int first, int count) const { return first >= solid_begin && first + count <= solid_end; }
};

// Batch axes along which a mask or bias is broadcast, though not along all: `times` sequences, `step` apart, read one
// entry of it. So a repeat is a digit of a sequence's index, and the other digits make the entry.
struct Repeat { u32 times, step; };

// The mask's and then the bias's, outermost first. Without any, this takes no room among the parameters.
template <int COUNT> struct Repeats { Repeat repeats[COUNT]; };
template <> struct Repeats<0> { static constexpr const Repeat* repeats = nullptr; };

constexpr int COUNTERS = 3;

struct Params : Repeats<MASK_REPEATS + BIAS_REPEATS> {
  Strided<Element> q, k, v, out, dout, dq, dk, dv;
  Strided<const u8> mask;
  Strided<const BiasElement> bias;
  Strided<BiasElement> dbias;
  Wide *lse, *dlse, *delta;  // [B, H, Tq]; lse (forward) and dlse may be null
  Wide* lse_residuals;       // like lse, in a backward pass with a bias (residuals.cu)
  const Wide *alibi_slopes, *sinks;
  KeySpan* mask_spans;
  const int *q_lengths, *kv_lengths, *q_offsets, *cu_seqlens_q, *cu_seqlens_k;
  const u64* device_seed;  // if null, `seed` holds it
  u32* counters;           // COUNTERS zeros, one for each kernel that draws its tiles (hopper/schedule.cuh); or null
  struct HeadNotes* head_notes;  // null unless float32 is split for the tensor cores
  u64 seed;
  i64 span_batch_stride, span_head_stride;
  int batch, heads, kv_heads, group, q_len, kv_len, head_dim, value_dim;
  int slope_batch_stride;
  int q_offset;  // if OFFSET and q_offsets is null
  int window_left, window_right;
  u32 drop_below;
  Wide scale, scale_log2, softcap, scale_over_softcap, keep_scale;

  // Along the array's first axis, whose stride is 0 if all sequences share one entry.
  INLINE int mask_entry(int sequence) const { return entry<0, MASK_REPEATS>(sequence); }
  INLINE int bias_entry(int sequence) const { return entry<MASK_REPEATS, BIAS_REPEATS>(sequence); }

  // Number `n` of the sequences that read an entry of the bias.
  INLINE int reader_of_bias(u32 entry, u32 n) const {
    UNROLL for (int r = BIAS_REPEATS - 1; r >= 0; --r) {
      const auto [times, step] = repeats[MASK_REPEATS + r];
      entry = (entry / step * times + n % times) * step + entry % step;
      n /= times;
    }
    return entry + n;
  }

  template <int FIRST, int COUNT> INLINE int entry(u32 sequence) const {
    UNROLL for (int r = FIRST; r < FIRST + COUNT; ++r) {
      const auto [times, step] = repeats[r];
      sequence = sequence / (times * step) * step + sequence % step;
    }
    return sequence;
  }
};
static_assert(sizeof(Params) == PARAMS_BYTES, "params.py must mirror Params");
