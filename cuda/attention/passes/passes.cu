// The small passes around the main attention kernels. They share a module, so that a call compiles one fewer.
#include "attention/passes/delta.cuh"
#include "attention/passes/spans.cuh"
