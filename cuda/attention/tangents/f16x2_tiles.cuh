// The tiles of tiles.cuh for float32 on wgmma, as f16x2 (common/f16x2.cuh).
//
// Shared memory has the block's own rows and STAGES tiles of the other side. A step's barrier says that its tile has
// arrived and that the last step is over. Only the forward kernel can do with one stage: it fetches values while it
// multiplies by keys, and after a second barrier the other way round.
#pragma once
#include "attention/sm90/f16x2_product.cuh"
#include "attention/tangents/fragments.cuh"
#include "attention/tangents/panel_matrix.cuh"
#include "attention/tangents/query_rows.cuh"

static_assert(SCALE_TOKENS % ROWS == 0 && SCALE_TOKENS % COLUMNS == 0, "a tile has one descale");
static_assert(STAGES == 2 || (STAGES == 1 && !READS_DOUT));

// The tangents' rows follow those of the values, so that one product can take both.
template <int COUNT, int DIM, bool MOVE> struct DualPanels : PanelMatrix<(1 + MOVE) * COUNT, F16x2Rows<DIM>::WIDTH> {
  INLINE void fetch(const DualRows<DIM, MOVE>& from) {
    int thread = fetcher();
    asm volatile("" : "+r"(thread));  // or the addresses are computed once, and take registers throughout the main loop
    this->template fetch_rows<FETCHERS, 0, COUNT>(from.value.parts, from.value.WIDTH, thread);
    if constexpr (MOVE) this->template fetch_rows<FETCHERS, COUNT, COUNT>(from.tangent.parts, from.value.WIDTH, thread);
  }
};

template <int COUNT> struct DualNotes {
  TokenNote value[COUNT], tangent[COUNT];

  template <int DIM, bool MOVE> INLINE void fetch(const DualRows<DIM, MOVE>& from) {
    int row = fetcher();
    asm volatile("" : "+r"(row));  // as above
    if (row >= COUNT) return;
    const bool exists = row < from.value.parts.count;
    copy_async<4>(shared_address(value + row), from.value.notes + row, exists);
    if constexpr (MOVE) copy_async<4>(shared_address(tangent + row), from.tangent.notes + row, exists);
  }
  template <int DIM, bool MOVE> static INLINE DualNotes of_first(const DualRows<DIM, MOVE>& rows) {
    return {{*rows.value.notes}, {MOVE ? *rows.tangent.notes : TokenNote{}}};
  }
};

// Of one side's tokens. Of its own rows, a block needs only the first's.
template <int COUNT> struct SideNotes { DualNotes<COUNT> q_or_k, dout_or_v; };

// The values or the tangents among `DualPanels`, as an operand.
template <class Tile> struct SharedOperand {
  const Tile& tile;
  int first_row;
  const TokenNote* notes;

  INLINE float descale() const { return notes->descale(); }
  INLINE wgmma::Descriptor columns(int part, int k) const {
    return {wgmma::columns(tile, u32(k) % 8).low + (part * Tile::BYTES / 2 + first_row * 128) / 16};
  }
  INLINE wgmma::Descriptor rows_from(int column, int part, int k) const {
    return wgmma::describe(tile, part * Tile::BYTES / 2 + column / 64 * Tile::PANEL_BYTES + (first_row + 16 * k) * 128);
  }
};

template <int COUNT, int DIM, bool MOVE> struct DualMatrix {
  using Tile = DualPanels<COUNT, DIM, MOVE>;
  SharedOperand<Tile> value, tangent;
  ChannelOrder order;

  template <int NOTES>
  INLINE DualMatrix(const Tile& tile, const DualNotes<NOTES>& notes, ChannelOrder order = {0x76543210})
      : value{tile, 0, notes.value}, tangent{tile, COUNT, notes.tangent}, order(order) {}
};

template <int COUNT> struct SharedKeys {
  DualPanels<COUNT, HEAD_DIM, TK> k;
  DualPanels<COUNT, VALUE_DIM, TV> v;

  struct Operands {
    DualMatrix<COUNT, HEAD_DIM, TK> k;
    DualMatrix<COUNT, VALUE_DIM, TV> v;
  };
  INLINE void fetch(const KeyRows& from) { k.fetch(from.k), v.fetch(from.v); }
  template <class Notes> INLINE Operands operands(const Notes& notes, ChannelOrder order) const {
    return {{k, notes.q_or_k, order}, {v, notes.dout_or_v}};
  }
};

template <int COUNT, bool WITH_DOUT = READS_DOUT> struct SharedQueries {
  DualPanels<COUNT, HEAD_DIM, TQ> q;

  struct Operands { DualMatrix<COUNT, HEAD_DIM, TQ> q; };
  INLINE void fetch(const QueryRows& from) { q.fetch(from.q); }
  template <class Notes> INLINE Operands operands(const Notes& notes, ChannelOrder order) const {
    return {{q, notes.q_or_k, order}};
  }
};

template <int COUNT> struct SharedQueries<COUNT, true> {
  DualPanels<COUNT, HEAD_DIM, TQ> q;
  DualPanels<COUNT, VALUE_DIM, false> dout;
  SharedStatistics<COUNT> statistics;

  struct Operands {
    DualMatrix<COUNT, HEAD_DIM, TQ> q;
    DualMatrix<COUNT, VALUE_DIM, false> dout;
    const SharedStatistics<COUNT>& statistics;
  };
  INLINE void fetch(const QueryRows& from) {
    q.fetch(from.q), dout.fetch(from.dout), statistics.fetch(from.statistics);
  }
  template <class Notes> INLINE Operands operands(const Notes& notes, ChannelOrder order) const {
    return {{q, notes.q_or_k, order}, {dout, notes.dout_or_v}, statistics};
  }
};

template <class Own, class Walked> struct Stages {
  Own own;
  Walked walked[STAGES];
  SideNotes<COLUMNS> notes[STAGES];

  // All that a step begins with.
  template <class From> INLINE void fetch_ahead(int stage, const From& from) {
    notes[stage].q_or_k.fetch(from.q_or_k());
    if constexpr (STAGES == 1) walked[0].k.fetch(from.k);
    else walked[stage].fetch(from), notes[stage].dout_or_v.fetch(from.dout_or_v());
  }
  template <class From> INLINE void fetch_values(const From& from) {
    walked[0].v.fetch(from.v), notes[0].dout_or_v.fetch(from.v);
  }
};
using Shared = Choose<OWNS_KEYS, Stages<SharedKeys<ROWS>, SharedQueries<COLUMNS>>,
                      Stages<SharedQueries<ROWS>, SharedKeys<COLUMNS>>>;
extern __shared__ Shared shared_memory[];

#include "attention/tangents/f16x2_products.cuh"

// Keys whose values are still on their way.
template <class Turn> struct KeysFirst : SharedKeys<COLUMNS>::Operands { Turn turn; };
template <class Turn> INLINE const auto& on_to_values(const KeysFirst<Turn>& keys) { return keys.turn(), keys.v; }

template <class Walk, class Own, class RowsOf, class Visit>
INLINE void for_each_tile(const Walk& walk, const Own& own, RowsOf rows_of, Visit visit) {
  if (walk.is_empty()) return;
  Shared& shared = *shared_memory;
  if (threadIdx.x < FETCHERS) shared.own.fetch(own);
  if (fetches()) shared.fetch_ahead(0, rows_of(walk.begin()));
  const auto order = ChannelOrder::of(own.head.p, own.head.sequence, own.head.kv_index());
  SideNotes<1> own_notes{DualNotes<1>::of_first(own.q_or_k())};
  if constexpr (READS_DOUT) own_notes.dout_or_v = DualNotes<1>::of_first(own.dout_or_v());
  const auto own_operands = shared.own.operands(own_notes, order);

  u32 stage = 0;
  for (const auto tile : walk) {
    const u32 next_stage = (stage + 1) % STAGES;
    const auto operands = shared.walked[stage].operands(shared.notes[stage], order);
    auto turn = [&] {
      wait_for_tiles();
      if (fetches() && !tile.is_last()) shared.fetch_ahead(next_stage, rows_of(tile.next()));
    };
    if constexpr (STAGES == 1) {
      wait_for_tiles();
      if (fetches()) shared.fetch_values(rows_of(tile));
      visit(tile, own_operands, KeysFirst<decltype(turn)>{operands, turn});
    } else {
      turn();
      visit(tile, own_operands, operands);
    }
    stage = next_stage;
  }
}
