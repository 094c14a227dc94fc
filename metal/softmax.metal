// Softmax of [outer, length, inner] along the middle axis, or with kBackward its gradient.
//
// A team of threads owns a line along that axis. It summarises the line (the largest value and the sum of exponentials,
// or the sum of y * dy), then writes it. A line that fits in the team's registers is read once, a longer one twice.
// A thread's float4 holds four neighbours in one line, or with kColumns (inner > 1) one element of four adjacent lines.
// When there are too few lines to fill the GPU each is cut into segments, and it takes two passes: one launch leaves
// the segments' summaries (kWritesSummaries), and another merges them and writes (kReadsSummaries).
// Threadgroup memory holds the SIMD groups' partial results, in one array and behind one barrier for each reduction.

#include "core/reduce.h"
#include "core/vector.h"

namespace ua {

// One number for each line that a thread works on.
using PerLine = conditional_t<kColumns, float4, float>;

UA_INLINE void fold_max(thread float& lines, float4 values) { lines = max(lines, max_of(values)); }
UA_INLINE void fold_max(thread float4& lines, float4 values) { lines = max(lines, values); }
UA_INLINE void fold_sum(thread float& lines, float4 values) { lines += sum_of(values); }
UA_INLINE void fold_sum(thread float4& lines, float4 values) { lines += values; }

// A sum of zero means a line of only -inf, which gives zeros.
UA_INLINE float inverse(float sum) { return sum == 0.0f ? 0.0f : precise::divide(1.0f, sum); }
UA_INLINE float4 inverse(float4 sum) { return float4(inverse(sum.x), inverse(sum.y), inverse(sum.z), inverse(sum.w)); }

struct Shared {
  PerLine maxima[kThreads / kLanes * (kColumns ? kLanes : 1)];
  PerLine sums[kThreads / kLanes * (kColumns ? kLanes : 1)];
};

// A thread's share of its lines: vector i of the chunk at `start` lies at `start + i * step` along the axis.
struct Place {
  long outer, column;
  long columns;  // from `column` to the end of the inner axis
  long end;      // of the segment; 0 for a team past the last line
  int step;

  template <class Element>
  UA_INLINE float4 load(View<const Element> array, long position, float missing) const thread {
    if (position >= end) return missing;
    return load4(array.at(outer, position, column), array.strides[kColumns ? 2 : 1], count(position), missing);
  }

  template <class Element>
  UA_INLINE void store(View<Element> array, long position, float4 values) const thread {
    if (position >= end) return;
    store4(array.at(outer, position, column), array.strides[kColumns ? 2 : 1], count(position), values);
  }

  UA_INLINE long count(long position) const thread { return kColumns ? columns : end - position; }
};

// What a thread holds in registers at a time.
struct Chunk {
  float4 x[kVectors];  // y in the backward pass
  float4 dy[kVectors];

  UA_INLINE void load(const thread Arguments& args, Place place, long start) thread {
    UA_UNROLL for (int i = 0; i < kVectors; ++i) {
      x[i] = place.load(args.x, start + i * place.step, kBackward ? 0.0f : -INFINITY);
      dy[i] = kBackward ? place.load(args.dy, start + i * place.step, 0.0f) : float4(0.0f);
    }
  }
};

struct Summary {
  PerLine row_max;  // forward only; never -inf, so that subtracting it from -inf gives no NaN
  PerLine sum;

  UA_INLINE void raise_max(PerLine new_max) thread {
    sum *= precise::exp(row_max - new_max);
    row_max = new_max;
  }

  UA_INLINE void add(const thread Chunk& chunk) thread {
    if (!kBackward) {
      PerLine new_max = row_max;
      UA_UNROLL for (int i = 0; i < kVectors; ++i) fold_max(new_max, chunk.x[i]);
      raise_max(new_max);
    }
    PerLine added = 0.0f;
    UA_UNROLL for (int i = 0; i < kVectors; ++i) {
      fold_sum(added, kBackward ? chunk.x[i] * chunk.dy[i] : precise::exp(chunk.x[i] - row_max));
    }
    sum += added;
  }

  UA_INLINE void add(Summary other) thread {
    if (!kBackward) {
      raise_max(max(row_max, other.row_max));
      other.raise_max(row_max);
    }
    sum += other.sum;
  }

  UA_INLINE void share(Team team, Thread t, threadgroup Shared& shared) thread {
    if (!kBackward) raise_max(team.reduce<Max>(row_max, t, shared.maxima));
    sum = team.reduce<Sum>(sum, t, shared.sums);
  }

  UA_INLINE float4 result(float4 x, float4 dy) const thread {
    return kBackward ? x * (dy - sum) : precise::exp(x - row_max) * inverse(sum);
  }
};

UA_INLINE void softmax(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Team team = {args.team_width, args.team_depth};
  const int member = t.index % team.block_threads() / team.width;
  const int across = t.index % team.width;
  const long block = long(t.group.y) * (kThreads / team.block_threads()) + t.index / team.block_threads();
  const long outer = kColumns ? block / args.blocks_across : block;
  const long column = kColumns ? ((block - outer * args.blocks_across) * team.width + across) * 4 : 0;
  const bool has_line = outer < args.outer && column < args.inner;

  const long segment_start = t.group.x * args.segment_length;
  const long end = has_line ? min(segment_start + args.segment_length, args.length) : 0;
  const Place place = {outer, column, args.inner - column, end, team.depth * (kColumns ? 1 : 4)};
  const long first = segment_start + member * (kColumns ? 1 : 4);
  const int span = kVectors * place.step;
  const long first_summary = (block * team.width + across) * args.segments;

  Chunk chunk;
  Summary summary = {PerLine(-FLT_MAX), PerLine(0.0f)};
  if (kReadsSummaries) {
    const device PerLine* saved = (const device PerLine*)args.saved_summaries;
    for (int segment = member; has_line && segment < args.segments; segment += team.depth) {
      summary.add(Summary{saved[(first_summary + segment) * 2], saved[(first_summary + segment) * 2 + 1]});
    }
  } else {
    for (long start = first; start < end; start += span) {
      chunk.load(args, place, start);
      summary.add(chunk);
    }
  }
  summary.share(team, t, shared);

  if (kWritesSummaries) {
    device PerLine* saved = (device PerLine*)args.summaries.data;
    if (member == 0 && outer < args.outer) {
      saved[(first_summary + t.group.x) * 2] = summary.row_max;
      saved[(first_summary + t.group.x) * 2 + 1] = summary.sum;
    }
    return;
  }
  const bool in_registers = !kReadsSummaries && args.segment_length <= span;
  for (long start = first; start < end; start += span) {
    if (!in_registers) chunk.load(args, place, start);
    UA_UNROLL for (int i = 0; i < kVectors; ++i) {
      place.store(args.y, start + i * place.step, summary.result(chunk.x[i], chunk.dy[i]));
    }
  }
}

}  // namespace ua
