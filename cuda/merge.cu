// Attention over the union of key sets from attention over each part, and the gradient of that.
//
// LANES lanes own a row, and take its packets in turn. A part counts by its share of the row's sum of exponentials; a
// part whose lse is -inf saw no key, and is not read. There is no shared memory and no barrier.
#include "core/packet.cuh"
#include "core/threads.cuh"

using Wide = WideOf<Element>;
using Item = Packet<Element, WIDTH>;

struct Params { PARAMS_FIELDS };

// Lanes past the last row repeat it, so that they can join the shuffles, and write nothing.
class Row {
 public:
  i64 index;
  int lane;
  bool writes;

  INLINE explicit Row(const Params& params) : params(params) {
    const i64 own = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / LANES;
    index = min(own, params.rows - 1);
    writes = own == index;
    lane = threadIdx.x % LANES;
    token = index % params.tokens, head = index / params.tokens % params.heads;
    batch = index / params.tokens / params.heads;
    asm volatile("" : "+l"(token), "+l"(head), "+l"(batch));  // the divisions outlast the rest, and need not wait
    wait_for_earlier_grid();
    for (int part = 0; part < params.parts; ++part) peak = max(peak, lse_of(part));
    if (peak == -INF) peak = 0;
    for (int part = 0; part < params.parts; ++part) total += exp(lse_of(part) - peak);
  }

  INLINE Wide lse() const { return peak + log(total); }
  INLINE bool saw_keys(int part) const { return lse_of(part) != -INF; }
  INLINE Wide share(int part) const { return saw_keys(part) ? exp(lse_of(part) - peak) / total : 0; }

  INLINE Element* at(const Strided<Element>& array, int column) const {
    return array.row(batch, head, token) + column * array.strides[3];
  }

  INLINE Item load_part(int part, int column) const {
    return saw_keys(part) ? Item::load(at(params.outs, column) + part * params.part_stride) : Item{};
  }

 private:
  const Params& params;
  i64 batch, head, token;
  Wide peak = -INF, total = 0;

  INLINE Wide lse_of(int part) const { return params.lses[part * params.rows + index]; }
};

KERNEL merge_forward(const Params params) {
  const Row row(params);
  if (!row.writes) return;
  if (row.lane == 0 && params.result_lse) params.result_lse[row.index] = row.lse();
  for (int column = row.lane * WIDTH; column < params.dim; column += LANES * WIDTH) {
    Wide sum[WIDTH] = {};
    for (int part = 0; part < params.parts; ++part) {
      const Item out = row.load_part(part, column);
      const Wide share = row.share(part);
      UNROLL for (int e = 0; e < WIDTH; ++e) sum[e] += share * out[e];
    }
    Item::of([&](int e) { return sum[e]; }).store(row.at(params.result, column));
  }
}

KERNEL merge_backward(const Params params) {
  const Row row(params);
  const bool leads = row.writes && row.lane == 0;
  Wide* dlses = params.result_lse + row.index;
  Wide delta = params.dlse ? -params.dlse[row.index] : 0;
  for (int part = 0; part < params.parts; ++part) {
    const Wide share = row.share(part);
    Wide dshare = 0;
    for (int column = row.lane * WIDTH; column < params.dim; column += LANES * WIDTH) {
      const Item out = row.load_part(part, column), dout = Item::load(row.at(params.dout, column));
      UNROLL for (int e = 0; e < WIDTH; ++e) dshare += dout[e] * out[e];
      Element* to = row.at(params.result, column) + part * params.rows * params.dim;
      if (row.writes) Item::of([&](int e) { return share * dout[e]; }).store(to);
    }
    dshare = reduce_lanes<LANES>(dshare, Sum{});
    delta += share * dshare;
    if (leads) dlses[part * params.rows] = dshare;  // until delta is complete
  }
  if (leads)
    for (int part = 0; part < params.parts; ++part)
      dlses[part * params.rows] = row.share(part) * (dlses[part * params.rows] - delta);
}
