// The parts of the score function that Hopper's producer takes over from the consumers.
#pragma once
#include "attention/common/score_function.cuh"
#include "attention/sm90/block.cuh"
#include "core/tma.cuh"

// ---- Data that goes into the logits.
//
// With STAGED_BIAS the copy engine brings the bias, a tile for each consumer and step. Lanes that fetch their own
// elements, as they must for other dtypes and layouts, touch eight cache lines for every 32 of them.

// A bias that all queries share comes as its one row. Copying that row 64 times would take longer than a step.
struct BiasOfKeys {
  static constexpr int KEYS = OWNS_KEYS ? 64 : STEP, PANELS = ceil_div(KEYS, 64);
  struct alignas(1024) { Element at[64]; } panels[PANELS];  // a panel's first row is not permuted

  INLINE void load(Barrier& barrier, const TileSource& source) {
    if (!elected()) return;
    barrier.arrive_expecting(PANELS * 128);
    UNROLL for (int panel = 0; panel < PANELS; ++panel) source.copy_box(64 * panel, panels[panel].at, barrier);
  }

  // As Panels'.
  template <int N, bool TRANSPOSED> INLINE HalfFragment<N> fragment(int first_row) const {
    HalfFragment<N> fragment;
    UNROLL for (int r = 0; r < fragment.SIZE; ++r) {
      const int key = TRANSPOSED ? first_row + lane_row_offset() + r % 2 * 8 : r / 2 % 8 * 8 + lane_column_offset();
      const Element* from = panels[TRANSPOSED ? 0 : r / 16].at + key;
      fragment.at[r] = TRANSPOSED ? *reinterpret_cast<const u16*>(from) * 0x10001u : *reinterpret_cast<const u32*>(from);
    }
    return fragment;
  }
};

using BiasOfScores = Choose<OWNS_KEYS, Panels<STEP, 64>, Panels<64, STEP>>;  // queries by keys
using BiasTile = Choose<BIAS_OF_KEYS, BiasOfKeys, BiasOfScores>;
constexpr int BIAS_STAGES = BIAS_OF_KEYS ? 2 : 1;
struct BiasTiles { BiasTile slots[CONSUMERS][BIAS_STAGES]; };
struct NoTiles {};
using ScoreData = Choose<STAGED_BIAS, BiasTiles, NoTiles>;

struct ScoreDataRings {
  Ring<BIAS_STAGES> of[CONSUMERS];

  INLINE void init() { UNROLL for (auto& ring : of) ring.init(1, 4); }
};

struct ScoreDataFetcher {
  Cursor<BIAS_STAGES> next;

  template <class Tiles>
  INLINE void fetch(const Params& p, const TensorMap& map, Tiles& tiles, ScoreDataRings& rings, const Work& work) {
    if constexpr (STAGED_BIAS)
      for_each_step(work, [&](const Step& step) {
        const int head = p.bias.strides[1] ? head_of(work, step) : 0;
        const int entry = p.bias.strides[0] ? p.bias_entry(work.sequence.index) : 0;
        UNROLL for (int c = 0; c < CONSUMERS; ++c) {
          const int own = work.first + 64 * c;
          const int query = BIAS_OF_KEYS ? 0 : OWNS_KEYS ? step.first : own;
          const TileSource source{map, OWNS_KEYS ? own : step.first, query, head, entry};
          Writer<BiasTile, BIAS_STAGES>{rings.of[c], tiles.slots[c], next}.fill(
              [&](BiasTile& tile, Barrier& full) { tile.load(full, source); });
        }
        next.advance();
      });
  }
};

struct ScoreDataReader {
  ScoreData& tiles;
  ScoreDataRings& rings;
  int consumer;
  Cursor<BIAS_STAGES> next;

  // As ScoreFunction's.
  template <class Tiles = ScoreData>
  INLINE Fragment<STEP> to_logits(const ScoreFunction& function, Fragment<STEP>& scores,
                                  FragmentPlace<OWNS_KEYS> place) {
    if constexpr (STAGED_BIAS) {
      Reader<BiasTile, BIAS_STAGES> reader{rings.of[consumer], static_cast<Tiles&>(tiles).slots[consumer], next, next};
      const auto bias = reader.take().template fragment<STEP, OWNS_KEYS>(warp_row(0));
      const auto derivatives = function.to_logits(scores, place, [&](int e) {
        const float2 pair = unpack<Element>(bias.at[e / 2]);
        return e % 2 ? pair.y : pair.x;
      });
      fence_async_accesses();
      reader.release();
      next.advance();
      return derivatives;
    } else {
      return function.to_logits(scores, place);
    }
  }
};

// ---- Final weights in the backward pass.
//
// Dropout's bits are a product of one number for the row and one for the column, and the producer finds the columns'.
// The gradients of the logits are left without `weight_factor`, which joins the result's factor.

// The entry of `by_column` for a fragment's element e.
template <class T> INLINE T of_column(const T* by_column, int e) {
  struct alignas(8) Pair { T at[2]; };
  const Pair pair = *reinterpret_cast<const Pair*>(by_column + e / 4 * 8 + lane_column_offset());
  return pair.at[e % 2];
}

struct alignas(8) WeightNotes {
  u32 column_bits[DROPOUT ? STEP : 2];
  DropoutBits bits;

  // By the producer, for each column. `token` is that column's query or key.
  INLINE void write(const ScoreFunction& function, int column, int token) {
    if constexpr (DROPOUT) {
      column_bits[column] = OWNS_KEYS ? function.dropout.of_query(token) : function.dropout.of_key(token);
      if (column == 0) bits = function.dropout;
    }
  }
};

// For a lane's two rows in one step.
struct FinalWeights {
  const Params& p;
  const WeightNotes& notes;
  u32 row_bits[2];

  static INLINE FinalWeights of(const Params& p, const WeightNotes& notes, int upper_row) {
    auto bits = [&](int row) { return !DROPOUT ? 0 : OWNS_KEYS ? notes.bits.of_key(row) : notes.bits.of_query(row); };
    return {p, notes, {bits(upper_row), bits(upper_row + 8)}};
  }

  // What `dlogit` wants for a row's delta.
  static INLINE float delta_for(const Params& p, float delta) {
    return DROPOUT ? delta * fast_reciprocal(ScoreFunction::weight_factor(p)) : delta;
  }

  INLINE float final_weight(float weight, int e) const {
    if constexpr (!DROPOUT) return weight;
    return row_bits[Fragment<STEP>::half_of(e)] * of_column(notes.column_bits, e) >= p.drop_below ? weight : 0;
  }

  static INLINE float dlogit(float weight, float final_weight, float dweight, float delta) {
    return DROPOUT ? fmaf(final_weight, dweight, -weight * delta) : weight * (dweight - delta);
  }
};
