"""The kernels for few queries, as in decoding, and for short sequences."""
