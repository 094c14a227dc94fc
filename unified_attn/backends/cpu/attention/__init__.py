"""Attention a tile of scores at a time, so that memory is linear in the sequence length."""
