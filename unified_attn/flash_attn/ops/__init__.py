"""The part of `flash_attn.ops` that transformers 4 imports wherever flash-attn is installed."""
