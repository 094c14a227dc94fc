"""Named as in flash-attn. Nothing here uses Triton."""
