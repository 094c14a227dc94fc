"""The kernels on Hopper's TMA and wgmma."""
