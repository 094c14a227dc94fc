// Dropout's random bits: a function of (seed, batch, head, query, key) that is the same on every backend.
// A weight's bits are the product of an odd number for its query and one for its key.
#pragma once

#include "core/kernel.h"

namespace ua {

struct DropoutBits {
  uint query_key, key_key;

  static UA_INLINE DropoutBits of(ulong seed, uint batch, uint head) {
    return {key_of(0x243f6a88u, seed, batch, head), key_of(0xb7e15162u, seed, batch, head)};
  }

  UA_INLINE uint at(uint query, uint key) const thread { return spread(query_key, query) * spread(key_key, key); }

 private:
  static UA_INLINE uint scramble(uint x) {
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
  }

  static UA_INLINE uint key_of(uint salt, ulong seed, uint batch, uint head) {
    return scramble(scramble(scramble(scramble(salt + uint(seed)) + uint(seed >> 32)) + batch) + head);
  }

  static UA_INLINE uint spread(uint key, uint n) {
    const uint x = key + n * 0x9e3779b9u;
    return (x ^ (x >> 15)) | 1u;
  }
};

}  // namespace ua
