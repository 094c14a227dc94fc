"""Launch plans for the kernels of `metal/attention/`."""
