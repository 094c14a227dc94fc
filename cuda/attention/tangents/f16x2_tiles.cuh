// The tiles of tiles.cuh for float32 on wgmma, as f16x2 (common/f16x2.cuh).
//
// Shared memory has the block's own rows and STAGES tiles of the other side. A step's barrier says that its tile has
// arrived and that the last step is over. Only the forward kernel can do with one stage: it fetches values while it
// multiplies by keys, and after a second barrier the other way round.
#pragma once
#include "attention/tangents/f16x2_rows.cuh"
#include "attention/tangents/fragments.cuh"
#include "attention/tangents/panel_matrix.cuh"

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

// The values or the tangents among such panels, as an operand.
template <class Tile, int DIM> struct SharedOperand {
  const Tile& tile;
  int first_row;
  F16x2Rows<DIM> rows;
  TokenNote note;  // of the first

  INLINE wgmma::Descriptor columns(int part, int k) const {
    return {wgmma::columns(tile, u32(k) % 8).low + (part * Tile::BYTES / 2 + first_row * 128) / 16};
  }
  INLINE wgmma::Descriptor rows_from(int column, int part, int k) const {
    return wgmma::describe(tile, part * Tile::BYTES / 2 + column / 64 * Tile::PANEL_BYTES + (first_row + 16 * k) * 128);
  }
};

template <int COUNT, int DIM, bool MOVE> struct DualMatrix {
  using Tile = DualPanels<COUNT, DIM, MOVE>;
  SharedOperand<Tile, DIM> value, tangent;
  ChannelOrder order;

  // It starts loads, so it is best made early.
  static INLINE DualMatrix of(const Tile& tile, const DualRows<DIM, MOVE>& rows, ChannelOrder order = {0x76543210}) {
    return {{tile, 0, rows.value, *rows.value.notes},
            {tile, COUNT, rows.tangent, MOVE ? *rows.tangent.notes : TokenNote{}},
            order};
  }
};

template <int COUNT> struct SharedKeys {
  DualPanels<COUNT, HEAD_DIM, TK> k;
  DualPanels<COUNT, VALUE_DIM, TV> v;

  struct Operands {
    DualMatrix<COUNT, HEAD_DIM, TK> k;
    DualMatrix<COUNT, VALUE_DIM, TV> v;
  };
  INLINE void fetch(const KeyRows& from) { k.fetch(from.k), v.fetch(from.v); }
  INLINE Operands operands(const KeyRows& rows, ChannelOrder order) const {
    return {decltype(Operands::k)::of(k, rows.k, order), decltype(Operands::v)::of(v, rows.v)};
  }
};

template <int COUNT, bool WITH_DOUT = READS_DOUT> struct SharedQueries {
  DualPanels<COUNT, HEAD_DIM, TQ> q;

  struct Operands { DualMatrix<COUNT, HEAD_DIM, TQ> q; };
  INLINE void fetch(const QueryRows& from) { q.fetch(from.q); }
  INLINE Operands operands(const QueryRows& rows, ChannelOrder order) const {
    return {decltype(Operands::q)::of(q, rows.q, order)};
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
  INLINE Operands operands(const QueryRows& rows, ChannelOrder order) const {
    return {decltype(Operands::q)::of(q, rows.q, order), decltype(Operands::dout)::of(dout, rows.dout), statistics};
  }
};

struct Shared {
  Choose<OWNS_KEYS, SharedKeys<ROWS>, SharedQueries<ROWS>> own;
  Choose<OWNS_KEYS, SharedQueries<COLUMNS>, SharedKeys<COLUMNS>> walked[STAGES];
};
extern __shared__ Shared shared_memory[];

#include "attention/tangents/f16x2_products.cuh"

// Keys whose values are still on their way.
template <class Turn> struct KeysFirst : SharedKeys<COLUMNS>::Operands { Turn turn; };
template <class Turn> INLINE const auto& on_to_values(const KeysFirst<Turn>& keys) { return keys.turn(), keys.v; }

template <class Walk, class Own, class RowsOf, class Visit>
INLINE void for_each_tile(const Walk& walk, const Own& own, RowsOf rows_of, Visit visit) {
  if (walk.is_empty()) return;
  Shared& shared = *shared_memory;
  auto fetch_ahead = [&](auto& to, const auto& rows) {
    if constexpr (STAGES == 1) to.k.fetch(rows.k);
    else to.fetch(rows);
  };
  if (threadIdx.x < FETCHERS) shared.own.fetch(own);
  if (fetches()) fetch_ahead(shared.walked[0], rows_of(walk.begin()));
  const auto order = ChannelOrder::of(own.head.p, own.head.sequence, own.head.kv_index());
  const auto own_operands = shared.own.operands(own, order);
  u32 stage = 0;
  for (const auto tile : walk) {
    const u32 next_stage = (stage + 1) % STAGES;
    const auto rows = rows_of(tile);
    const auto operands = shared.walked[stage].operands(rows, order);
    auto turn = [&] {
      wait_for_tiles();
      if (fetches() && !tile.is_last()) fetch_ahead(shared.walked[next_stage], rows_of(tile.next()));
    };
    if constexpr (STAGES == 1 && sizeof(Own)) {
      wait_for_tiles();
      if (fetches()) [&](auto& to) { to.v.fetch(rows.v); }(shared.walked[0]);
      visit(tile, own_operands, KeysFirst<decltype(turn)>{operands, turn});
    } else {
      turn();
      visit(tile, own_operands, operands);
    }
    stage = next_stage;
  }
}
