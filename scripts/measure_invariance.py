"""Whether a pretrained model's attention gives the same bits in sampling as in training, and what that costs.

python -m scripts.measure_invariance [--model distilbert/distilgpt2] [--device cuda] [--dtype bfloat16]
"""

import argparse
import functools
import timeit
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import unified_attn as ua

PAGE, CHUNK, TOKENS = 16, 50, 320
TEXT = " ".join(f"On day {n} the model was sampled from {n * n % 97} times, and then trained." for n in range(40))


def inputs_of_layers(name: str, device: str, dtype: torch.dtype) -> list[tuple[Tensor, ...]]:
    """Each layer's q, k and v, as `[T, H, D]`."""
    seen = []

    def recording(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any) -> tuple[Tensor, None]:
        seen.append(tuple(x[0].transpose(0, 1).contiguous() for x in (q, k, v)))
        return ua.attention(q, k, v, causal=True, scale=kwargs.get("scaling")).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("recording", recording)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="recording").to(device, dtype)
    with torch.no_grad():
        model(
            transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :TOKENS].to(device)
        )
    return seen


def rows_that_differ(q: Tensor, k: Tensor, v: Tensor, invariant: bool) -> dict[str, int]:
    """From those of a training step on the whole sequence."""
    attend = functools.partial(ua.attention, layout="bthd", causal=True, invariant=invariant)
    trained = attend(q.clone().requires_grad_(), k, v).detach()
    order = torch.randperm(TOKENS // PAGE, device=q.device)
    pages, table = [x.unflatten(0, (-1, PAGE))[order] for x in (k, v)], order.argsort()
    sums = [0, 33, 33 + TOKENS]
    packed = ua.varlen_attention(
        *[torch.cat([x[-33:], x]) for x in (q, k, v)], sums, sums, causal=True, invariant=invariant
    )
    lengths = torch.arange(1, TOKENS + 1, device=q.device)
    ways = {
        "decoded": torch.cat([attend(q[t : t + 1], k[: t + 1], v[: t + 1]) for t in range(TOKENS)]),
        "in chunks": torch.cat(
            [attend(q[t : t + CHUNK], k[: t + CHUNK], v[: t + CHUNK]) for t in range(0, TOKENS, CHUNK)]
        ),
        "paged, in a batch": attend(q[:, None], *pages, block_table=table.expand(TOKENS, -1), kv_lengths=lengths)[:, 0],
        "packed": packed[33:],
    }
    return {way: int((out != trained).any(-1).sum()) for way, out in ways.items()}


def milliseconds(call: Callable[[], Tensor]) -> float:
    return 1e3 * min(timeit.repeat(lambda: call().flatten()[0].item(), number=1, repeat=9))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    args = parser.parse_args()
    layers = inputs_of_layers(args.model, args.device, getattr(torch, args.dtype))
    print(f"Rows that differ from training's, of {sum(q.shape[0] * q.shape[1] for q, _, _ in layers):,}:")
    for invariant in (False, True):
        counts = [rows_that_differ(*layer, invariant) for layer in layers]
        print(f"  {invariant=}:", {way: sum(count[way] for count in counts) for way in counts[0]})

    print("Milliseconds without and with invariant, on the last layer's arrays, repeated:")
    for queries, keys in [(1, 128), (1, 4096), (1024, 1024)]:
        q, k, v = (x.repeat(-(-keys // TOKENS), 1, 1)[:keys] for x in layers[-1])
        call = functools.partial(ua.attention, q[-queries:], k, v, layout="bthd", causal=True)
        times = [milliseconds(functools.partial(call, invariant=invariant)) for invariant in (False, True)]
        print(f"  {queries} queries, {keys} keys: {times[0]:.2f}, {times[1]:.2f}")


if __name__ == "__main__":
    main()
