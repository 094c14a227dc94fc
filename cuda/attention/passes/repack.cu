// Copies a four-axis array of any strides into a dense one with another last axis, cutting it or padding it with zeros.
// A thread fills one vector of the copy.

struct Sizes { SIZES_FIELDS };

KERNEL __launch_bounds__(THREADS) repack(Strided<const Element> source, Element* target, Sizes sizes) {
  constexpr int WIDTH = Vector<Element>::SIZE;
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
