// Rotary position embedding on [batch, heads, tokens, dim].
//
// A thread owns a chunk of one token: a packet of interleaved pairs, or a packet from each half. It finds the chunk's
// angles once, and turns that chunk in a group of HEADS heads. Chunks past the rotary part are copied. No thread reads
// what another writes, so the result may be the input, and there is no shared memory and no barrier.
#include "rope_angles.cuh"

struct Params { PARAMS_FIELDS };

// Those that a launch covers. The turns that come from `base` start with the first of them.
struct Chunks { CHUNKS_FIELDS };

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

  Rotations rotations;
  rotations.find(params.angles, base.of_pair + (chunk - chunks.first) * PAIRS, batch, group, token, first_pair);
  if (params.backward) rotations.transpose();
  for_packets(params.out, [&](int h, int packet, Element* to) {
    const auto value = [&](int packet, int e) { return x[h][packet][e]; };
    Item::of([&](int e) { return rotations.turned(packet, e, value); }).store(to);
  });
}
