// Cross-entropy of [rows, length] logits, or with GRADIENT its gradient, on softmax's walk.
//
// The gradient is a softmax with another last step, so it reads the logits as often as softmax does and needs nothing
// from the forward pass. The loss needs only the summaries, and reads them once at any length.
// A thread writes the gradient only where it has read the logits, so it may overwrite them. It first treats all its
// classes alike. The one that holds the target then writes that again, and WITH_LOSS the row's loss.
#include "row_walk.cuh"

constexpr Wide NOT_A_NUMBER = __builtin_bit_cast(float, 0x7fc00000);

// Between a packet's store and a plain access to the same place, which the compiler does not know to be related.
INLINE void keep_order() { asm volatile("" ::: "memory"); }

// A float's division is a call, for which there are no registers.
INLINE float reciprocal(float x) { return fast_reciprocal(x); }
INLINE double reciprocal(double x) { return 1 / x; }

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

// `summary_of_row` runs while the target and the row's weight are on their way.
INLINE void store_gradient(const Params& params, Share& share, auto summary_of_row) {
  const Target target(params, share.row);
  const bool holds_target = share.holds(target.position);
  Wide weight = share.row < params.rows ? params.dloss[share.row * params.dloss_stride] : 0;
  const Summary whole = summary_of_row();
  if (!target.is_counted) {
    share.store([](Wide, Wide) { return Wide(0); });
    if (WITH_LOSS && holds_target) params.losses[share.row] = 0;
    return;
  }
  if (!target.is_valid) weight = NOT_A_NUMBER;
  if (params.reduced) weight *= reciprocal(*params.reduced);
  const Wide of_z = params.z_loss != 0 ? 2 * Wide(params.z_loss) * (whole.peak + log(whole.total)) : 0;
  const Wide scale = (1 + of_z) * reciprocal(whole.total);
  auto through_cap = [&](Wide u, Wide du) {
    const Wide ratio = u * Wide(params.inverse_softcap);
    return SOFTCAP ? du * (1 - ratio * ratio) : du;
  };

  Wide of_target = 0;
  if (holds_target) {
    const Wide u = target.logit(params, share.row);
    of_target = through_cap(u, (fast_exp(u - whole.peak) * scale - Wide(params.at_target)) * weight);
    if constexpr (WITH_LOSS) params.losses[share.row] = loss_of(params, target, u, whole, 0);
  }
  const Wide slope = scale * weight, offset = -Wide(params.uniform) * weight;
  keep_order();
  share.store([&](Wide x, Wide) {
    const Wide u = capped(params, x);
    return through_cap(u, fast_exp(u - whole.peak) * slope + offset);
  });
  keep_order();
  if (holds_target) *params.out.row(share.row, target.position, 0) = narrow<Element>(of_target);
}

KERNEL __launch_bounds__(MAX_THREADS, BLOCKS) cross_entropy(const Params params) {
  if constexpr (!TWO_PASS && CLUSTER == 1) {
    Share share(params);
    share.load();
    if constexpr (GRADIENT) return store_gradient(params, share, [&] { return summarise(params, share); });
    const Target target(params, share.row);
    const Wide logit = target.logit(params, share.row);
    const Summary whole = summarise(params, share);
    const Wide loss = loss_of(params, target, logit, whole, smoothing_of_piece(params, share));
    if (share.member == 0 && share.row < params.rows) params.losses[share.row] = loss;
  }
}

#if ARCH >= 90
KERNEL __launch_bounds__(MAX_THREADS, BLOCKS) __cluster_dims__(CLUSTER, 1, 1)
gradient_in_clusters(const Params params) {
  if constexpr (CLUSTER > 1) {
    __shared__ Exchange<Summary, CLUSTER, COLUMNS> of_blocks;
    Share share(params);
    of_blocks.open();
    share.load();
    store_gradient(params, share, [&] {
      of_blocks.complete(summarise(params, share));
      return merge_column(of_blocks.values, CLUSTER);
    });
  }
}
#endif

KERNEL __launch_bounds__(MAX_THREADS) summarise_pieces(const Params params) {
  if constexpr (TWO_PASS) {
    let_next_grid_start();
    Share share(params);
    share.load();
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
    const Target target(params, row);
    const Wide logit = GRADIENT ? 0 : target.logit(params, row);
    wait_for_earlier_grid();  // only the summaries come from it
    if (row >= params.rows) return;
    const Summary whole = merge_row(params.summaries + first, params.pieces);
    Wide smoothing = 0;
    if constexpr (SMOOTHS && !GRADIENT) {
      for (u32 piece = lane_index(); piece < params.pieces; piece += 32) smoothing += params.smoothings[first + piece];
      smoothing = reduce_lanes(smoothing, Sum{});
    }
    if (lane_index() != 0) return;
    if constexpr (GRADIENT) params.summaries[first] = whole;
    else params.losses[row] = loss_of(params, target, logit, whole, smoothing);
  }
}

KERNEL __launch_bounds__(MAX_THREADS) finish_pieces(const Params params) {
  if constexpr (TWO_PASS && GRADIENT) {
    Share share(params);
    share.load();
    if (share.row < params.rows)
      store_gradient(params, share, [&] { return params.summaries[share.row * params.pieces]; });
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
