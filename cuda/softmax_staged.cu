// Softmax and its gradient along short rows that follow each other in memory, but start on no 16-byte boundary.
//
// A block copies a run of whole rows to shared memory, 16 bytes at a time and without regard to where they begin. After
// the first barrier a team of TEAM lanes takes a row there, ITEMS elements a lane, and overwrites it with its result.
// It does so for TURNS rows. After the second barrier the run is copied out as it came in.
#include "core/math.cuh"
#include "core/mma.cuh"
#include "core/packet.cuh"
#include "core/threads.cuh"

using Wide = WideOf<Element>;

constexpr int WIDTH = 16 / sizeof(Element);
using Item = Packet<Element, WIDTH>;

constexpr int TEAMS = THREADS / TEAM, ROWS = TEAMS * TURNS;
constexpr int MOST_PACKETS = ceil_div(ROWS * TEAM * ITEMS, WIDTH);
constexpr Wide LOWEST = -3.4028234663852886e38;  // the least peak: from -inf, differences would be NaN

struct Params { PARAMS_FIELDS };

INLINE int phase_of(const Element* address) { return reinterpret_cast<u64>(address) / sizeof(Element) % WIDTH; }

// A run in shared memory, at the same distance from a 16-byte boundary as its source. So both have the same packets,
// and the same edges: the elements before and after those.
class Stage {
 public:
  Element* elements;

  INLINE Stage(Item* room, const Element* source, int count) : source(source), count(count) {
    elements = reinterpret_cast<Element*>(room) + phase_of(source);
    head = min(-phase_of(source) & (WIDTH - 1), count);
    tail = head + (count - head) / WIDTH * WIDTH;
  }

  INLINE void fetch_packets() const {
    for_packets([&](int at) { copy_async(shared_address(elements + at), source + at); });
  }

  // The warp waits for them.
  INLINE void fetch_edges(int warp) const {
    for_edges(warp, [&](int at) { elements[at] = source[at]; });
  }

  INLINE void store(Element* to) const {
    if (phase_of(to) == phase_of(source)) {
      for_packets([&](int at) { Item::load(elements + at).store(to + at); });
      for_edges(0, [&](int at) { to[at] = elements[at]; });
    } else {
      for (int at = threadIdx.x; at < count; at += THREADS) to[at] = elements[at];
    }
  }

 private:
  const Element* source;
  int count, head, tail;

  template <class Visit> INLINE void for_packets(Visit visit) const {
    UNROLL for (int n = 0; n < ceil_div(MOST_PACKETS, THREADS); ++n)
      if (const int at = head + (n * THREADS + threadIdx.x) * WIDTH; at < tail) visit(at);
  }

  template <class Visit> INLINE void for_edges(int warp, Visit visit) const {
    const int at = lane_index() < head ? lane_index() : lane_index() - head + tail;
    if (threadIdx.x / 32 == warp && at < count) visit(at);
  }
};

// A lane's elements of a row. Every lane has the first SURE_ITEMS.
struct Share {
  Element* first;
  int ahead;  // elements from its first to the row's end

  INLINE bool has(int i) const { return i < SURE_ITEMS || i * TEAM < ahead; }

  INLINE void load(Wide (&values)[ITEMS], Wide padding) const {
    UNROLL for (int i = 0; i < ITEMS; ++i) values[i] = has(i) ? widen(first[i * TEAM]) : padding;
  }

  template <class Result> INLINE void store(Result result) const {
    UNROLL for (int i = 0; i < ITEMS; ++i) if (has(i)) first[i * TEAM] = narrow<Element>(result(i));
  }
};

INLINE void forward(Share row) {
  Wide x[ITEMS], peak = LOWEST, total = 0;
  row.load(x, -INF);
  UNROLL for (const Wide logit : x) peak = max(peak, logit);
  peak = reduce_lanes<TEAM>(peak, Max{});
  UNROLL for (Wide& term : x) total += term = fast_exp(term - peak);
  total = reduce_lanes<TEAM>(total, Sum{});
  const Wide scale = total == 0 ? 0 : 1 / total;
  row.store([&](int i) { return x[i] * scale; });
}

INLINE void backward(Share row, Share gradient) {
  Wide y[ITEMS], dy[ITEMS], total = 0;
  row.load(y, 0), gradient.load(dy, 0);
  UNROLL for (int i = 0; i < ITEMS; ++i) total += y[i] * dy[i];
  total = reduce_lanes<TEAM>(total, Sum{});
  row.store([&](int i) { return y[i] * (dy[i] - total); });
}

KERNEL __launch_bounds__(THREADS) softmax_staged(const Params params) {
  __shared__ Item room[BACKWARD ? 2 : 1][MOST_PACKETS + 1];
  const i64 first_row = i64(blockIdx.x) * ROWS, start = first_row * params.length;
  const int count = int(min(params.rows - first_row, i64(ROWS))) * params.length;
  const Stage x(room[0], params.x + start, count), dy(room[BACKWARD], params.dy + start, count);
  x.fetch_packets();
  if constexpr (BACKWARD) dy.fetch_packets(), dy.fetch_edges(1);
  x.fetch_edges(0);
  wait_for_all_copies();

  // A team past the last row works on whatever is there, and its result is never copied out.
  const int member = threadIdx.x % TEAM, ahead = params.length - member;
  NO_UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    const int at = (turn * TEAMS + threadIdx.x / TEAM) * params.length + member;
    if constexpr (BACKWARD) backward({x.elements + at, ahead}, {dy.elements + at, ahead});
    else forward({x.elements + at, ahead});
  }
  __syncthreads();
  x.store(params.out + start);
}
