// An RMS norm of each head's vector of [batch, heads, tokens, DIM], then its rotation. Or, BACKWARD, their gradients.
//
// A team of LANES lanes owns one token in a group of HEADS heads, and holds it in registers: each lane has ITEMS chunks
// of each head. No thread reads what another writes, so the result may be the input. For the WEIGHT_GRADIENT a team
// takes several tokens in turn and keeps a sum; the block adds up its warps' sums in shared memory, behind one barrier,
// and `sum_weight_gradient` adds up the blocks'. All sums are in a fixed order.
#include "core/divisor.cuh"
#include "core/threads.cuh"
#include "rope_angles.cuh"

struct Params { PARAMS_FIELDS };

constexpr int TURNING_CHUNKS = ROTARY_DIM / 2 / PAIRS;

// One of a lane's chunks. Those past the rotary part are neighbouring packets, which may lie past the vector's end.
struct Chunk {
  int index;

  INLINE explicit Chunk(int item) : index(item * LANES + threadIdx.x % LANES) {}

  INLINE bool turns() const { return TURNING_CHUNKS == ITEMS * LANES || index < TURNING_CHUNKS; }
  INLINE bool has(int packet) const { return turns() || column(packet) < DIM; }
  INLINE int column(int packet) const {
    return turns() && !INTERLEAVED ? index * WIDTH + packet * (ROTARY_DIM / 2) : (index * PACKETS + packet) * WIDTH;
  }
};

template <class Visit> INLINE void for_packets(Visit visit) {
  UNROLL for (int item = 0; item < ITEMS; ++item)
    UNROLL for (int packet = 0; packet < PACKETS; ++packet) visit(item, packet);
}

template <class Visit> INLINE void for_elements(Visit visit) {
  for_packets([&](int item, int packet) { UNROLL for (int e = 0; e < WIDTH; ++e) visit(item, packet, e); });
}

// A team's token. Neighbouring teams take neighbouring memory, and one past the end has no heads.
struct Place {
  u32 batch, token, first_head;
  int heads;

  INLINE Place(const Params& params, u32 step) {
    const u32 index = (blockIdx.x * params.steps + step) * (THREADS / LANES) + threadIdx.x / LANES;
    const u32 within = min(index, params.places - 1), rest = params.inner.quotient(within);
    const u32 inner = params.inner.remainder(within), outer = params.outer.remainder(rest);
    batch = params.outer.quotient(rest), token = params.token_major ? outer : inner;
    first_head = (params.token_major ? inner : outer) * HEADS;
    heads = index < params.places ? min(params.heads - first_head, u32(HEADS)) : 0;
  }

  INLINE Element* at(const Strided<Element>& array, int h, int column) const {
    return array.row(batch, first_head, token) + h * array.strides[1] + column * (WIDTH > 1 ? 1 : array.strides[3]);
  }
};

// A lane's part of one head's vector. What does not exist is zero.
struct Share {
  Item packets[ITEMS][PACKETS] = {};

  INLINE void load(const Strided<Element>& array, const Place& place, int h) {
    for_packets([&](int item, int packet) {
      const Chunk chunk(item);
      if (h < place.heads && chunk.has(packet))
        packets[item][packet] = Item::load(place.at(array, h, chunk.column(packet)));
    });
  }

  INLINE Wide operator()(int item, int packet, int e) const { return packets[item][packet][e]; }
};

template <class Value> INLINE void store(const Strided<Element>& array, const Place& place, int h, Value value) {
  for_packets([&](int item, int packet) {
    const Chunk chunk(item);
    if (h < place.heads && chunk.has(packet))
      Item::of([&](int e) { return value(item, packet, e); }).store(place.at(array, h, chunk.column(packet)));
  });
}

// Of value(item, packet, e), over the team's vector.
template <class Value> INLINE Wide mean_of(Value value) {
  Wide sum = 0;
  for_elements([&](int item, int packet, int e) { sum += value(item, packet, e); });
  return reduce_lanes<LANES>(sum, Sum{}) * Wide(1.0 / DIM);
}

INLINE Wide inverse_rms(const Params& params, const Share& x) {
  const Wide square = mean_of([&](int item, int packet, int e) { return x(item, packet, e) * x(item, packet, e); });
  return rsqrt(square + Wide(params.eps));
}

struct Weights {
  using Part = Packet<Weight, WEIGHT_WIDTH>;
  Part parts[ITEMS][PACKETS][WIDTH / WEIGHT_WIDTH] = {};

  INLINE explicit Weights(const Params& params) {
    for_packets([&](int item, int packet) {
      const Chunk chunk(item);
      UNROLL for (int part = 0; part < WIDTH / WEIGHT_WIDTH; ++part)
        if (HAS_WEIGHT && chunk.has(packet))
          parts[item][packet][part] = Part::load(params.weight + chunk.column(packet) + part * WEIGHT_WIDTH);
    });
  }

  INLINE Wide operator()(int item, int packet, int e) const {
    return HAS_WEIGHT ? Wide(parts[item][packet][e / WEIGHT_WIDTH][e % WEIGHT_WIDTH]) : 1;
  }
};

// The rotation of a lane's chunks, or BACKWARD its transpose.
struct Turner {
  Rotations of_item[ITEMS] = {};

  INLINE Turner(const Params& params, const BaseTurns& base, const Place& place) {
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      const Chunk chunk(item);
      const int pair = chunk.index * PAIRS;
      if (chunk.turns())
        of_item[item].find(params.angles, base.of_pair + pair, place.batch, place.first_head, place.token, pair);
      if (BACKWARD) of_item[item].transpose();
    }
  }

  template <class Value> INLINE Wide operator()(int item, int packet, int e, Value value) const {
    const Wide turned = of_item[item].turned(packet, e, [&](int packet, int e) { return value(item, packet, e); });
    return Chunk(item).turns() ? turned : value(item, packet, e);
  }
};

KERNEL __launch_bounds__(THREADS) normed_rope(const Params params, const __grid_constant__ BaseTurns base) {
  if constexpr (!BACKWARD) {
    const Place place(params, 0);
    Share x[HEADS];  // they arrive while the angles are found
    UNROLL for (int h = 0; h < HEADS; ++h) x[h].load(params.x, place, h);
    const Weights weight(params);
    const Turner turned(params, base, place);
    UNROLL for (int h = 0; h < HEADS; ++h) {
      const Wide scale = inverse_rms(params, x[h]);
      const auto normed = [&](auto... element) { return x[h](element...) * scale * weight(element...); };
      store(params.out, place, h, [&](int item, int packet, int e) { return turned(item, packet, e, normed); });
    }
  }
}

using Sums = Wide[ITEMS][PACKETS][WIDTH];

INLINE void store_sum_of_block(const Params& params, const Sums& sums) {
  __shared__ Wide of_warps[THREADS / 32][DIM];
  for_elements([&](int item, int packet, int e) {
    Wide sum = sums[item][packet][e];
    UNROLL for (int distance = LANES; distance < 32; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (lane_index() < LANES && Chunk(item).has(packet))
      of_warps[threadIdx.x / 32][Chunk(item).column(packet) + e] = sum;
  });
  __syncthreads();
  for (int column = threadIdx.x; column < DIM; column += THREADS) {
    Wide sum = 0;
    UNROLL for (int warp = 0; warp < THREADS / 32; ++warp) sum += of_warps[warp][column];
    params.sums[i64(blockIdx.x) * DIM + column] = sum;
  }
}

// With u = x * scale and g for dy turned back,
// dx = scale * (weight * g - u * mean(weight * g * u)) and dweight = sum(g * u).
KERNEL __launch_bounds__(THREADS) normed_rope_backward(const Params params, const __grid_constant__ BaseTurns base) {
  if constexpr (BACKWARD) {
    const Weights weight(params);
    Sums dweight = {};
    NO_UNROLL for (u32 step = 0; step < (WEIGHT_GRADIENT ? params.steps : 1); ++step) {
      const Place place(params, step);
      Share x[HEADS], dy[HEADS];
      UNROLL for (int h = 0; h < HEADS; ++h) x[h].load(params.x, place, h), dy[h].load(params.dy, place, h);
      const Turner turned(params, base, place);
      UNROLL for (int h = 0; h < HEADS; ++h) {
        const Wide scale = inverse_rms(params, x[h]);
        const auto g = [&](auto... element) { return turned(element..., dy[h]); };
        const auto u = [&](auto... element) { return x[h](element...) * scale; };
        const auto du = [&](auto... element) { return g(element...) * weight(element...); };
        if (WEIGHT_GRADIENT && h < place.heads)
          for_elements([&](int item, int packet, int e) {
            dweight[item][packet][e] += g(item, packet, e) * u(item, packet, e);
          });
        const Wide along = mean_of([&](auto... element) { return du(element...) * u(element...); });
        store(params.out, place, h, [&](auto... element) { return scale * (du(element...) - u(element...) * along); });
      }
    }
    if constexpr (WEIGHT_GRADIENT) store_sum_of_block(params, dweight);
  }
}

// A block for each column of [blocks, DIM].
KERNEL __launch_bounds__(SUMMING_THREADS) sum_weight_gradient(const Params params) {
  if constexpr (WEIGHT_GRADIENT) {
    Wide sum = 0;
    _Pragma("unroll 8") for (i64 row = threadIdx.x; row < params.blocks; row += SUMMING_THREADS)
      sum += params.sums[row * DIM + blockIdx.x];
    sum = reduce_block<SUMMING_THREADS>(sum, Sum{});
    if (threadIdx.x == 0) params.dweight[blockIdx.x] = narrow<Weight>(sum);
  }
}
