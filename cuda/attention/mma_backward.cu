// The gradients of attention on mma.sync.
#include "attention/mma_tiles.cuh"

#include "attention/mma_backward.cuh"
