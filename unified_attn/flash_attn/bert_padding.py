"""Between padded `[B, T, ...]` batches and packed `[total, ...]` tokens. Unpadding waits for the GPU."""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen rows, and the input for a residual connection."""
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, with `values` at `indices` and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros as padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Either mask's tokens, their flat indices, `cu_seqlens`, the longest length, and `attention_mask`'s lengths."""
    taken = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *_packed(hidden_states, taken, taken.sum(-1)), attention_mask.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows that hold several sequences end to end. A row of the mask lists their lengths, then zeros."""
    lengths = attention_mask_in_length
    taken = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _packed(hidden_states, taken, lengths[lengths != 0])


def _packed(hidden_states: Tensor, taken: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if taken.shape != hidden_states.shape[:2]:
        shape = tuple(hidden_states.shape[:2])
        raise ValueError(f"the mask must have the first two axes of hidden_states, {shape}, got {tuple(taken.shape)}")
    (indices,) = taken.flatten().nonzero(as_tuple=True)
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
