"""The kernels for wide float32 heads, whose warps each own a panel of the columns."""
