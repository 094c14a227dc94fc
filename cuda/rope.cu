// Rotary position embedding on [batch, heads, tokens, dim].
//
// A thread owns a chunk of one token: a packet of interleaved pairs, or a packet from each half. It finds the chunk's
// angles once, and turns that chunk in a group of HEADS heads. Chunks past the rotary part are copied. No thread reads
// what another writes, so the result may be the input, and there is no shared memory and no barrier.
#include "core/packet.cuh"

using Wide = WideOf<Element>;
using Item = Packet<Element, WIDTH>;

constexpr float PI = 3.14159265f;
constexpr int PACKETS = INTERLEAVED && WIDTH > 1 ? 1 : 2;
constexpr int PAIRS = PACKETS * WIDTH / 2;

// Turns per position, as a 128-bit fraction (see angles.py).
struct Turns { u64 high, low; };

struct Params { PARAMS_FIELDS };

// The chunks that a launch covers, and from the first of them on, the turns that come from `base`.
struct Chunks { CHUNKS_FIELDS };
struct BaseTurns { Turns of_pair[BASE_PAIRS]; };

struct Rotation { Wide cos, sin; };

INLINE Rotation by_half_turns(Wide angle) {
  Rotation rotation;
  if constexpr (sizeof(Element) == 2) rotation = {__cosf(angle * PI), __sinf(angle * PI)};  // within 1e-6
  else sincospi(angle, &rotation.sin, &rotation.cos);
  return rotation;
}

// Whole turns drop out as the product wraps around.
INLINE Rotation rotation_at(i64 position, const Turns& turns) {
  const u64 fraction = position * turns.high;
  if constexpr (SAME<Wide, float>) {
    const u64 rough_carry = (position >> 32) * (turns.low >> 32);  // it shows from positions of 2^40 on
    return by_half_turns(int((fraction + rough_carry) >> 32) * 0x1p-31f);
  }
  const u64 carry = __umul64hi(position, turns.low) - (position < 0 ? turns.low : 0);
  return by_half_turns(i64(fraction + carry) * 0x1p-63);
}

// Each product is kept with its rounding error, which is all that matters once the whole turns are gone.
INLINE Rotation rotation_at(i64 position, double radians) {
  constexpr double TURNS_PER_RADIAN = 0x1.45f306dc9c883p-3, ITS_ERROR = -0x1.6b01ec5417056p-57;
  const double rate = __dmul_rn(radians, TURNS_PER_RADIAN), turns = __dmul_rn(position, rate);
  const double rate_error = fma(radians, ITS_ERROR, fma(radians, TURNS_PER_RADIAN, -rate));
  const double error = fma(double(position), rate_error, fma(double(position), rate, -turns));
  const double fraction = (turns - rint(turns)) + error;  // beyond 2^53 turns, the error has whole turns too
  return by_half_turns(2 * (fraction - rint(fraction)));
}

template <class T>
INLINE Rotation rotation_of(const Params& params, const Turns& base, i64 batch, i64 token, int pair) {
  if constexpr (TABLES) {
    const auto read = [&](const Strided<T>& table) {
      return Wide(widen(table.row(batch, 0, token)[pair * table.strides[3]]));
    };
    return {read(params.cos), read(params.sin)};
  } else {
    const i64 position = (params.positions ? params.positions[batch * params.position_batch_stride + token] : token) +
                         (params.offsets ? params.offsets[batch] : params.offset);
    using Frequency = Choose<SAME<T, i64>, Turns, T>;
    if constexpr (FREQS) return rotation_at(position, static_cast<const Frequency*>(params.freqs)[pair]);
    else return rotation_at(position, base);
  }
}

// Splits the fastest digit off a mixed-radix number.
INLINE i64 take_digit(i64& number, i64 radix) {
  const i64 rest = number / radix, digit = number - rest * radix;
  number = rest;
  return digit;
}

KERNEL __launch_bounds__(THREADS)
rope(const Params params, const Chunks chunks, const __grid_constant__ BaseTurns base) {
  // Neighbouring threads take neighbouring memory.
  i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  const int chunk = chunks.first + take_digit(index, chunks.count);
  i64 group = params.token_major ? take_digit(index, params.groups) : 0;
  const i64 token = take_digit(index, params.tokens);
  if (!params.token_major) group = take_digit(index, params.groups);
  const i64 batch = index;
  if (batch >= params.batch) return;

  const int pairs = params.rotary_dim / 2, first_pair = chunk * PAIRS;
  const bool turns = first_pair < pairs;
  if (!turns && params.x.data == params.out.data) return;
  const int start = turns ? (INTERLEAVED ? 2 : 1) * first_pair : params.rotary_dim + (chunk - pairs / PAIRS) * WIDTH;
  const int partner = !turns ? 0 : INTERLEAVED ? 1 : pairs;
  const int heads = min(params.heads - group * HEADS, i64(HEADS));
  const auto for_packets = [&](const Strided<Element>& array, auto visit) {
    const i64 stride = WIDTH > 1 ? 1 : array.strides[3];
    Element* first = array.row(batch, group * HEADS, token) + start * stride;
    UNROLL for (int h = 0; h < HEADS; ++h)
      UNROLL for (int packet = 0; packet < PACKETS; ++packet)
        if (h < heads) visit(h, packet, first + h * array.strides[1] + packet * partner * stride);
  };

  Item x[HEADS][PACKETS];  // they arrive while the angles are found
  for_packets(params.x, [&](int h, int packet, const Element* from) { x[h][packet] = Item::load(from); });
  if (!turns)
    return for_packets(params.out, [&](int h, int packet, Element* to) { if (packet == 0) x[h][0].store(to); });

  Rotation rotations[PAIRS];
  UNROLL for (int p = 0; p < PAIRS; ++p) {
    const Turns& of_base = base.of_pair[(chunk - chunks.first) * PAIRS + p];
    rotations[p] = rotation_of<Source>(params, of_base, batch, token, first_pair + p);
    if (params.backward) rotations[p].sin = -rotations[p].sin;
  }
  for_packets(params.out, [&](int h, int packet, Element* to) {
    const auto turned = [&](int e) {
      const auto [cos, sin] = rotations[PACKETS == 1 ? e / 2 : e];
      const Wide own = x[h][packet][e], other = PACKETS == 1 ? x[h][0][e ^ 1] : x[h][PACKETS - 1 - packet][e];
      const bool is_second = PACKETS == 1 ? e % 2 : packet;
      return fma(own, cos, other * (is_second ? sin : -sin));
    };
    Item::of(turned).store(to);
  });
}
