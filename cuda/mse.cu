// Mean squared error: the sum of squares, the squares themselves, or the gradient.
//
// A block takes tiles of THREADS x ITEMS packets, and a thread every THREADS-th packet of a tile. The elements after
// the last whole packet go to the first threads of the grid. A sum is taken per tile in the accumulator type, and from
// there on in double, in an order that depends only on the size. Shared memory holds nothing but the warps' sums.
#include "core/packet.cuh"
#include "core/threads.cuh"

using Wide = Choose<SAME<Pred, double> || SAME<Target, double>, double, float>;

template <class T> struct Line {
  LINE_FIELDS

  template <int N> INLINE Packet<T, N> load(i64 index) const {
    return Packet<T, N>::load(data + index * (WIDTH > 1 ? 1 : stride));
  }
};

struct Params { PARAMS_FIELDS };

// N neighbouring elements of each input.
template <int N> struct Inputs {
  static constexpr int SIZE = N;
  Packet<Pred, N> pred;
  Packet<Target, N> target;
  Packet<Dloss, DLOSS_VARIES ? N : 1> dloss;

  INLINE void load(const Params& params, i64 index) {
    pred = params.pred.load<N>(index);
    target = params.target.load<N>(index);
    if constexpr (DLOSS_VARIES) dloss = params.dloss.load<DLOSS_VARIES ? N : 1>(index);
  }

  INLINE Wide difference(int e) const { return Wide(pred[e]) - Wide(target[e]); }
};

// Calls visit(inputs, index of their first element) for this thread's part of a tile.
template <class Visit> INLINE void for_tile(const Params& params, i64 tile, Visit visit) {
  const i64 first = (tile * ITEMS * THREADS + threadIdx.x) * WIDTH, end = params.count / WIDTH * WIDTH;
  Inputs<WIDTH> inputs[ITEMS];
  UNROLL for (int i = 0; i < ITEMS; ++i)
    if (const i64 at = first + i * THREADS * WIDTH; at < end) inputs[i].load(params, at);
  UNROLL for (int i = 0; i < ITEMS; ++i)
    if (const i64 at = first + i * THREADS * WIDTH; at < end) visit(inputs[i], at);
  if (const i64 at = end + threadIdx.x; tile == 0 && at < params.count) {
    Inputs<1> last;
    last.load(params, at);
    visit(last, at);
  }
}

INLINE void write_loss(const Params& params, double total) { *params.out = narrow<Result>(total * params.scale); }

KERNEL __launch_bounds__(THREADS) sum_squares(const Params params) {
  let_next_grid_start();
  double total = 0;
  for (i64 tile = blockIdx.x; tile * ITEMS * THREADS * WIDTH < params.count; tile += gridDim.x) {
    Wide sum = 0;
    for_tile(params, tile, [&](const auto& inputs, i64) {
      UNROLL for (int e = 0; e < inputs.SIZE; ++e) sum += inputs.difference(e) * inputs.difference(e);
    });
    total += sum;
  }
  total = reduce_block<THREADS>(total, Sum{});
  if (threadIdx.x > 0) return;
  if (gridDim.x == 1) write_loss(params, total);
  else params.partials[blockIdx.x] = total;
}

KERNEL __launch_bounds__(THREADS) sum_partials(const Params params) {
  wait_for_earlier_grid();
  double total = 0;
  for (int block = threadIdx.x; block < params.blocks; block += THREADS) total += params.partials[block];
  total = reduce_block<THREADS>(total, Sum{});
  if (threadIdx.x == 0) write_loss(params, total);
}

KERNEL __launch_bounds__(THREADS) elementwise(const Params params) {
  const Wide uniform_dloss = BACKWARD ? widen(*params.dloss.data) : 0, scale = params.scale;
  if constexpr (!SUMS) for_tile(params, blockIdx.x, [&]<int N>(const Inputs<N>& inputs, i64 index) {
    const auto result = [&](int e) {
      const Wide dloss = DLOSS_VARIES ? inputs.dloss[e] : uniform_dloss;
      // The scale is at most 2. In this order no step overflows or underflows unless the result does.
      return BACKWARD ? inputs.difference(e) * (scale / 2) * dloss * 2 : inputs.difference(e) * inputs.difference(e);
    };
    Packet<Result, N>::of(result).store(params.out + index);
  });
}
