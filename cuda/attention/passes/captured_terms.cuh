// From a fragment of the logits' gradient to the terms that one load of `score_mod` adds to its array's gradient.
//
// Atomic additions are slow, so a warp first sums along the lines on which the load keeps to one element. The host
// tells which from the load's indices. Rows are summed in registers. For other lines the terms go through shared
// memory, 32 columns at a time, and each lane gets one line of 16.
#pragma once
#include "attention/common/score_function.cuh"

enum class Line {
  ROW,       // a bias by query, or a scalar
  COLUMN,    // a bias by key
  DIAGONAL,  // a table by distance
  UNKNOWN,   // diagonals too, in runs of equal offsets, as a table by region or by distance in a picture has
};

// For each load that the module sums.
constexpr Line LINES[] = {SCORE_MOD_LINES};
constexpr int LOADS = sizeof(LINES) / sizeof(Line);

// Line l starts in column l of the first row. A diagonal that leaves on the right comes in again on the left.
template <class T> struct alignas(16) Lines {
  struct alignas(16) Four { T at[4]; };
  T at[32][16 + 4];  // padded, so that no access has a bank conflict

  // For element e of a Fragment<32>.
  template <bool SLANTED> INLINE T& of_element(int e) {
    const auto place = QueriesByKeys::of(0, 0);
    return at[u32(place.key(e) - SLANTED * place.query(e)) % 32][place.query(e)];
  }
  INLINE Four own(int first_row) const { return *reinterpret_cast<const Four*>(&at[lane_index()][first_row]); }
};

// A warp's shared memory. LINE_BUFFERS is how many of the two the loads need.
struct NoLines {};
struct TermLines { Lines<float> terms; };
struct TermAndOffsetLines : TermLines { Lines<int> offsets; };
using WarpLines = Choose<LINE_BUFFERS == 2, TermAndOffsetLines, Choose<LINE_BUFFERS == 1, TermLines, NoLines>>;

// Of 16 queries from i and N keys from j. Only the first `rows` count, and their `dlogits` still lack `factor`.
template <int LOAD, int N> struct FragmentTerms {
  static constexpr Line LINE = LINES[LOAD];

  const ScoreFunction& function;
  const Fragment<N>&products, &dlogits;
  int i, j, rows;
  float factor;

  template <class Adder, class Shared> INLINE void add_to(Adder& adder, Shared& shared) const {
    if constexpr (LINE == Line::ROW) add_rows(adder);
    else UNROLL for (int column = 0; column < N; column += 32) {
      __syncwarp();
      UNROLL for (int n = 0; n < 16; ++n) {
        const int e = column / 2 + n;
        shared.terms.template of_element<LINE != Line::COLUMN>(n) = e < dlogits.SIZE ? term(e) : 0;
        if constexpr (LINE == Line::UNKNOWN)
          shared.offsets.template of_element<true>(n) = e < dlogits.SIZE ? load_of(e).offset : 0;
      }
      __syncwarp();
      if constexpr (LINE == Line::UNKNOWN) add_runs(adder, shared);
      else add_line(adder, shared.terms, j + column + lane_index());
    }
  }

 private:
  INLINE auto load_at(Wide score, int query, int key) const {
    const Head& head = function.head;
    return head.p.score_mod->template term<LOAD>(score, head.sequence.index, head.index, query, key);
  }
  INLINE auto load_of(int e) const {
    const auto place = QueriesByKeys::of(i, j);
    return load_at(function.score(products.at[e], place.query(e), place.key(e)), place.query(e), place.key(e));
  }

  // Where a key is hidden, the derivative may be anything.
  INLINE float term(int e) const {
    const bool counts = lane_row_offset() + dlogits.row_of(e) < rows && dlogits.at[e] != 0;
    return counts ? dlogits.at[e] * factor * load_of(e).derivative : 0;
  }

  // Even lanes take their upper row, and odd ones the lower.
  INLINE void add_rows(auto& adder) const {
    float sums[2] = {};
    UNROLL for (int e = 0; e < dlogits.SIZE; ++e) sums[dlogits.half_of(e)] += term(e);
    const bool lower = lane_index() % 2;
    const float sum = (lower ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, lower ? sums[0] : sums[1], 1);
    adder.add(load_at(0, i + lane_row_offset() + 8 * lower, j).offset, sum);
  }

  // What came in on the left is the end of the lane's diagonal of the 32 columns before, so it joins what is held.
  INLINE void add_line(auto& adder, const Lines<float>& terms, int key) const {
    float own = 0, earlier = 0;
    UNROLL for (int first = 0; first < 16; first += 4) {
      const auto four = terms.own(first);
      UNROLL for (int n = 0; n < 4; ++n) {
        if (LINE == Line::DIAGONAL && lane_index() + first + n >= 32) earlier += four.at[n];
        else own += four.at[n];
      }
    }
    if constexpr (LINE == Line::DIAGONAL) adder.add(load_at(0, i, key - 32).offset, earlier);
    adder.add(load_at(0, i, key).offset, own);
  }

  // Most lines have no element but their first and their last, and all lanes can add to those at the same time.
  INLINE void add_runs(auto& adder, const TermAndOffsetLines& shared) const {
    const int top = shared.offsets.own(0).at[0], bottom = shared.offsets.own(12).at[3];
    auto visit_four = [&](int first, auto visit) {
      const auto terms = shared.terms.own(first);
      const auto offsets = shared.offsets.own(first);
      UNROLL for (int n = 0; n < 4; ++n) visit(offsets.at[n], terms.at[n]);
    };
    float of_top = 0, of_bottom = 0;
    bool has_others = false;
    UNROLL for (int first = 0; first < 16; first += 4)
      visit_four(first, [&](int offset, float term) {
        of_top += offset == top ? term : 0, of_bottom += offset != top && offset == bottom ? term : 0;
        has_others |= offset != top && offset != bottom;
      });
    adder.add(bottom, of_bottom);
    NO_UNROLL for (int first = 0; has_others && first < 16; first += 4)
      visit_four(first, [&](int to, float term) { adder.add(to, to != top && to != bottom ? term : 0); });
    adder.add(top, of_top);
  }
};
