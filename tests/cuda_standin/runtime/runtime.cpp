// Runs a grid, one cluster after another. A warp goes on until it must wait, so it gets as far ahead as it can.
#include "warps.h"

namespace {

// A kernel that waits for a later block, or loops for ever, ends after this many branches in one cluster.
constexpr i64 MOST_BRANCHES = 200'000'000;

// The first registers, as ptx.py numbers them. They are followed by the constants.
enum Special { THREAD, THREADS, BLOCK_X, BLOCK_Y, BLOCK_Z, BLOCKS_X, BLOCKS_Y, BLOCKS_Z, SPECIALS };

Instruction decoded(Mnemonic m) {
  constexpr Execute nothing = [](Warp&, const Instruction&, u32) { return true; };
  if (m.starts("bra")) return {Instruction::BRANCH};
  if (m.starts("ret")) return {Instruction::EXIT};
  for (auto name : {"fence", "membar", "prefetch", "cp.async.bulk.prefetch", "griddepcontrol", "nanosleep"})
    if (m.starts(name)) return {Instruction::ALONE, nothing};
  for (auto name : {"cp.async.bulk.commit_group", "cp.async.bulk.wait_group"})
    if (m.starts(name)) return {Instruction::ALONE, nothing};
  for (auto name : {"bar.warp.sync", "setmaxnreg", "wgmma.fence", "wgmma.commit_group", "wgmma.wait_group"})
    if (m.starts(name)) return {Instruction::TOGETHER, nothing};
  for (auto family : {across_lanes, barrier})
    if (Execute execute = family(m)) return {Instruction::TOGETHER, execute};
  for (auto family : {mbarrier, memory, arithmetic})
    if (Execute execute = family(m)) return {Instruction::ALONE, execute};
  throw std::runtime_error("the stand-in does not know the instruction " + std::string(m.text));
}

struct Runner {
  std::vector<Instruction> code;
  std::vector<i64> counts;  // of the times that a warp ran each
  int at = -1;              // the latest instruction
  i64 branches;

  // Lanes that come to the same instruction join again. Those furthest behind go first.
  static void join_paths(Warp& w) {
    std::erase_if(w.paths, [](Warp::Path path) { return path.lanes == 0; });
    std::ranges::sort(w.paths, {}, &Warp::Path::next);
    for (int n = w.paths.size() - 1; n > 0; --n)
      if (w.paths[n].next == w.paths[n - 1].next)
        w.paths[n - 1].lanes |= w.paths[n].lanes, w.paths.erase(w.paths.begin() + n);
  }

  // One instruction of path n. False if it must wait.
  bool step(Warp& w, size_t n) {
    const Warp::Path path = w.paths[n];
    const Instruction& i = code[at = path.next];
    u32 lanes = path.lanes;
    if (i.guard >= 0)
      each_lane(path.lanes, [&](int lane) { lanes &= ~(u32(w.get<bool>(i.guard, lane) == i.negated) << lane); });
    if (lanes && i.kind == Instruction::TOGETHER && w.paths.size() > 1) return false;
    if (lanes && i.execute && !i.execute(w, i, lanes)) return false;
    ++counts[at], ++w.paths[n].next;
    if (lanes && !i.execute) w.paths[n].lanes &= ~lanes;
    if (lanes && i.kind == Instruction::BRANCH) {
      require(++branches < MOST_BRANCHES, "a loop that does not end");
      w.paths.push_back({i[0], lanes});
    }
    if (!i.execute || w.paths.size() > 1) join_paths(w);
    if (w.paths.empty()) w.block->live_threads -= 32;
    return true;
  }

  // False if it could do nothing.
  bool advance(Warp& w) {
    const i64 arrival = w.awaited_generation;
    bool moved = false;
    for (size_t n = 0; n < w.paths.size();)
      if (step(w, n)) moved = true, n = 0;
      else ++n;
    return moved || w.awaited_generation != arrival;
  }

  void finish(std::vector<Warp>& warps, bool backwards) {
    branches = 0;
    while (std::ranges::any_of(warps, [](const Warp& w) { return !w.paths.empty(); })) {
      bool moved = false;
      for (size_t n = 0; n < warps.size(); ++n) moved |= advance(warps[backwards ? warps.size() - 1 - n : n]);
      require(moved, "a deadlock");
    }
  }
};

}  // namespace

// The fields of `_Launch` in launch.py.
struct Launch {
  const char* const* mnemonics;
  const int* code;  // for each instruction: its mnemonic, guard, whether that is negated, a count, and the operands
  const u64* constants;
  const u8* is_shared;  // whether a constant is a shared address
  const Span* arrays;
  i64* counts;  // by mnemonic
  Span parameters;
  int mnemonic_count, code_size, constant_count, register_count, array_count;
  int grid[3], threads, clusters_along_y, cluster_blocks, shared_bytes;
  int failed_at;
  char error[128];
};

extern "C" void run(Launch& launch) {
  Runner runner;
  try {
    std::vector<Instruction> kinds;
    std::vector<int> kind_of;
    for (int n = 0; n < launch.mnemonic_count; ++n) kinds.push_back(decoded({launch.mnemonics[n]}));
    for (const int* word = launch.code; word < launch.code + launch.code_size; word += 4 + word[3]) {
      runner.code.push_back({kinds[word[0]].kind, kinds[word[0]].execute, word[1], word[2], word[3], word + 4});
      kind_of.push_back(word[0]), runner.counts.push_back(0);
    }

    Cluster cluster{{launch.arrays, launch.arrays + launch.array_count}, launch.parameters};
    cluster.blocks.resize(launch.cluster_blocks);
    std::vector<Warp> warps;
    for (int rank = 0; rank < launch.cluster_blocks; ++rank)
      for (int index = 0; 32 * index < launch.threads; ++index) {
        Warp& w = warps.emplace_back(&cluster, &cluster.blocks[rank], index);
        w.registers.resize(launch.register_count);
        for (int n = 0; n < launch.constant_count; ++n)
          w.registers[SPECIALS + n].fill(launch.constants[n] + (launch.is_shared[n] * rank << SHARED_BITS));
        for (int lane = 0; lane < 32; ++lane) w.set(THREAD, lane, 32 * index + lane);
        w.registers[THREADS].fill(launch.threads);
      }
    cluster.warps = warps.size();

    const auto [x, y, z] = launch.grid;
    for (i64 first = 0; first < i64(x) * y * z; first += launch.cluster_blocks) {
      cluster.arrived = 0;
      for (Block& block : cluster.blocks)
        block = {std::vector<u8>(launch.shared_bytes, 0xff), {}, u32(32 * warps.size() / launch.cluster_blocks)};
      for (Warp& w : warps) {
        const i64 block = first + (w.block - cluster.blocks.data());
        i64 place[] = {block % x, block / x % y, block / x / y};
        if (launch.clusters_along_y) place[0] = block / y % x, place[1] = block % y;
        for (int axis = 0; axis < 3; ++axis)
          w.registers[BLOCK_X + axis].fill(place[axis]), w.registers[BLOCKS_X + axis].fill(launch.grid[axis]);
        w.paths = {{0, ~0u >> std::max(32 * (w.index + 1) - launch.threads, 0)}};
        w.awaited_generation = -1;
        w.copies.fill({{}});
      }
      runner.finish(warps, first / launch.cluster_blocks % 2);
    }
    for (size_t n = 0; n < kind_of.size(); ++n) launch.counts[kind_of[n]] += runner.counts[n];
  } catch (const std::runtime_error& error) {
    launch.failed_at = runner.at;
    std::strncpy(launch.error, error.what(), sizeof launch.error - 1);
  }
}
