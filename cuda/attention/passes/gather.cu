// Copies a paged or quantized cache into plain arrays, for the kernels that cannot read it where it is. Where there are
// many queries, that takes little time beside them.
//
// A block takes TOKENS keys and values of one KV head. Keys past a sequence's length are neither read nor written.
#include "attention/common/kv_cache.cuh"
#include "core/threads.cuh"

struct Gathering {
  GATHERING_FIELDS

  INLINE int length(int sequence) const { return lengths ? clamp(lengths[sequence], 0, capacity) : capacity; }
};

// For packed sequences, which the copy holds one after another. One warp.
KERNEL __launch_bounds__(32) sum_lengths(const __grid_constant__ Gathering gathering) {
  int before = 0;
  for (int first = 0; first <= gathering.batch; first += 32) {
    const int sequence = first + lane_index(), own = sequence < gathering.batch ? gathering.length(sequence) : 0;
    int sum = own;
    UNROLL for (int distance = 1; distance < 32; distance *= 2)
      if (const int earlier = __shfl_up_sync(ALL_LANES, sum, distance); lane_index() >= distance) sum += earlier;
    if (sequence <= gathering.batch) gathering.starts[sequence] = before + sum - own;
    before += __shfl_sync(ALL_LANES, sum, 31);
  }
}

KERNEL __launch_bounds__(THREADS)
    gather(const __grid_constant__ KvCache cache, const __grid_constant__ Gathering gathering) {
  constexpr int WIDTH = IN_VECTORS ? Vector<Element>::SIZE : 1;
  const u32 tiles = ceil_div(gathering.capacity, TOKENS), head_of_batch = blockIdx.x / tiles;
  const int sequence = head_of_batch / gathering.heads, head = head_of_batch % gathering.heads;
  const int first = blockIdx.x % tiles * TOKENS, tokens = min(gathering.length(sequence) - first, TOKENS);
  if (tokens <= 0) return;

  auto copy = [&](const StoredArray& from, const Strided<Element>& to, int dim) {
    const u32 per_token = to.strides[2] / WIDTH;  // the copy's rows are dense, and padded with zeros
    Element* rows =
        gathering.starts ? to.row(0, head, gathering.starts[sequence] + first) : to.row(sequence, head, first);
    for (u32 n = threadIdx.x; n < tokens * per_token; n += THREADS) {
      struct alignas(WIDTH * sizeof(Element)) Part { Element at[WIDTH]; } part{};
      const int column = n % per_token * WIDTH;
      const TokenPlace place = cache.place(sequence, {sequence, 0}, first + n / per_token);
      if (column < dim) from.read<WIDTH, IN_VECTORS>(place, head, column, part.at);
      reinterpret_cast<Part*>(rows)[n] = part;
    }
  };
  copy(cache.k, gathering.k, gathering.head_dim);
  copy(cache.v, gathering.v, gathering.value_dim);
}
