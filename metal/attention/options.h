// The options that act on scores, once for every kernel. One that is off compiles to nothing.
#pragma once

#include "attention/sequence.h"
#include "core/random.h"

namespace ua {

// Where a lane's scores lie among all of a head's.
template <bool kKeysOnRows>
struct SlabPlace {
  int row, column;

  UA_INLINE int query(int e) const thread { return kKeysOnRows ? column + Scores::column_of(e) : row; }
  UA_INLINE int key(int e) const thread { return kKeysOnRows ? row : column + Scores::column_of(e); }
};
using QueriesByKeys = SlabPlace<false>;
using KeysByQueries = SlabPlace<true>;

// What a lane knows of its scores before it reads the tile.
struct Sight {
  uint visible;  // a bit for each score
  Scores bias;

  UA_INLINE bool any() const thread { return visible != 0; }
  UA_INLINE bool all() const thread { return visible == (1u << kScores) - 1; }
  UA_INLINE bool sees(int e) const thread { return ((visible >> e) & 1) != 0; }

  UA_INLINE void hide(thread Scores& scores, float hidden) const thread {
    if (all()) return;
    UA_UNROLL for (int e = 0; e < kScores; ++e) scores.at[e] = sees(e) ? scores.at[e] : hidden;
  }
};

// One query head of one sequence.
struct Head {
  Sequence sequence;
  int index;
  float slope;
  DropoutBits bits;
  int mask_entry, bias_entry;  // along the first axis of each

  static UA_INLINE Head of(const thread Arguments& args, Sequence sequence, int index) {
    Head head = {sequence, index, 0.0f, {0, 0}, sequence.index, sequence.index};
    if (kMaskRepeats) head.mask_entry = int(args.mask_entries[sequence.index]);
    if (kBiasRepeats) head.bias_entry = int(args.bias_entries[sequence.index]);
    if (kAlibi) head.slope = args.alibi_slopes[long(min(sequence.index, args.batch - 1)) * args.slope_step + index];
    if (kDropout) {
      head.bits = DropoutBits::of(kDeviceSeed ? ulong(args.device_seed[0]) : args.seed, sequence.index, index);
    }
    return head;
  }

  template <bool kKeysOnRows>
  UA_INLINE Sight look(const thread Arguments& args, SlabPlace<kKeysOnRows> place) const thread {
    const Range range =
        kKeysOnRows ? sequence.queries_for(place.row, place.row) : sequence.keys_for(place.row, place.row);
    Sight sight = {(1u << kScores) - 1, {}};
    if (place.column < range.begin || place.column + Scores::column_of(kScores - 1) >= range.end) {
      UA_UNROLL for (int e = 0; e < kScores; ++e) {
        const int column = place.column + Scores::column_of(e);
        if (column < range.begin || column >= range.end) sight.visible ^= 1u << e;
      }
    }
    if (!(kMask || kBias) || !sight.any()) return sight;

    const int last = range.end - 1 - place.column;
    Scores mask = {};
    if (kMask) mask = gather(args.mask, mask_entry, place, last);
    if (kBias) sight.bias = gather(args.bias, bias_entry, place, last);
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      if ((kMask && mask.at[e] == 0.0f) || sight.bias.at[e] == -INFINITY) sight.visible &= ~(1u << e);
    }
    return sight;
  }

  // Products become logits. Returns the soft cap's derivatives, by which the backward pass multiplies.
  template <class Place>
  UA_INLINE Scores to_logits(const thread Arguments& args, thread Scores& scores, Sight sight,
                             Place place) const thread {
    Scores cap_slopes;
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      const float capped = kSoftcap ? precise::tanh(scores.at[e] * args.scale_over_softcap) : 0.0f;
      float logit = kSoftcap ? capped * args.softcap : scores.at[e] * args.scale;
      if (kAlibi) logit -= slope * float(abs(place.query(e) + sequence.offset - place.key(e)));
      if (kBias) logit += sight.bias.at[e];
      scores.at[e] = logit;
      cap_slopes.at[e] = 1.0f - capped * capped;
    }
    return cap_slopes;
  }

  // What is kept must still be multiplied by `args.keep_scale`, which is cheapest on the result.
  template <class Place>
  UA_INLINE void drop(const thread Arguments& args, thread Scores& weights, Place place) const thread {
    UA_UNROLL for (int e = 0; e < kScores; ++e) {
      if (kDropout && bits.at(place.query(e), place.key(e)) < args.drop_below) weights.at[e] = 0.0f;
    }
  }

 private:
  // The elements of a mask or bias for a lane's scores. Those more than `last` columns on, which are hidden anyway,
  // repeat that column: no load leaves the array, and none needs a branch of its own.
  template <class Element, bool kKeysOnRows>
  UA_INLINE Scores gather(View<const Element> x, int entry, SlabPlace<kKeysOnRows> place, int last) const thread {
    const device Element* first = x.at(entry, index, place.query(0), place.key(0));
    const long stride = x.strides[kKeysOnRows ? 2 : 3];
    Scores values;
    if (stride == 1 && last >= Scores::column_of(kScores - 1)) {
      UA_UNROLL for (int e = 0; e < kScores; ++e) values.at[e] = float(first[Scores::column_of(e)]);
    } else {
      UA_UNROLL for (int e = 0; e < kScores; ++e) values.at[e] = float(first[min(Scores::column_of(e), last) * stride]);
    }
    return values;
  }
};

}  // namespace ua
