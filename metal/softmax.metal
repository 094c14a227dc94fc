// Softmax of [outer, length, inner] along the middle axis, or with kBackward its gradient.
//
// A team of threads owns a line along that axis. It summarises the line (the largest value and the sum of exponentials,
// or the sum of y * dy), then writes it. A line that fits in the team's registers is read once, a longer one twice.
// A thread's float4 holds four neighbours in one line, or with kColumns (inner > 1) one element of four adjacent lines.
// When there are too few lines to fill the GPU each is cut into segments, and it takes two passes: one launch leaves
// the segments' summaries (kWritesSummaries), and another merges them and writes (kReadsSummaries).
// Threadgroup memory holds the SIMD groups' partial results, in one array and behind one barrier for each reduction.

#include "row_walk.h"

namespace ua {

UA_INLINE void load(thread Chunk& chunk, const thread Arguments& args, Place place, long start) {
  UA_UNROLL for (int i = 0; i < kVectors; ++i) {
    chunk.x[i] = place.load(args.x, start + i * place.step, kBackward ? 0.0f : -INFINITY);
    chunk.dy[i] = kBackward ? place.load(args.dy, start + i * place.step, 0.0f) : float4(0.0f);
  }
}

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
      load(chunk, args, place, start);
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
    if (!in_registers) load(chunk, args, place, start);
    UA_UNROLL for (int i = 0; i < kVectors; ++i) {
      place.store(args.y, start + i * place.step, summary.result(chunk.x[i], chunk.dy[i]));
    }
  }
}

}  // namespace ua
