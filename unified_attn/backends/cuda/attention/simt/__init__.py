"""The kernels that need no tensor cores."""
