"""The kernels on mma.sync, for GPUs from Ampere on."""
