"""Sparse masks: from a function, an array or chosen blocks to the table of blocks and the bits that kernels read."""
