// Dropout's random bits: a function of (seed, batch, head, query, key) that is the same on every backend.
// A weight's bits are the product of an odd number for its query and one for its key, so they cost one multiplication
// whichever way a tile is turned.
#pragma once

struct DropoutBits {
  u32 query_key, key_key;

  static INLINE DropoutBits of(u64 seed, u32 batch, u32 head) {
    auto key = [&](u32 salt) { return mix(mix(mix(mix(salt + u32(seed)) + u32(seed >> 32)) + batch) + head); };
    return {key(0x243f6a88), key(0xb7e15162)};
  }

  INLINE u32 of_query(u32 query) const { return spread(query_key, query); }
  INLINE u32 of_key(u32 key) const { return spread(key_key, key); }
  INLINE u32 at(u32 query, u32 key) const { return of_query(query) * of_key(key); }

 private:
  static INLINE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
  }

  static INLINE u32 spread(u32 key, u32 n) {
    const u32 x = key + n * 0x9e3779b9;
    return (x ^ x >> 15) | 1;
  }
};
