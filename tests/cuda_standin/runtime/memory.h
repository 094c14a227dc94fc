// Loads, stores, atomics and asynchronous copies. Each address is checked for its bounds and its alignment.
#pragma once
#include "arithmetic.h"
#include "barriers.h"

enum Space { GLOBAL, SHARED, PARAMETER, LOCAL };

template <Space SPACE> u8* locate(const Warp& w, u64 address, u32 bytes) {
  if constexpr (SPACE == GLOBAL) return w.cluster->global(address, bytes, bytes);
  if constexpr (SPACE == SHARED) return w.shared(address, bytes, bytes);
  if constexpr (SPACE == LOCAL) {
    static std::vector<u8> frames(1024 * 4096);  // one for each thread of a block, where ptx.py puts it
    require(address + bytes <= frames.size(), "an address outside local memory");
    return &frames[address];
  }
  const Span all = w.cluster->parameters;
  if (bytes == 128 && (address < all.begin || address >= all.end)) return w.cluster->global(address, 128, 64);  // a map
  require(address >= all.begin && address + bytes <= all.end, "an address outside the kernel's parameters");
  return reinterpret_cast<u8*>(address);
}

// A vector has as many elements as the instruction has operands besides the address.
template <Space SPACE, class T> bool load(Warp& w, const Instruction& i, u32 lanes) {
  const int count = i.count - 2;
  return each_lane(lanes, [&](int lane) {
    const T* from = reinterpret_cast<T*>(locate<SPACE>(w, w.address(i, count, lane), count * sizeof(T)));
    for (int n = 0; n < count; ++n) w.set(i[n], lane, from[n]);
  });
}

template <Space SPACE, class T> bool store(Warp& w, const Instruction& i, u32 lanes) {
  const int count = i.count - 2;
  return each_lane(lanes, [&](int lane) {
    T* to = reinterpret_cast<T*>(locate<SPACE>(w, w.address(i, 0, lane), count * sizeof(T)));
    for (int n = 0; n < count; ++n) to[n] = w.get<T>(i[2 + n], lane);
  });
}

// `atom`, or `red`, which has no result.
template <Space SPACE, class T, class Combine> Execute atomic(Combine) {
  return [](Warp& w, const Instruction& i, u32 lanes) {
    const int has_result = i.count - 3;
    return each_lane(lanes, [&](int lane) {
      T& at = *reinterpret_cast<T*>(locate<SPACE>(w, w.address(i, has_result, lane), sizeof(T)));
      const T before = std::exchange(at, Combine{}(at, w.get<T>(i[has_result + 2], lane)));
      if (has_result) w.set(i[0], lane, before);
    });
  };
}

template <Space SPACE> Execute access(Mnemonic m) {
  return typed(m.last(), [&]<class T>(T) -> Execute {
    if (m.starts("ld")) return load<SPACE, T>;
    if (m.starts("st")) return store<SPACE, T>;
    if (m.has("add")) return atomic<SPACE, T>([](T a, T b) { return T(a + b); });
    if (m.has("max")) return atomic<SPACE, T>([](T a, T b) { return std::max(a, b); });
    if (m.has("min")) return atomic<SPACE, T>([](T a, T b) { return std::min(a, b); });
    if constexpr (std::is_integral_v<T>)
      if (m.has("or")) return atomic<SPACE, T>([](T a, T b) { return T(a | b); });
    return nullptr;
  });
}

// ---- cp.async. From its start until its group is waited for, the destination holds NaN.

inline bool start_copy(Warp& w, const Instruction& i, u32 lanes) {
  return each_lane(lanes, [&](int lane) {
    const int bytes = w.get<int>(i[4], lane);
    const u8* from = w.get<bool>(i[5], lane) ? nullptr : locate<GLOBAL>(w, w.address(i, 2, lane), bytes);
    w.copies[lane].back().push_back({locate<SHARED>(w, w.address(i, 0, lane), bytes), from, bytes});
    std::memset(w.copies[lane].back().back().to, 0xff, bytes);
  });
}

inline bool commit_copies(Warp& w, const Instruction&, u32 lanes) {
  return each_lane(lanes, [&](int lane) { w.copies[lane].emplace_back(); });
}

inline bool wait_for_copies(Warp& w, const Instruction& i, u32 lanes) {
  return each_lane(lanes, [&](int lane) {
    for (auto& groups = w.copies[lane]; groups.size() > 1 + w.get<u32>(i[0], lane); groups.pop_front())
      for (const Copy& copy : groups.front())
        copy.from ? std::memcpy(copy.to, copy.from, copy.bytes) : std::memset(copy.to, 0, copy.bytes);
  });
}

// ---- Hopper's copy engine, and stores to other blocks. Both land at once.

// The 128-byte swizzle.
inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

// As launch.py packs it. Elements have two bytes, and a box has two axes.
struct TensorMap { i64 address, sizes[4], strides[3], box[4]; };

// Its address, or the stride whose axis comes first.
inline bool replace_in_map(Warp& w, const Instruction& i, u32 lanes) {
  return each_lane(lanes, [&](int lane) {
    TensorMap& map = *reinterpret_cast<TensorMap*>(w.cluster->global(w.address(i, 0, lane), 128, 64));
    const i64 value = w.get<i64>(i[i.count - 1], lane);
    require(value % 16 == 0, "a tensor map's address or stride off a 16-byte boundary");
    (i.count == 3 ? map.address : map.strides[w.get<int>(i[2], lane)]) = value;
  });
}

inline bool copy_box(Warp& w, const Instruction& i, u32 lanes) {
  return each_lane(lanes, [&](int lane) {
    const TensorMap& map = *reinterpret_cast<TensorMap*>(locate<PARAMETER>(w, w.get<u64>(i[2], lane), 128));
    const u32 to = w.address(i, 0, lane), bytes = 128 * map.box[1];
    require(map.box[0] == 64 && map.box[2] == 1 && map.box[3] == 1, "a box of another shape");
    require(w.get<int>(i[3], lane) % 8 == 0, "a box that starts off a 16-byte boundary");
    u8* box = w.shared(to, bytes, 128);
    for (u32 offset = 0; offset < bytes; offset += 2) {
      const i64 within[4] = {offset % 128 / 2, offset / 128};
      i64 address = map.address;
      bool inside = true;
      for (int axis = 0; axis < 4; ++axis) {
        const i64 index = w.get<int>(i[3 + axis], lane) + within[axis];
        inside &= index >= 0 && index < map.sizes[axis];
        address += index * (axis ? map.strides[axis - 1] : 2);
      }
      const u16 element = inside ? *reinterpret_cast<u16*>(w.cluster->global(address, 2, 2)) : 0;
      std::memcpy(box + int(swizzled(to + offset) - to), &element, 2);
    }
    Mbarrier::at(w, i, 7, lane).update(0, -int(bytes));
  });
}

template <bool ADDS> bool store_bulk(Warp& w, const Instruction& i, u32 lanes) {
  return each_lane(lanes, [&](int lane) {
    const int bytes = w.get<int>(i[4], lane);
    float* to = reinterpret_cast<float*>(w.cluster->global(w.address(i, 0, lane), bytes, 16));
    const float* from = reinterpret_cast<float*>(w.shared(w.address(i, 2, lane), bytes, 16));
    for (int n = 0; n < bytes / 4; ++n) to[n] = ADDS ? to[n] + from[n] : from[n];
  });
}

inline bool send(Warp& w, const Instruction& i, u32 lanes) {
  const int words = i.count - 4;
  return each_lane(lanes, [&](int lane) {
    u64* to = reinterpret_cast<u64*>(locate<SHARED>(w, w.address(i, 0, lane), 8 * words));
    for (int n = 0; n < words; ++n) to[n] = w.get<u64>(i[2 + n], lane);
    Mbarrier::at(w, i, 2 + words, lane).update(0, -8 * words);
  });
}

inline Execute memory(Mnemonic m) {
  if (m.starts("cp.async.ca") || m.starts("cp.async.cg")) return start_copy;
  if (m.starts("cp.async.commit_group")) return commit_copies;
  if (m.starts("cp.async.wait_group")) return wait_for_copies;
  if (m.starts("cp.async.bulk.tensor.4d")) return copy_box;
  if (m.starts("cp.async.bulk.global")) return store_bulk<false>;
  if (m.starts("cp.reduce.async.bulk.global") && m.has("add") && m.has("f32")) return store_bulk<true>;
  if (m.starts("st.async")) return send;
  if (m.starts("mapa"))
    return lanewise<u32, u32>([](u32 address, u32 rank) { return address % (1 << SHARED_BITS) | rank << SHARED_BITS; });
  if (m.starts("tensormap.replace")) return replace_in_map;
  if (m.starts("cp.async.bulk.commit_group") || m.starts("cp.async.bulk.wait_group"))
    return [](Warp&, const Instruction&, u32) { return true; };
  if (!m.starts("ld") && !m.starts("st") && !m.starts("atom") && !m.starts("red")) return nullptr;
  if (m.has("global")) return access<GLOBAL>(m);
  if (m.has("shared")) return access<SHARED>(m);
  if (m.has("local")) return access<LOCAL>(m);
  return m.has("param") ? access<PARAMETER>(m) : nullptr;
}
