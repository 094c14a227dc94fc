// The gradients of attention on mma.sync.
#include "attention/sm80/tiles.cuh"

#include "attention/sm80/backward.cuh"
