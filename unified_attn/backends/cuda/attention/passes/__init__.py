"""The small kernels that a family puts around its main one."""
