"""A sequence dealt out like cards: token t of the whole is token t // n of rank t % n."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def stripe_lengths(lengths: list[int]) -> list[int]:
    return [len(range(rank, sum(lengths), len(lengths))) for rank in range(len(lengths))]


def striped_window(window: tuple[int | None, int | None], lead: int, ranks: int) -> dict[str, Any] | None:
    """A window on the whole sequence, as `attention`'s options for two stripes. None if it hides every key.

    Query i lies `lead + ranks * (i - j)` tokens after key j.
    """
    left, right = window
    first = None if left is None else -((left - lead) // ranks)  # of the visible j - i
    last = None if right is None else (right + lead) // ranks
    if last is None:
        return {} if first is None else {"q_offset": first, "window": (0, None)}
    if first is None:
        return {"q_offset": last, "causal": True}
    return {"q_offset": last, "window": (last - first, 0)} if first <= last else None


class Restripe(torch.autograd.Function):
    """Exchanges `[..., T, H, D]` runs of the given `lengths` for stripes, or stripes for runs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, lengths: list[int], group: Any, to_stripes: bool) -> Tensor:
        ctx.inverse = lengths, group, not to_stripes
        rank, size = dist.get_rank(group), len(lengths)

        def dealt(run: int, stripe: int) -> range:
            """The tokens of a run that belong to a stripe."""
            return range((stripe - sum(lengths[:run])) % size, lengths[run], size)

        hands = [dealt(rank, stripe) for stripe in range(size)]
        order = torch.cat([torch.arange(len(hand), device=x.device) * size + hand.start for hand in hands])
        of_run, of_stripe = [len(hand) for hand in hands], [len(dealt(run, rank)) for run in range(size)]
        x = x.movedim(-3, 0)
        sent, outgoing, incoming = (x[order], of_run, of_stripe) if to_stripes else (x, of_stripe, of_run)
        received = x.new_empty(sum(incoming), *x.shape[1:])
        dist.all_to_all_single(received, sent.contiguous(), incoming, outgoing, group)
        return (received if to_stripes else received[order.argsort()]).movedim(0, -3).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return Restripe.apply(gradient, *ctx.inverse), None, None, None
