// The walk of softmax and cross-entropy along the middle axis of [outer, length, inner]. BACKWARD is softmax's.
//
// A team of threads holds a piece of a row in registers, ITEMS packets of WIDTH elements each. It sums the piece up in
// a Summary, and writes results once it has the summary of the whole row. The team is TEAM lanes of a warp or, when
// TEAM is 0, the block. COLUMNS teams interleave lane by lane, for rows that lie side by side in memory.
// A row is one piece; or a piece for each block of a CLUSTER; or, when TWO_PASS, any number of pieces, read twice by
// three kernels. Shared memory holds the summaries of warps and of blocks, each written once before its barrier, and
// with STASH each thread's own packets of dy.
#pragma once

#include "core/cluster.cuh"
#include "core/math.cuh"
#include "core/mma.cuh"
#include "core/packet.cuh"
#include "core/threads.cuh"

using Wide = WideOf<Element>;
using Item = Packet<Element, WIDTH>;
using Single = Packet<Element, 1>;

constexpr int MAX_THREADS = 1024;
constexpr Wide LOWEST = SAME<Wide, double> ? -1.7976931348623157e308 : -3.4028234663852886e38;

// Forward: the sum of exp(x - peak). The peak is never -inf, so no difference is NaN. Backward: the sum of y * dy.
struct alignas(2 * sizeof(Wide)) Summary {
  Wide peak, total;

  static INLINE Summary empty() { return {LOWEST, 0}; }

  INLINE Wide total_at(Wide higher_peak) const { return BACKWARD ? total : total * fast_exp(peak - higher_peak); }

  INLINE void merge(Summary other) {
    const Wide higher = max(peak, other.peak);
    *this = {higher, total_at(higher) + other.total_at(higher)};
  }

  // Over the lanes, of each aligned group of LANES, that are a multiple of STEP apart.
  template <int LANES, int STEP> INLINE Summary over_lanes() const {
    const auto reduce = [](Wide x, auto combine) {
      UNROLL for (int distance = STEP; distance < LANES; distance *= 2)
        x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
      return x;
    };
    if constexpr (LANES == STEP) return *this;
    const Wide highest = BACKWARD ? peak : reduce(peak, Max{});
    return {highest, reduce(total_at(highest), Sum{})};
  }
};

struct Params { PARAMS_FIELDS };

// Of summaries[count][COLUMNS], those of this lane's column.
INLINE Summary merge_column(const Summary* summaries, int count) {
  Summary merged = Summary::empty();
  if (lane_index() < count * COLUMNS) merged = summaries[lane_index()];
  if constexpr (COLUMNS > 1)
    for (int i = 32 + lane_index(); i < count * COLUMNS; i += 32) merged.merge(summaries[i]);
  return merged.over_lanes<32, COLUMNS>();
}

INLINE Summary over_team(Summary own) {
  if constexpr (TEAM > 0) return own.over_lanes<TEAM * COLUMNS, COLUMNS>();
  __shared__ Summary of_warps[MAX_THREADS / 32 * COLUMNS];
  own = own.over_lanes<32, COLUMNS>();
  if (lane_index() < COLUMNS) of_warps[threadIdx.x / 32 * COLUMNS + lane_index()] = own;
  __syncthreads();
  return merge_column(of_warps, blockDim.x / 32);
}

// One thread's part of a row. The elements of a RAGGED row before and after its packets go one to a thread.
class Share {
 public:
  i64 row;
  u32 piece;
  int member;

  INLINE explicit Share(const Params& params) {
    const u32 pieces = TWO_PASS ? params.pieces : CLUSTER;
    const int teams_abreast = TEAM > 0 ? blockDim.x / (TEAM * COLUMNS) : 1;
    team = TEAM > 0 ? TEAM : blockDim.x / COLUMNS;
    member = TEAM > 0 ? threadIdx.x / COLUMNS % team : threadIdx.x / COLUMNS;
    piece = blockIdx.x % pieces;
    row = (i64(blockIdx.x / pieces) * teams_abreast + (TEAM > 0 ? threadIdx.x / (team * COLUMNS) : 0)) * COLUMNS +
          threadIdx.x % COLUMNS;

    // Wide packets are used only where inner is 1.
    const i64 outer = WIDTH > 1 || params.inner == 1 ? row : row / params.inner;
    const i64 inner = WIDTH > 1 ? 0 : row - outer * params.inner;
    const i64 length = row < params.rows ? params.length : 0;
    const int head = RAGGED ? -(row * params.out.strides[0]) & (params.alignment - 1) : 0;
    const i64 packets = max(length - head, 0ll) / WIDTH, first_packet = i64(piece) * ITEMS * team + member;
    const i64 first = head + first_packet * WIDTH, edge = member < head ? member : member + packets * WIDTH;
    const auto walk = [&](const Strided<Element>& array) {
      const i64 stride = WIDTH > 1 ? 1 : array.strides[1];
      Element* start = array.row(outer, 0, inner);
      return Walk{start + first * stride, start + edge, team * WIDTH * stride};
    };
    from_x = walk(params.x), from_dy = walk(params.dy), to = walk(params.out);
    packets_ahead = clamp(packets - first_packet, 0ll, i64(ITEMS * MAX_THREADS));
    first_position = first, edge_position = edge;
    has_edge = RAGGED && piece == 0 && edge < length;
  }

  INLINE void load() {
    for_items([&](int i) { x[i] = Item::load(from_x.item(i)); });
    if constexpr (STASH) for_items([&](int i) { copy_async(shared_address(&dy(i)), from_dy.item(i)); });
    else if constexpr (BACKWARD) for_items([&](int i) { dy(i) = Item::load(from_dy.item(i)); });
    if (has_edge) edge_x = Single::load(from_x.edge);
    if (has_edge && BACKWARD) edge_dy = Single::load(from_dy.edge);
    if constexpr (STASH) commit_copies(), wait_for_copies();
  }

  // Of value(x), which must not decrease with x.
  template <class Value> INLINE Summary summarise(Value value) {
    Summary own = Summary::empty();
    if constexpr (!BACKWARD) for_items([&](int i) { own.peak = max(own.peak, x[i].largest()); });
    if (!BACKWARD && has_edge) own.peak = max(own.peak, edge_x[0]);
    own.peak = value(own.peak);
    for_elements([&](Wide x, Wide dy) { own.total += BACKWARD ? x * dy : fast_exp(value(x) - own.peak); });
    return own;
  }

  // Writes result(x, dy).
  template <class Result> INLINE void store(Result result) {
    for_items([&](int i) {
      const Item gradient = dy(i);
      Item::of([&](int e) { return result(x[i][e], gradient[e]); }).store(to.item(i));
    });
    if (has_edge) *to.edge = narrow<Element>(result(edge_x[0], edge_dy[0]));
  }

  INLINE bool holds(int position) {
    bool found = has_edge && position == edge_position;
    for_items([&](int i) { found |= u32(position - first_position - i * team * WIDTH) < WIDTH; });
    return found;
  }

  template <class Visit> INLINE void for_elements(Visit visit) {
    for_items([&](int i) {
      const Item gradient = dy(i);
      UNROLL for (int e = 0; e < WIDTH; ++e) visit(x[i][e], gradient[e]);
      x[i].forget_widened();
      if constexpr (BACKWARD && !STASH) held_dy[i].forget_widened();
    });
    if (has_edge) visit(edge_x[0], edge_dy[0]);
  }

 private:
  struct Walk {
    Element *first, *edge;
    i64 step;

    INLINE Element* item(int i) const { return first + i * step; }
  };

  Walk from_x, from_dy, to;
  int team, packets_ahead, first_position, edge_position;
  bool has_edge;
  Item x[ITEMS], held_dy[ITEMS] = {};
  Single edge_x, edge_dy = {};

  INLINE Item& dy(int i) {
    extern __shared__ Item stash[];
    return STASH ? stash[i * blockDim.x + threadIdx.x] : held_dy[i];
  }

  template <class Visit> INLINE void for_items(Visit visit) {
    UNROLL for (int i = 0; i < ITEMS; ++i) if (i * team < packets_ahead) visit(i);
  }
};

// By a whole warp. The sum of so many terms needs double.
INLINE Summary merge_row(const Summary* summaries, u32 pieces) {
  Wide peak = LOWEST;
  double total = 0;
  for (u32 piece = lane_index(); piece < pieces; piece += 32) peak = max(peak, summaries[piece].peak);
  peak = reduce_lanes(peak, Max{});
  for (u32 piece = lane_index(); piece < pieces; piece += 32) total += summaries[piece].total_at(peak);
  return {peak, Wide(reduce_lanes(total, Sum{}))};
}
