// Attention forward on Hopper for 16-bit heads wider than 256, whose sums one warpgroup cannot hold.
//
// A block takes 64 rows of a KV head's group (decode/group_rows.cuh) and one KV split, 64 keys at a time. Of its four
// warpgroups, the first fetches keys and values (wide_tiles.cuh). The second finds the scores and their softmax. The
// other two each sum half of the values' columns, while the second is at the next step's scores.
//
// Shared memory holds the queries, two buffers for keys and values, and a ring of one slot, through which a step's
// weights go to the summing warps. After the last step the rows' totals go the same way.
#include "attention/sm90/wide_tiles.cuh"
#include "core/wgmma.cuh"

static_assert(ROWS == 64 && KEYS == 64);
constexpr int THREADS = 512;
constexpr int FETCHING_REGISTERS = 32, SCORING_REGISTERS = 160, SUMMING_REGISTERS = 160;

struct HandOver {
  Panels<ROWS, KEYS> weights;
  float rescales[ROWS];  // for what was summed before these weights
  RowTotal totals[ROWS];
};

struct Shared {
  Panels<ROWS, HEAD_DIM> q;
  KvBuffer kv[2];
  HandOver hand_over[1];
  KvBarriers kv_barriers[2];
  Ring<1> hand_over_ring;
  Barrier q_landed;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must mirror Shared");

// A warp has the same 16 rows in each warpgroup, and a lane two of them.
INLINE int warp_row() { return threadIdx.x / 32 % 4 * 16; }
INLINE int lane_row(int half) { return warp_row() + lane_row_offset() + 8 * half; }

// After a warp's own writes, which products are to read.
INLINE void announce(Barrier& barrier) {
  fence_async_accesses();
  __syncwarp();
  if (elected()) barrier.arrive();
}

// The rows are of several heads and tokens, which no box of the copy engine describes.
INLINE void fetch_queries(const Params& p, const GroupRows& rows, Shared& shared) {
  NO_UNROLL for (int row = warp_row() + lane_index() / 8; row < warp_row() + 16; row += 4) {
    const Element* from = rows.sequence.query_row(p.q, rows.head(row), rows.query(row));
    const bool exists = rows.query(row) < rows.sequence.q_len;
    UNROLL for (int panel = 0; panel < shared.q.COUNT; ++panel) {
      const int column = 64 * panel + lane_index() % 8 * 8;
      copy_async(shared.q.address(row, column), from + column, exists && column < p.head_dim);
    }
  }
  commit_copies();
  wait_for_copies();
  announce(shared.q_landed);
  shared.q_landed.wait(0);
}

INLINE void find_weights(const Params& p, const GroupRows& rows, const Walk& walk, WideTiles tiles, Shared& shared) {
  Writer<HandOver, 1> writer{shared.hand_over_ring, shared.hand_over};
  auto own = LaneRows<8>::of(p, rows, warp_row());  // its sums stay unused
  if (!walk.is_empty()) fetch_queries(p, rows, shared);

  u32 step = 0;
  for (const auto tile : walk) {
    Fragment<KEYS> scores;
    wgmma::start_times_transposed<Element, HEAD_DIM>(scores, shared.q, tiles.take_keys(step));
    wgmma::finish<0>(scores);
    tiles.release_keys(step++);

    float rescale[2];
    own.to_logits(scores, tile.part<KEYS>(0));
    own.softmax.update(p, scores, rescale);
    own.map(scores, tile.first, [](float x, const ScoreFunction& f, int i, int j) { return f.final_weight(x, i, j); });
    const auto weights = to_half<Element>(scores);
    writer.fill([&](HandOver& slot, Barrier& full) {
      slot.weights.store(warp_row(), weights);
      if (lane_column_offset() == 0)
        UNROLL for (int half = 0; half < 2; ++half) slot.rescales[lane_row(half)] = rescale[half];
      announce(full);
    });
  }

  const auto result = own.result();
  writer.fill([&](HandOver& slot, Barrier& full) {
    if (lane_column_offset() == 0)
      UNROLL for (int half = 0; half < 2; ++half) slot.totals[lane_row(half)] = result.totals[half];
    announce(full);
  });
}

// `finish` gets each part of the warpgroup's share over all of the block's keys, and the column where it starts.
INLINE void sum_values(const Walk& walk, WideTiles tiles, Shared& shared, int share, auto finish) {
  Reader<HandOver, 1> reader{shared.hand_over_ring, shared.hand_over};
  Fragment<PART> out[PARTS] = {};

  u32 step = 0;
  for (auto tile = walk.begin(); tile.exists(); ++tile) {
    const HandOver& slot = reader.take();
    const float rescale[2] = {slot.rescales[lane_row(0)], slot.rescales[lane_row(1)]};
    if (__any_sync(ALL_LANES, rescale[0] != 1 | rescale[1] != 1))
      UNROLL for (auto& part : out) part.scale_rows(rescale);

    const auto& values = tiles.take_values(step)[share];
    UNROLL for (auto& part : out) wgmma::pin(part);
    wgmma::begin();
    UNROLL for (int k = 0; k < KEYS / 16; ++k)
      UNROLL for (int n = 0; n < PARTS; ++n)
        wgmma::step<Element, true>(out[n], wgmma::columns(slot.weights, k), wgmma::rows(values[n], k), true);
    wgmma::commit();
    wgmma::finish<0>(out[0], out[PARTS - 1]);
    tiles.release_values(step++);
    reader.release();
  }

  const RowTotal* totals = reader.take().totals;
  UNROLL for (int n = 0; n < PARTS; ++n)
    finish(PartialOutput<Softmax, PART>{{totals[lane_row(0)], totals[lane_row(1)]}, out[n]}, share * SHARE + n * PART);
}

KERNEL __launch_bounds__(THREADS, 1)
    hopper_wide_forward(const __grid_constant__ Params p, const KvSplits splits, const Divisor row_tiles,
                        const Divisor kv_heads, const __grid_constant__ TensorMap k,
                        const __grid_constant__ TensorMap v) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if constexpr (SPLIT_KV) let_next_grid_start();

  // Under a causal mask the last rows have the most keys, so they come first.
  const auto rows = GroupRows::numbered(p, row_tiles, kv_heads, gridDim.x - 1 - blockIdx.x);
  const int split_count = ceil_div(rows.count_splits(splits), splits.per_block);  // a group of splits counts as one
  if (rows.is_spare() || blockIdx.y >= split_count) return;
  Walk walk = rows.walk;
  if constexpr (PAGED) walk.span.begin &= -PAGE_ROWS;  // so that no copy straddles two pages
  if constexpr (SPLIT_KV) walk = walk.splits(blockIdx.y, blockIdx.y + 1, split_count);

  const WideTiles tiles{shared.kv, shared.kv_barriers, values_are_in_keys(p)};
  if (threadIdx.x == 0) {
    tiles.init(), shared.hand_over_ring.init(SCORING_WARPS, SUMMING_WARPS), shared.q_landed.init(SCORING_WARPS);
    publish_barriers();
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<FETCHING_REGISTERS>();
    if (warp < 2) tiles.fetch(p, {k}, {v}, rows, walk, warp);
  } else if (warp < 8) {
    grow_registers<SCORING_REGISTERS>();
    find_weights(p, rows, walk, tiles, shared);
  } else {
    grow_registers<SUMMING_REGISTERS>();
    sum_values(walk, tiles, shared, warp / 4 - 2, [&](const auto& part, int column) {
      LaneRows<8>::of(p, rows, warp_row()).store(p, splits, part, column, split_count == 1);
    });
  }
}
