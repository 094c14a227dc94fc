// The options that act on scores, once for every kernel. One that is off compiles to nothing.
// Each comes for one score, and for a slab of them with either queries or keys on its rows.
#pragma once
#include "attention/sequence.cuh"
#include "core/math.cuh"
#include "core/random.cuh"
#include "core/slab.cuh"

// Without an option that needs the scaled score, a logit is the bare product q·k and the scale joins the exponential's
// own multiplication. `logit * logit_unit(p)` is the logit of the contract in either case. Wider elements
// cannot afford that: lse holds a rounded logit, and a weight of 1 comes back only if that very number is subtracted.
constexpr bool ADJUSTED_LOGITS = SOFTCAP || BIAS || ALIBI;
constexpr bool SCALED_LOGITS = ADJUSTED_LOGITS || !POSITIVE_SCALE || sizeof(Element) > 2;
INLINE Wide logit_unit(const Params& p) { return SCALED_LOGITS ? Wide(1) : p.scale; }
INLINE Wide logit_unit_log2(const Params& p) { return SCALED_LOGITS ? Wide(LOG2_E) : p.scale_log2; }

// Never fused with an addition, so that it rounds alike in every kernel.
INLINE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
INLINE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// Where a lane's elements of a slab lie among the scores.
template <bool KEYS_ON_ROWS> struct SlabPlace {
  int row, column;

  static INLINE SlabPlace of(int slab_row, int slab_column) {
    return {slab_row + slab_first_row(), slab_column + slab_first_column()};
  }
  INLINE int query(int e) const { return KEYS_ON_ROWS ? column + Slab<8>::column_of(e) : row + Slab<8>::row_of(e); }
  INLINE int key(int e) const { return KEYS_ON_ROWS ? row + Slab<8>::row_of(e) : column + Slab<8>::column_of(e); }
};
using QueriesByKeys = SlabPlace<false>;
using KeysByQueries = SlabPlace<true>;

// One query head of one sequence.
struct Head {
  const Params& p;
  Sequence sequence;
  int index;
  Wide slope;
  DropoutBits bits;
  int mask_entry = p.mask_entry(sequence.index), bias_entry = p.bias_entry(sequence.index);

  static INLINE Head of(const Params& p, const Sequence& sequence, int index) {
    Head head{p, sequence, index};
    if constexpr (ALIBI)
      head.slope = p.alibi_slopes[min(sequence.index, p.batch - 1) * i64(p.slope_batch_stride) + index];
    if constexpr (DROPOUT) head.bits = DropoutBits::of(p.device_seed ? *p.device_seed : p.seed, sequence.index, index);
    return head;
  }

  INLINE int kv_index() const { return index / p.group; }
  INLINE Wide sink() const { return SINKS && (!PACKED || sequence.index < p.batch) ? p.sinks[index] : -Wide(INF); }

  // The keys for `count` queries from query i. If there are none, `end <= begin`.
  INLINE KeySpan keys_for(int i, int count) const {
    if (i >= sequence.q_len) return {};
    const int bottom = min(i + count, sequence.q_len) - 1;
    const Range upper = sequence.keys_of(i), lower = sequence.keys_of(bottom);
    KeySpan span{max(upper.begin, 0), lower.end, lower.begin, upper.end};
    if constexpr (SPANS) {
      const int entry = MASK ? mask_entry : bias_entry;
      const KeySpan* spans = p.mask_spans + entry * p.span_batch_stride + index * p.span_head_stride;
      const bool by_query = (MASK ? p.mask.strides[2] : p.bias.strides[2]) != 0;
      Range any{p.kv_len, 0};
      for (int block = by_query ? i / SPAN_ROWS : 0; block <= (by_query ? bottom / SPAN_ROWS : 0); ++block) {
        const KeySpan part = spans[block];
        any = {min(any.begin, part.begin), max(any.end, part.end)};
        span.solid_begin = max(span.solid_begin, part.solid_begin);
        span.solid_end = min(span.solid_end, part.solid_end);
      }
      span.begin = max(span.begin, any.begin);
      span.end = min(span.end, any.end);
    }
    return span;
  }

  // ---- One score. Queries and keys past the arrays' ends are allowed.

  template <class T> INLINE T element_of(const Strided<const T>& x, int entry, int i, int j) const {
    return x.row(entry, index, min(i, p.q_len - 1))[min(j, p.kv_len - 1) * x.strides[3]];
  }
  INLINE Wide bias(int i, int j) const { return BIAS ? Wide(widen(element_of(p.bias, bias_entry, i, j))) : Wide(0); }

  // `cap_slope` becomes the derivative of the soft cap, by which the backward pass multiplies.
  INLINE Wide logit(Wide product, Wide bias, int i, int j, Wide& cap_slope) const {
    if constexpr (!SCALED_LOGITS) return product;
    if constexpr (!ADJUSTED_LOGITS) return rounded_product(product, p.scale);
    Wide x = product * p.scale;
    if constexpr (SOFTCAP) {
      const Wide inner = product * p.scale_over_softcap;
      const Wide capped = SAME<Element, bf16> ? rough_tanh(inner) : tanh(inner);
      x = capped * p.softcap;
      cap_slope = fmax(1 - capped * capped, Wide(0));  // fmax turns a hidden key's NaN into 0
    }
    if constexpr (ALIBI) x -= slope * Wide(abs(i + sequence.offset - j));
    if constexpr (BIAS) x = bias == -INF ? bias : x + bias;  // -inf hides a key even if its score is NaN
    return x;
  }

  INLINE bool visible(int i, int j) const {
    const Range keys = sequence.keys_of(i);
    return i < sequence.q_len && j >= keys.begin && j < keys.end && (!MASK || element_of(p.mask, mask_entry, i, j));
  }

  // What is kept must still be multiplied by `p.keep_scale`, which is cheapest on the result.
  INLINE bool kept(int i, int j) const { return !DROPOUT || bits.at(i, j) >= p.drop_below; }
  INLINE Wide through_dropout(Wide dweight, bool kept) const {
    return !DROPOUT ? dweight : kept ? dweight * p.keep_scale : 0;
  }

  // ---- A slab of scores.

  // Products become logits. `bias_of(e)` is the bias of element e, for kernels that have it at hand.
  template <int N, class Place, class Bias>
  INLINE void to_logits(Slab<N>& scores, Place place, Slab<N>& cap_slopes, Bias bias_of) const {
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      Wide cap_slope = 1;
      scores.at[e] = logit(scores.at[e], bias_of(e), place.query(e), place.key(e), cap_slope);
      cap_slopes.at[e] = cap_slope;
    }
  }
  template <int N, class Place> INLINE void to_logits(Slab<N>& scores, Place place, Slab<N>& cap_slopes) const {
    to_logits(scores, place, cap_slopes, [&](int e) { return bias(place.query(e), place.key(e)); });
  }
  template <int N, class Place> INLINE void to_logits(Slab<N>& scores, Place place) const {
    Slab<N> unused;
    to_logits(scores, place, unused);
  }

  // Hidden keys get `hidden`. A tile that is solid does not need this. Queries past q_len are the caller's to ignore.
  template <int N, bool KEYS_ON_ROWS>
  INLINE void hide(Slab<N>& scores, SlabPlace<KEYS_ON_ROWS> place, float hidden = -INF) const {
    constexpr bool BOUND_BEGIN = KEYS_ON_ROWS ? BOUND_RIGHT : BOUND_LEFT;
    Range columns[2];  // counted from the lane's first column, so that each test is against a constant
    const u8* mask_rows[2];
    const i64 mask_step = p.mask.strides[KEYS_ON_ROWS ? 2 : 3];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = place.row + 8 * half;
      const int i = KEYS_ON_ROWS ? place.column : min(row, p.q_len - 1), j = KEYS_ON_ROWS ? row : place.column;
      mask_rows[half] = p.mask.row(mask_entry, index, i) + j * p.mask.strides[3];
      Range range = KEYS_ON_ROWS ? sequence.queries_of(row) : sequence.keys_of(row);
      if (KEYS_ON_ROWS && row >= sequence.kv_len) range.end = 0;
      columns[half] = {range.begin - place.column, range.end - place.column};
    }
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      const Range range = columns[scores.half_of(e)];
      bool seen = scores.column_of(e) < range.end && (!BOUND_BEGIN || scores.column_of(e) >= range.begin);
      if (MASK && seen) seen = mask_rows[scores.half_of(e)][scores.column_of(e) * mask_step];
      if (!seen) scores.at[e] = hidden;
    }
  }

  template <int N, class Place> INLINE void drop(Slab<N>& weights, Place place) const {
    UNROLL for (int e = 0; e < weights.SIZE; ++e)
      if (!kept(place.query(e), place.key(e))) weights.at[e] = 0;
  }
};
