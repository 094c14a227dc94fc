"""Our ops in PyTorch: `eager` launches at once, and `graphs` has the ops that transforms and tracers see."""
