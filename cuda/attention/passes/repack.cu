// Copies a four-axis array of any strides into a dense one with another last axis, cutting it or padding it with zeros.
// A thread fills one vector of the copy.
#include "core/divisor.cuh"
#include "core/threads.cuh"

constexpr int WIDTH = Vector<Element>::SIZE;

struct Sizes { SIZES_FIELDS };

KERNEL __launch_bounds__(THREADS) repack(Strided<const Element> source, Element* target, Sizes sizes) {
  const i64 first = (i64(blockIdx.x) * THREADS + threadIdx.x) * WIDTH;
  const i64 left = sizes.outer * sizes.middle * sizes.inner * sizes.dim - first;
  if (left <= 0) return;
  const i64 row = first / sizes.dim, plane = row / sizes.inner, outer = plane / sizes.middle;
  int d = first - row * sizes.dim, inner = row - plane * sizes.inner, middle = plane - outer * sizes.middle;
  const Element* from = source.row(outer, middle, inner);

  Vector<Element> vector;
  UNROLL for (int e = 0; e < WIDTH; ++e) {
    vector.at[e] = e < left && d < sizes.source_dim ? from[d * source.strides[3]] : Element{};
    if (++d < sizes.dim) continue;
    d = 0, from += source.strides[2];
    if (++inner < sizes.inner) continue;
    inner = 0, from += source.strides[1] - sizes.inner * source.strides[2];
    if (++middle < sizes.middle) continue;
    middle = 0, from += source.strides[0] - sizes.middle * source.strides[1];
  }
  if (left >= WIDTH) return vector.store(target + first);
  UNROLL for (int e = 0; e < WIDTH; ++e)
    if (e < left) target[first + e] = vector.at[e];
}

// The usual case, in far fewer instructions: the source's rows are contiguous, and the copy's are whole vectors.
KERNEL __launch_bounds__(THREADS) pad_rows(Strided<const Element> source, Element* target, u32 vectors, int source_dim,
                                           Divisor row_vectors, Divisor inner, Divisor middle) {
  let_next_grid_start();
  const u32 index = blockIdx.x * THREADS + threadIdx.x, row = row_vectors.quotient(index), plane = inner.quotient(row);
  if (index >= vectors) return;
  const int d = WIDTH * row_vectors.remainder(index);
  const Element* from = source.row(middle.quotient(plane), middle.remainder(plane), inner.remainder(row)) + d;
  Vector<Element> vector;
  if (sizeof(Element) == 2 && source_dim % 2 == 0 && reinterpret_cast<u64>(from) % 4 == 0) {
    Vector<u32> pairs;
    UNROLL for (int n = 0; n < 4; ++n) pairs.at[n] = d + 2 * n < source_dim ? reinterpret_cast<const u32*>(from)[n] : 0;
    vector = __builtin_bit_cast(Vector<Element>, pairs);
  } else {
    UNROLL for (int e = 0; e < WIDTH; ++e) vector.at[e] = d + e < source_dim ? from[e] : Element{};
  }
  vector.store(target + i64(index) * WIDTH);
}
