// Which keys a query sees, by lengths, causal, window and masks. Kernels ask through their tile walk.
#pragma once
#include "attention/common/place.cuh"
#include "attention/common/sequence.cuh"

// For `count` queries from query i.
INLINE KeySpan visible_keys(const Head& head, int i, int count) {
  const Params& p = head.p;
  const Sequence& sequence = head.sequence;
  if (i >= sequence.q_len) return {};
  const int bottom = min(i + count, sequence.q_len) - 1;
  const Range upper = sequence.keys_of(i), lower = sequence.keys_of(bottom);
  KeySpan span{max(upper.begin, 0), lower.end, lower.begin, upper.end};
  if constexpr (SPANS) {
    if (!p.mask_spans) return {span.begin, span.end};  // keys so few that the pass would not pay
    const int entry = MASK ? head.mask_entry : head.bias_entry;
    const KeySpan* spans = p.mask_spans + entry * p.span_batch_stride + head.index * p.span_head_stride;
    const bool by_query = (MASK ? p.mask.strides[2] : p.bias.strides[2]) != 0;
    KeySpan found{p.kv_len, 0, span.unmasked_begin, span.unmasked_end};
    for (int block = by_query ? i / SPAN_ROWS : 0; block <= (by_query ? bottom / SPAN_ROWS : 0); ++block)
      found = found.joined(spans[block]);
    span = {max(span.begin, found.begin), min(span.end, found.end), found.unmasked_begin, found.unmasked_end};
  }
  return span;
}

// How a partial tile is masked: by position, and by reading the caller's mask, dense or sparse.
struct Mask {
  static INLINE bool shows(const Head& head, int i, int j) {
    const Range keys = head.sequence.keys_of(i);
    return i < head.sequence.q_len && j >= keys.begin && j < keys.end &&
           (!MASK || head.element_of(head.p.mask, head.mask_entry, i, j)) &&
           (!SPARSE || head.p.block_mask->piece(head.in_block_mask(), i, j).shows(i, j));
  }

  // Hidden keys get `hidden`. Queries past q_len are the caller's to ignore.
  template <int N, bool KEYS_ON_ROWS>
  static INLINE void hide(const Head& head, Fragment<N>& scores, FragmentPlace<KEYS_ON_ROWS> place,
                          float hidden = -INF) {
    hide_by_position(head, scores, place, hidden);
    if constexpr (SPARSE) hide_by_blocks(head, scores, place, hidden);
  }

  // And by a dense mask.
  template <int N, bool KEYS_ON_ROWS>
  static INLINE void hide_by_position(const Head& head, Fragment<N>& scores, FragmentPlace<KEYS_ON_ROWS> place,
                                      float hidden = -INF) {
    const Params& p = head.p;
    const Sequence& sequence = head.sequence;
    constexpr bool BOUND_BEGIN = KEYS_ON_ROWS ? BOUND_RIGHT : BOUND_LEFT;
    Range columns[2];  // counted from the lane's first column, so that each test is against a constant
    const u8* mask_rows[2];
    const i64 mask_step = p.mask.strides[KEYS_ON_ROWS ? 2 : 3];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = place.row + 8 * half;
      const int i = KEYS_ON_ROWS ? place.column : min(row, p.q_len - 1), j = KEYS_ON_ROWS ? row : place.column;
      mask_rows[half] = p.mask.row(head.mask_entry, head.index, i) + j * p.mask.strides[3];
      Range range = KEYS_ON_ROWS ? sequence.queries_of(row) : sequence.keys_of(row);
      if (KEYS_ON_ROWS && row >= sequence.kv_len) range.end = 0;
      columns[half] = {range.begin - place.column, range.end - place.column};
    }
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      const Range range = columns[scores.half_of(e)];
      bool seen = scores.column_of(e) < range.end && (!BOUND_BEGIN || scores.column_of(e) >= range.begin);
      if (MASK && !MASK_OF_KEYS && seen) seen = mask_rows[scores.half_of(e)][scores.column_of(e) * mask_step];
      if (!seen) scores.at[e] = hidden;
    }
    if constexpr (MASK_OF_KEYS) hide_by_keys(head, scores, place, hidden);
  }

  // A mask that all queries share is read once for each key. Where keys are columns, each lane reads one of 32.
  template <int N, bool KEYS_ON_ROWS>
  static INLINE void hide_by_keys(const Head& head, Fragment<N>& scores, FragmentPlace<KEYS_ON_ROWS> place,
                                  float hidden) {
    auto shows_key = [&](int j) { return head.element_of(head.p.mask, head.mask_entry, 0, j) != 0; };
    u32 shown[KEYS_ON_ROWS ? 2 : ceil_div(N, 32)];
    const int first = KEYS_ON_ROWS ? place.row : place.column - lane_column_offset() + lane_index();
    UNROLL for (int n = 0; n < sizeof shown / 4; ++n) shown[n] = shows_key(first + (KEYS_ON_ROWS ? 8 : 32) * n);
    if constexpr (!KEYS_ON_ROWS)
      UNROLL for (u32& word : shown) word = __ballot_sync(ALL_LANES, word) >> lane_column_offset();
    UNROLL for (int e = 0; e < scores.SIZE; ++e) {
      const int column = scores.column_of(e);
      if (!(KEYS_ON_ROWS ? shown[scores.half_of(e)] : shown[column / 32] >> column % 32 & 1)) scores.at[e] = hidden;
    }
  }

  // Fragments start on multiples of 16, so each 16 columns are one piece of the mask.
  template <int N, class Place>
  static INLINE void hide_by_blocks(const Head& head, Fragment<N>& scores, Place place, float hidden = -INF) {
    UNROLL for (int first = 0; first < scores.SIZE; first += 8) {
      const MaskPiece piece = head.p.block_mask->piece(head.in_block_mask(), place.query(first), place.key(first));
      UNROLL for (int e = first; e < first + 8; ++e)
        if (!piece.shows(place.query(e), place.key(e))) scores.at[e] = hidden;
    }
  }
};
