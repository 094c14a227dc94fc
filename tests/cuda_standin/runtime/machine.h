// What an instruction can see: its warp's registers, its cluster's shared memory, and the arrays of the call.
#pragma once
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

struct Warp;
struct Instruction;

// Runs an instruction for some lanes. False if they must wait, and try it again later.
using Execute = bool (*)(Warp&, const Instruction&, u32 lanes);

// Operands are registers: a number has one that holds it, and an address is two, its base and its offset.
struct Instruction {
  enum Kind { ALONE, TOGETHER, BRANCH, EXIT } kind;  // all lanes of a warp must come to one that is TOGETHER
  Execute execute;
  int guard, negated, count;
  const int* operands;

  int operator[](int n) const { return operands[n]; }
};

// An instruction's name, such as "cvt.rn.f16.f32".
struct Mnemonic {
  std::string_view text;

  bool starts(std::string_view words) const { return (std::string(text) + ".").starts_with(std::string(words) + "."); }
  bool has(std::string_view word) const {
    return (std::string(text) + ".").find("." + std::string(word) + ".") != std::string::npos;
  }
  std::string_view last() const { return text.substr(text.rfind('.') + 1); }
  Mnemonic without_last() const { return {text.substr(0, text.rfind('.'))}; }
};

struct Span { u64 begin, end; };

struct NamedBarrier {
  u32 arrived = 0, generation = 0;
  bool any = false, result = false;  // of `bar.red.or`
};

struct Block {
  std::vector<u8> shared;
  NamedBarrier barriers[16];
  u32 live_threads;
};

struct Cluster {
  std::vector<Span> arrays;
  Span parameters;
  std::vector<Block> blocks;
  u32 arrived = 0;  // warps, at the cluster's barrier
  u32 warps = 0;

  u8* global(u64 address, u64 bytes, u64 alignment) const {
    require(address % alignment == 0, "a misaligned global address");
    for (const Span& array : arrays)
      if (address >= array.begin && address + bytes <= array.end) return reinterpret_cast<u8*>(address);
    throw std::runtime_error("a global address outside the call's arrays");
  }
};

// A shared address has the block's rank in its cluster above this many bits.
constexpr int SHARED_BITS = 24;

// A `cp.async` that has not landed. It does so as late as it may.
struct Copy {
  u8* to;
  const u8* from;  // null for zeros
  int bytes;
};

struct Warp {
  struct Path { int next; u32 lanes; };  // lanes that have taken the same branches

  Cluster* cluster;
  Block* block;
  int index;  // in the block
  std::vector<std::array<u64, 32>> registers;
  std::vector<Path> paths;
  i64 awaited_generation;  // of the named barrier at which it has arrived, or -1
  std::array<std::deque<std::vector<Copy>>, 32> copies;  // each lane's groups, the last of them still open

  template <class T> T get(int r, int lane) const {
    if constexpr (std::is_same_v<T, bool>) return registers[r][lane] & 1;
    else if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(u32(registers[r][lane]));
    else if constexpr (std::is_same_v<T, double>) return std::bit_cast<double>(registers[r][lane]);
    else return T(registers[r][lane]);
  }
  template <class T> void set(int r, int lane, T value) {
    if constexpr (std::is_same_v<T, float>) registers[r][lane] = std::bit_cast<u32>(value);
    else if constexpr (std::is_same_v<T, double>) registers[r][lane] = std::bit_cast<u64>(value);
    else registers[r][lane] = u64(value);
  }

  // Of the address in operands n and n + 1.
  u64 address(const Instruction& i, int n, int lane) const { return get<u64>(i[n], lane) + get<u64>(i[n + 1], lane); }

  u8* shared(u32 address, u32 bytes, u32 alignment) const {
    const u32 rank = address >> SHARED_BITS, offset = address % (1 << SHARED_BITS);
    require(offset % alignment == 0, "a misaligned shared address");
    require(rank < cluster->blocks.size() && offset + bytes <= block->shared.size(),
            "an address outside shared memory");
    return cluster->blocks[rank].shared.data() + offset;
  }
};

template <class Do> inline bool each_lane(u32 lanes, Do body) {
  if (lanes == ~0u)
    for (int lane = 0; lane < 32; ++lane) body(lane);
  else
    for (; lanes; lanes &= lanes - 1) body(std::countr_zero(lanes));
  return true;
}

inline float from_f16(u16 bits) { return float(std::bit_cast<_Float16>(bits)); }
inline float from_bf16(u16 bits) { return std::bit_cast<float>(u32(bits) << 16); }
