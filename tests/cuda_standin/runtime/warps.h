// Instructions in which a warp's lanes see each other's values: shuffles, votes, and the tensor cores.
#pragma once
#include "memory.h"

// Operands: the result, whether the source is in range, the value, the lane or distance, and the segment's size.
template <class Source> Execute shuffle(Source) {
  return [](Warp& w, const Instruction& i, u32 lanes) {
    const auto values = w.registers[i[2]];
    return each_lane(lanes, [&](int lane) {
      const int segment = w.get<u32>(i[4], lane) >> 8 & 31;
      const int source = Source{}(lane, w.get<u32>(i[3], lane) & 31, segment);
      const bool in_range = (source & ~31) == 0 && (source & segment) == (lane & segment);
      require(!in_range || lanes >> source & 1, "a shuffle from a lane that takes no part");
      w.set(i[0], lane, values[in_range ? source : lane]), w.set(i[1], lane, in_range);
    });
  };
}

template <class T, class Combine> Execute reduction(Combine) {
  return [](Warp& w, const Instruction& i, u32 lanes) {
    T all = w.get<T>(i[1], std::countr_zero(lanes));
    each_lane(lanes & lanes - 1, [&](int lane) { all = Combine{}(all, w.get<T>(i[1], lane)); });
    return each_lane(lanes, [&](int lane) { w.set(i[0], lane, all); });
  };
}

inline bool ballot(Warp& w, const Instruction& i, u32 lanes) {
  u32 votes = 0;
  each_lane(lanes, [&](int lane) { votes |= u32(w.get<bool>(i[1], lane)) << lane; });
  return each_lane(lanes, [&](int lane) { w.set(i[0], lane, votes); });
}

inline bool elect(Warp& w, const Instruction& i, u32 lanes) {
  return each_lane(lanes, [&](int lane) { w.set(i[1], lane, lane == std::countr_zero(lanes)); });
}

template <bool TRANSPOSED> bool load_matrices(Warp& w, const Instruction& i, u32 lanes) {
  const int count = i.count - 2;
  const u16* rows[32];
  for (int row = 0; row < 8 * count; ++row)
    rows[row] = reinterpret_cast<u16*>(w.shared(w.address(i, count, row), 16, 16));
  return each_lane(lanes, [&](int lane) {
    for (int n = 0; n < count; ++n) {
      auto at = [&](int k) { return TRANSPOSED ? rows[8 * n + k][lane / 4] : rows[8 * n + lane / 4][k]; };
      w.set(i[n], lane, at(lane % 4 * 2) | u32(at(lane % 4 * 2 + 1)) << 16);
    }
  });
}

inline bool store_matrices(Warp& w, const Instruction& i, u32 lanes) {
  return each_lane(lanes, [&](int lane) {
    for (int n = 0; n < i.count - 2; ++n) {
      u32* row = reinterpret_cast<u32*>(w.shared(w.address(i, 0, 8 * n + lane / 4), 16, 16));
      row[lane % 4] = w.get<u32>(i[2 + n], lane);
    }
  });
}

// ---- Products. One step's terms are added exactly, and the total is rounded towards zero. The hardware also cuts each
// term (tests/cuda/tensor_cores.py), so it is a little less accurate.

enum Format { F16, BF16, TF32 };

template <Format FORMAT> double element_of(u32 word, int half) {
  if constexpr (FORMAT == TF32) return std::bit_cast<float>(word & ~0x1fffu);
  else return (FORMAT == F16 ? from_f16 : from_bf16)(word >> 16 * half);
}

template <Format FORMAT> struct Step {
  static constexpr int PER_WORD = FORMAT == TF32 ? 1 : 2, DEPTH = 8 * PER_WORD;
  double left[16][DEPTH], right[DEPTH][256];

  // Calls `put(register, row, k, element)`. The register's own place among the rows and along k is to be added.
  template <class Put> static void unpack(const Warp& w, const Instruction& i, int first, int count, Put put) {
    for (int r = 0; r < count; ++r)
      for (int lane = 0; lane < 32; ++lane)
        for (int half = 0; half < PER_WORD; ++half)
          put(r, lane / 4, lane % 4 * PER_WORD + half, element_of<FORMAT>(w.get<u32>(i[first + r], lane), half));
  }

  void left_from_registers(const Warp& w, const Instruction& i, int first) {
    unpack(w, i, first, 4, [&](int r, int row, int k, double x) { left[row + r % 2 * 8][k + r / 2 * DEPTH / 2] = x; });
  }

  // Into the first operands, from those at `addend` on, if it is not negative.
  void multiply(Warp& w, const Instruction& i, int columns, int addend, int depth = DEPTH) const {
    for (int row = 0; row < 16; ++row) {
      double sums[256];
      std::fill_n(sums, columns, -0.0);
      for (int k = 0; k < depth; ++k)
        for (int n = 0; n < columns; ++n) sums[n] += left[row][k] * right[k][n];
      for (int n = 0; n < columns; ++n) {
        const int e = n / 8 * 4 + row / 8 * 2 + n % 2, lane = row % 8 * 4 + n % 8 / 2;
        const double total = sums[n] + (addend < 0 ? 0 : w.get<float>(i[addend + e], lane));
        w.set(i[e], lane, float(std::bit_cast<double>(std::bit_cast<u64>(total) & ~u64(0) << 29)));
      }
    }
  }
};

template <Format FORMAT> bool mma(Warp& w, const Instruction& i, u32) {
  Step<FORMAT> step;
  step.left_from_registers(w, i, 4);
  step.unpack(w, i, 8, 2, [&](int r, int n, int k, double x) { step.right[k + r * step.DEPTH / 2][n] = x; });
  step.multiply(w, i, 8, 10);
  return true;
}

// Turing's, which has half the depth.
inline bool mma_of_8(Warp& w, const Instruction& i, u32) {
  Step<F16> step;
  step.unpack(w, i, 4, 2, [&](int r, int row, int k, double x) { step.left[row + 8 * r][k] = x; });
  step.unpack(w, i, 6, 1, [&](int, int n, int k, double x) { step.right[k][n] = x; });
  step.multiply(w, i, 8, 7, 8);
  return true;
}

// Element (row, k) of a wgmma operand in shared memory, with the 128-byte swizzle.
template <Format FORMAT> double described(const Warp& w, u64 descriptor, bool transposed, u32 row, u32 k) {
  auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) << 4; };
  const u32 offset = transposed ? row / 64 * field(16) + row % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                                : row / 8 * field(32) + row % 8 * 128 + k * 2;
  const u32 address = swizzled(field(0) + offset);
  require(address + 2 <= w.block->shared.size(), "a wgmma operand outside shared memory");
  return element_of<FORMAT>(*reinterpret_cast<const u16*>(w.block->shared.data() + address), 0);
}

// Each warp finds its own 16 rows, at once. The accumulators are a multiple of 4, and leave 7 other operands if the
// left one is in shared memory and 9 if it is in registers.
template <Format FORMAT> bool wgmma(Warp& w, const Instruction& i, u32) {
  const bool in_registers = i.count % 4 == 1;
  const int sums = i.count - (in_registers ? 9 : 7), right = sums + (in_registers ? 4 : 1);
  const u64 a = w.get<u64>(i[sums], 0), b = w.get<u64>(i[right], 0);
  const bool a_transposed = w.get<bool>(i[i.count - 2], 0), b_transposed = w.get<bool>(i[i.count - 1], 0);
  Step<FORMAT> step;
  if (in_registers) step.left_from_registers(w, i, sums);
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 16 && !in_registers; ++row)
      step.left[row][k] = described<FORMAT>(w, a, a_transposed, w.index % 4 * 16 + row, k);
    for (int n = 0; n < 2 * sums; ++n) step.right[k][n] = described<FORMAT>(w, b, b_transposed, n, k);
  }
  step.multiply(w, i, 2 * sums, w.get<bool>(i[right + 1], 0) ? 0 : -1);
  return true;
}

inline Execute across_lanes(Mnemonic m) {
  if (m.starts("shfl.sync.idx"))
    return shuffle([](int lane, int b, int segment) { return lane & segment | b & ~segment; });
  if (m.starts("shfl.sync.bfly")) return shuffle([](int lane, int b, int) { return lane ^ b; });
  if (m.starts("shfl.sync.up")) return shuffle([](int lane, int b, int) { return lane - b; });
  if (m.starts("vote.sync.any")) return reduction<bool>([](bool a, bool b) { return a || b; });
  if (m.starts("vote.sync.all")) return reduction<bool>([](bool a, bool b) { return a && b; });
  if (m.starts("vote.sync.ballot")) return ballot;
  if (m.starts("redux.sync.or")) return reduction<u32>([](u32 a, u32 b) { return a | b; });
  if (m.starts("redux.sync.max.u32")) return reduction<u32>([](u32 a, u32 b) { return std::max(a, b); });
  if (m.starts("elect.sync")) return elect;
  if (m.starts("ldmatrix")) return m.has("trans") ? load_matrices<true> : load_matrices<false>;
  if (m.starts("stmatrix") && !m.has("trans")) return store_matrices;
  if (m.starts("mma.sync.aligned.m16n8k16")) return m.has("bf16") ? mma<BF16> : mma<F16>;
  if (m.starts("mma.sync.aligned.m16n8k8")) return m.has("tf32") ? mma<TF32> : m.has("f16") ? mma_of_8 : nullptr;
  if (m.starts("wgmma.mma_async")) return m.has("bf16") ? wgmma<BF16> : wgmma<F16>;
  return nullptr;
}
