// The gradients of float32 attention on Hopper: the kernel of sm80/backward.cuh, with its products on wgmma.
//
// Tiles are 64 x 64. With head dims up to 64 a block is one warpgroup; with wider ones it is two, and each has half the
// columns of every result. This file stands in for sm80/tiles.cuh, and its names mean what they do there.
#include "attention/sm90/f16x2_product.cuh"

static_assert(BLOCK_Q == 64 && BLOCK_KV == 64);
constexpr int WARPGROUPS = WARPS / 4;
constexpr int tile_columns(int) { return 64 * WARPGROUPS; }
constexpr ShareShape share_shape(int, int columns, int) { return {1, columns / 16 / WARPGROUPS}; }

// A SharedTile of 64 columns is laid out as wgmma expects a panel.
template <int ROWS, int COLUMNS> struct alignas(1024) OperandTile {
  using Panel = SharedTile<ROWS, 64>;
  static constexpr int PANEL_BYTES = sizeof(Panel), PANELS = COLUMNS / 64;
  Panel panels[PARTS][PANELS];

  template <int THREADS> INLINE void fetch(Rows<Half> from, int dim) {
    UNROLL for (int n = 0; n < PARTS; ++n)
      UNROLL for (int panel = 0; panel < PANELS; ++panel)
        panels[n][panel].template fetch<THREADS>(from.first + n * part_columns(dim) + 64 * panel, from.stride,
                                                 from.count, dim - 64 * panel);
  }

  template <int N> INLINE void store(typename Panel::Origin origin, int row, const Operand<N>& operand) {
    static_assert(PANELS == 1);
    UNROLL for (int n = 0; n < PARTS; ++n) panels[n][0].store(row, 0, operand.part[n], origin);
  }

  template <bool TRANSPOSED> struct Factor {
    static constexpr bool BY_ROWS = TRANSPOSED;
    const OperandTile& tile;
    int first;

    // Where a warpgroup's product finds the terms. A left factor always starts at 0, whichever rows the warp has.
    template <bool RIGHT> INLINE auto terms() const {
      const int start = RIGHT ? from_first_lane(first) * (TRANSPOSED ? PANEL_BYTES / 64 : 128) : 0;
      return [=, this](int part, int k) {
        const int step = TRANSPOSED ? k * 16 * 128 : k / 4 * PANEL_BYTES + k % 4 * 32;
        return wgmma::Descriptor{wgmma::describe(tile, part * PANELS * PANEL_BYTES + step).low + (start >> 4)};
      };
    }
  };
  INLINE Factor<false> rows(int first) const { return {*this, first}; }
  INLINE Factor<true> columns(int first) const { return {*this, first}; }
};

INLINE void publish_tiles() {
  fence_async_accesses();
  __syncthreads();
}

template <int DEPTH, int N, class Left, class Right>
INLINE void multiply(Fragment<N> (&product)[1], Left left, Right right, float descale) {
  start_f16x2_product<DEPTH, Right::BY_ROWS, Left::BY_ROWS>(product[0], left.template terms<false>(),
                                                            right.template terms<true>());
  wgmma::finish<0>(product[0]);
  product[0].scale_rows({descale, descale});
}

template <int DEPTH, int N, class Left, class Right>
INLINE void find_scores(Fragment<N> (&product)[1], Left left, Right right, float descale, ChannelOrder order) {
  F16x2Scores<N> scores;
  scores.start(left.template terms<false>(), right.template terms<true>(), order);
  product[0] = scores.finish();
  product[0].scale_rows({descale, descale});
}

template <int DEPTH, int N, class Left, class Right>
INLINE void add_product(Fragment<N> (&sum)[1], Left left, Right right, float descale) {
  Fragment<N> fresh[1];
  multiply<DEPTH>(fresh, left, right, descale);
  UNROLL for (int e = 0; e < N / 2; ++e) sum[0].at[e] += fresh[0].at[e];
}

#include "attention/sm80/backward.cuh"
