// Cross-entropy of [rows, length] logits, or with GRADIENT its gradient, on softmax's walk.
//
// The gradient is a softmax with another last step, so it reads the logits as often as softmax does and needs nothing
// from the forward pass. The loss needs only the summaries, and reads them once at any length.
// A thread writes the gradient only where it has read the logits, so it may overwrite them. WITH_LOSS, the thread that
// holds the target's logit then writes the row's loss too.
#include "row_walk.cuh"

constexpr Wide NOT_A_NUMBER = __builtin_bit_cast(float, 0x7fc00000);

INLINE Wide capped(const Params& params, Wide x) {
  return SOFTCAP ? Wide(params.softcap) * tanh(x * Wide(params.inverse_softcap)) : x;
}

struct Target {
  bool is_counted, is_valid;
  int position;

  INLINE Target(const Params& params, i64 row) {
    const i64 target = row < params.rows ? params.target[row] : params.ignore_index;
    is_counted = target != params.ignore_index;
    is_valid = is_counted && target >= 0 && target < params.length;
    position = is_valid ? target : 0;
  }

  INLINE Wide logit(const Params& params, i64 row) const {
    return is_valid ? capped(params, widen(*params.x.row(row, position, 0))) : 0;
  }
};

INLINE Summary summarise(const Params& params, Share& share) {
  share.load();
  return over_team(share.summarise([&](Wide x) { return capped(params, x); }));
}

// What smoothing adds to the loss. Distances from the target's logit keep their digits when all logits are large.
INLINE Wide smoothing_of_piece(const Params& params, Share& share) {
  if constexpr (!SMOOTHS || GRADIENT) return 0;
  const Wide origin = max(Target(params, share.row).logit(params, share.row), LOWEST);
  Wide sum = 0;
  share.for_elements([&](Wide x, Wide) { sum += (origin - capped(params, x)) * Wide(params.uniform); });
  if constexpr (TEAM == 0) __syncthreads();  // `over_team` may still be reading
  return over_team({0, sum}).total;          // under equal peaks, totals just add up
}

INLINE Wide loss_of(const Params& params, const Target& target, Wide logit, Summary whole, Wide smoothing) {
  const Wide log_total = log(whole.total), lse = whole.peak + log_total;
  Wide loss = (whole.peak - logit) + log_total + smoothing;
  if (params.z_loss != 0) loss += Wide(params.z_loss) * lse * lse;
  return target.is_valid ? loss : target.is_counted ? NOT_A_NUMBER : 0;
}

INLINE void store_loss(const Params& params, i64 row, Summary whole, Wide smoothing) {
  const Target target(params, row);
  params.losses[row] = loss_of(params, target, target.logit(params, row), whole, smoothing);
}

INLINE void store_gradient(const Params& params, Share& share, Summary whole) {
  if (share.row >= params.rows) return;
  const Target target(params, share.row);
  const Wide dloss = params.dloss[share.row * params.dloss_stride] / (params.reduced ? *params.reduced : 1);
  const Wide weight = target.is_valid ? dloss : NOT_A_NUMBER;
  const Wide of_z = params.z_loss != 0 ? 2 * Wide(params.z_loss) * (whole.peak + log(whole.total)) : 0;
  const Wide scale = (1 + of_z) / whole.total, elsewhere = params.uniform, at_target = params.at_target;
  bool holds_target = false;
  Wide target_logit = 0;
  share.store([&](Wide x, Wide, int position) {
    const Wide u = capped(params, x), ratio = u * Wide(params.inverse_softcap);
    if (WITH_LOSS && position == target.position) holds_target = true, target_logit = u;
    const Wide du = (fast_exp(u - whole.peak) * scale - (position == target.position ? at_target : elsewhere)) * weight;
    return !target.is_counted ? 0 : SOFTCAP ? du * (1 - ratio * ratio) : du;
  });
  if (holds_target) params.losses[share.row] = loss_of(params, target, target_logit, whole, 0);
}

KERNEL __launch_bounds__(MAX_THREADS) cross_entropy(const Params params) {
  if constexpr (!TWO_PASS && CLUSTER == 1) {
    Share share(params);
    const Summary whole = summarise(params, share);
    const Wide smoothing = smoothing_of_piece(params, share);
    if constexpr (GRADIENT) store_gradient(params, share, whole);
    else if (share.member == 0 && share.row < params.rows) store_loss(params, share.row, whole, smoothing);
  }
}

#if ARCH >= 90
KERNEL __launch_bounds__(MAX_THREADS) __cluster_dims__(CLUSTER, 1, 1) gradient_in_clusters(const Params params) {
  if constexpr (CLUSTER > 1) {
    __shared__ Exchange<Summary, CLUSTER, COLUMNS> of_blocks;
    Share share(params);
    of_blocks.open();
    of_blocks.complete(summarise(params, share));
    store_gradient(params, share, merge_column(of_blocks.values, CLUSTER));
  }
}
#endif

KERNEL __launch_bounds__(MAX_THREADS) summarise_pieces(const Params params) {
  if constexpr (TWO_PASS) {
    Share share(params);
    const Summary summary = summarise(params, share);
    const Wide smoothing = smoothing_of_piece(params, share);
    if (share.member != 0 || share.row >= params.rows) return;
    params.summaries[share.row * params.pieces + share.piece] = summary;
    if constexpr (SMOOTHS && !GRADIENT) params.smoothings[share.row * params.pieces + share.piece] = smoothing;
  }
}

// A warp for each row. For the gradient, the row's summary replaces that of its first piece.
KERNEL merge_pieces(const Params params) {
  if constexpr (TWO_PASS) {
    const i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32, first = row * params.pieces;
    if (row >= params.rows) return;
    const Summary whole = merge_row(params.summaries + first, params.pieces);
    Wide smoothing = 0;
    if constexpr (SMOOTHS && !GRADIENT) {
      for (u32 piece = lane_index(); piece < params.pieces; piece += 32) smoothing += params.smoothings[first + piece];
      smoothing = reduce_lanes(smoothing, Sum{});
    }
    if (lane_index() != 0) return;
    if constexpr (GRADIENT) params.summaries[first] = whole;
    else store_loss(params, row, whole, smoothing);
  }
}

KERNEL __launch_bounds__(MAX_THREADS) finish_pieces(const Params params) {
  if constexpr (TWO_PASS && GRADIENT) {
    Share share(params);
    share.load();
    if (share.row < params.rows) store_gradient(params, share, params.summaries[share.row * params.pieces]);
  }
}

// One block. It writes the reduced loss, or for the gradient the divisor of a mean.
KERNEL __launch_bounds__(MAX_THREADS) reduce_rows(const Params params) {
  double sum = 0, count = 0;
  _Pragma("unroll 8") for (i64 row = threadIdx.x; row < params.rows; row += MAX_THREADS) {
    if constexpr (!GRADIENT) sum += params.losses[row];
    count += params.target[row] != params.ignore_index;
  }
  if constexpr (!GRADIENT) sum = reduce_block<MAX_THREADS>(sum, Sum{});
  count = reduce_block<MAX_THREADS>(count, Sum{});
  const double divisor = params.is_mean && count > 0 ? count : 1;
  if (threadIdx.x == 0) *params.reduced = GRADIENT ? divisor : sum / divisor;
}
