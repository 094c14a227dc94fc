// Softmax and its gradient along the middle axis of [outer, length, inner].
#include "row_walk.cuh"

INLINE Summary summarise(Share& share) {
  return share.summarise([](Wide x) { return x; });
}

INLINE void store(Share& share, Summary whole) {
  const Wide scale = whole.total == 0 ? 0 : 1 / whole.total;
  share.store([&](Wide x, Wide dy) {
    return BACKWARD ? x * (dy - whole.total) : fast_exp(x - whole.peak) * scale;
  });
}

KERNEL __launch_bounds__(MAX_THREADS) softmax(const Params params) {
  if constexpr (!TWO_PASS && CLUSTER == 1) {
    Share share(params);
    share.load();
    store(share, over_team(summarise(share)));
  }
}

#if ARCH >= 90
KERNEL __launch_bounds__(MAX_THREADS) __cluster_dims__(CLUSTER, 1, 1) softmax_in_clusters(const Params params) {
  if constexpr (CLUSTER > 1) {
    __shared__ Exchange<Summary, CLUSTER, COLUMNS> of_blocks;
    Share share(params);
    of_blocks.open();
    share.load();
    of_blocks.complete(over_team(summarise(share)));
    store(share, merge_column(of_blocks.values, CLUSTER));
  }
}
#endif

KERNEL __launch_bounds__(MAX_THREADS) summarise_pieces(const Params params) {
  if constexpr (TWO_PASS) {
    Share share(params);
    share.load();
    const Summary summary = over_team(summarise(share));
    if (share.member == 0 && share.row < params.rows)
      params.summaries[share.row * params.pieces + share.piece] = summary;
  }
}

// A warp for each row, whose summary replaces that of its first piece.
KERNEL merge_pieces(const Params params) {
  if constexpr (TWO_PASS) {
    const i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
    if (row >= params.rows) return;
    Summary* summaries = params.summaries + row * params.pieces;
    const Summary whole = merge_row(summaries, params.pieces);
    if (lane_index() == 0) summaries[0] = whole;
  }
}

KERNEL __launch_bounds__(MAX_THREADS) finish_pieces(const Params params) {
  if constexpr (TWO_PASS) {
    Share share(params);
    share.load();
    if (share.row < params.rows) store(share, params.summaries[share.row * params.pieces]);
  }
}
