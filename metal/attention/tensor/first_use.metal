// Tries both products of the tensor path, as the kernels call them, against plain arithmetic. Each thread writes
// whether its results are right.
//
// One threadgroup, with a tile in threadgroup memory behind one barrier. All numbers are integers and all sums exact.
// `args.one` keeps the compiler from working the answers out.

#include "attention/tensor/tensor_tile.h"

namespace ua {

constant constexpr int kDim = 32;

using Shared = TileMemory<kDim>;

// From -8 to 7, with no two rows or columns alike.
UA_INLINE float element(int matrix, int row, int column) {
  return float(int(uint(64 * (64 * matrix + row) + column + 1) * uint(column + row + 7) * 0x9e3779b1u >> 28) - 8);
}

// With all the 11 bits that a weight keeps.
UA_INLINE float weight(int row, int token) { return 1025.0f + 2.0f * (element(2, row, token) + 8.0f); }

UA_INLINE void check_tensors(const thread Arguments& args, Thread t, threadgroup Shared& shared) {
  const Lane lane = Lane::of(t);
  const int row = lane.row * args.one;
  for (int i = t.index; i < kTileColumns * kDim; i += kThreads) {
    const int token = i / kDim, dim = i % kDim;
    ((threadgroup T*)(shared.quads + tile_offset<kDim>(token, 0)))[dim] = T(element(0, token * args.one, dim));
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  Operand<kDim> operand;
  Fragment weights;
  UA_UNROLL for (int e = 0; e < kScores; ++e) {
    operand.at[e / 4][e % 4] = T(element(1, row, lane.dim + e / 4 * kQuadStep + e % 4));
    weights.at[e] = weight(row, lane.column + Fragment::column_of(e));
  }
  const TokenTile<kDim, Tokens<kDim>> tile = {&shared, t};
  const Fragment scores = tile.dot(for_products(operand, lane));
  Accumulator<kDim> total = {};
  tile.accumulate(total, weights);
  tile.accumulate(total, weights, float(row & 15));
  end_products(total, lane);

  int holds = 1;
  UA_UNROLL for (int e = 0; e < kScores; ++e) {
    float score = 0.0f, sum = 0.0f;
    for (int i = 0; i < kDim; ++i) {
      score += element(1, row, i) * element(0, lane.column + Fragment::column_of(e), i);
      sum += weight(row, i) * element(0, i, lane.dim + e / 4 * kQuadStep + e % 4);
    }
    holds &= int(scores.at[e] == score && total.at[e / 4][e % 4] == sum * float((row & 15) + 1));
  }
  *args.holds.at(t.index) = holds;
}

}  // namespace ua
