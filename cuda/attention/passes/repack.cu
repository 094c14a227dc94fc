// Copies a [B, H, T, D] array of any strides into one with another head dim, cutting it or padding it with zeros.

struct Sizes { SIZES_FIELDS };

KERNEL repack(Strided<const Element> source, Strided<Element> target, Sizes sizes) {
  const i64 count = sizes.batch * sizes.heads * sizes.tokens * sizes.dim;
  for (i64 n = i64(blockIdx.x) * blockDim.x + threadIdx.x; n < count; n += i64(gridDim.x) * blockDim.x) {
    const i64 d = n % sizes.dim, row = n / sizes.dim, token = row % sizes.tokens;
    const i64 head = row / sizes.tokens % sizes.heads, batch = row / sizes.tokens / sizes.heads;
    target.row(batch, head, token)[d] =
        d < sizes.source_dim ? source.row(batch, head, token)[d * source.strides[3]] : Element{};
  }
}
