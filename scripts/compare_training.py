"""Whole training steps on our ops beside the same models on PyTorch's: time, loss curves and repeatability.

    python -m scripts.compare_training results/

It needs a CUDA GPU, torch, tqdm and matplotlib, and writes training.json and training.png. All runs of a model start
from the same weights and see the same batches. They take turns step by step, in eager mode, and the median step
counts. "bfloat16" is autocast; "float32" has TF32 off, as PyTorch has by default.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

import unified_attn as ua
from examples import gpt_torch

WARM_UP = 5  # steps that compile kernels and fill the allocator are not timed


class Case(NamedTuple):
    name: str
    models: dict[str, Callable[[], nn.Module]]  # by run; each model maps a batch to its loss
    batch: Callable[[], Tensor]
    dtype: torch.dtype


@functools.cache
def turns(tokens: int, dim: int, device: torch.device) -> Tensor:
    angles = torch.outer(torch.arange(tokens).double(), 1e4 ** (-torch.arange(0, dim, 2).double() / dim))
    return torch.polar(torch.ones_like(angles), angles)[:, None].to(device, torch.complex64)


def pytorch_rope(x: Tensor) -> Tensor:
    """One complex product with a cached table: the fewest passes that eager PyTorch allows."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns(x.shape[1], x.shape[-1], x.device)).flatten(-2).to(x.dtype)


def heads_first(sdpa: Callable[..., Tensor], *qkv: Tensor, is_causal: bool = False) -> Tensor:
    return sdpa(*(x.transpose(1, 2) for x in qkv), is_causal=is_causal).transpose(1, 2)


class Gpt(nn.Module):
    """The example's model: 6 layers, 6 heads of 64."""

    def __init__(self, sdpa: Callable[..., Tensor] | None) -> None:
        super().__init__()

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return heads_first(sdpa, pytorch_rope(q), pytorch_rope(k), v, is_causal=True)

        self.gpt = gpt_torch.gpt(attend=attend if sdpa else gpt_torch.attend)

    def forward(self, tokens: Tensor) -> Tensor:
        return gpt_torch.loss_of(self.gpt, tokens)


class Tabular(nn.Module):
    """A token for each cell of a row, and 3 of the example's blocks with 8 heads of 16: it predicts a row's label."""

    def __init__(self, sdpa: Callable[..., Tensor], mse: Callable[..., Tensor], columns: int = 32) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.randn(columns, 128)) for _ in range(2))
        self.blocks = nn.Sequential(*[gpt_torch.Block(128, 8, functools.partial(heads_first, sdpa)) for _ in range(3)])
        self.head, self.mse = nn.Linear(128, 1), mse

    def forward(self, rows: Tensor) -> Tensor:
        labels = rows[:, :1] * rows[:, 1:2] + rows[:, 2:].sum(1, keepdim=True) / 4
        cells = self.blocks(torch.addcmul(self.bias, rows[..., None], self.weight))
        return self.mse(self.head(cells.mean(1)), labels)


def cases(batch: int, context: int, rows: int) -> list[Case]:
    theirs, ours = functional.scaled_dot_product_attention, ua.torch.scaled_dot_product_attention
    gpts = {"pytorch": lambda: Gpt(theirs), "ours": lambda: Gpt(None), "our attention only": lambda: Gpt(ours)}
    tabulars = {"pytorch": lambda: Tabular(theirs, functional.mse_loss), "ours": lambda: Tabular(ours, ua.mse_loss)}

    def gpt(batch: int, dtype: torch.dtype) -> Case:
        return Case(f"GPT, {batch} × {context} tokens", gpts, lambda: gpt_torch.sample(batch, context), dtype)

    def tabular(dtype: torch.dtype) -> Case:
        return Case(f"tabular, {rows} rows of 32 cells", tabulars, lambda: torch.randn(rows, 32), dtype)

    # In bfloat16 the smaller batch is short enough for host time to decide; the larger one compares kernels.
    half, single = torch.bfloat16, torch.float32
    return [gpt(batch, half), gpt(4 * batch, half), gpt(batch, single), tabular(half), tabular(single)]


class Run:
    def __init__(self, model: Callable[[], nn.Module], device: str, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        self.model, self.device, self.dtype = model().to(device), device, dtype
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, batch: Tensor) -> None:
        start = time.perf_counter()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            loss = self.model(batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())  # waits for the GPU
        self.seconds.append(time.perf_counter() - start)


def repeatability(case: Case, name: str, device: str, strict: bool = False) -> dict[str, Any]:
    """Two short runs from one seed. `strict` asks the rest of the model, which is PyTorch's, to be deterministic."""
    runs = [Run(case.models[name], device, case.dtype) for _ in range(2)]
    pairs = list(zip(runs[0].model.named_parameters(), runs[1].model.parameters(), strict=True))
    differing: list[list[str]] = []
    torch.use_deterministic_algorithms(strict, warn_only=True)
    for _ in range(3):
        batch = case.batch().to(device)
        for run in runs:
            run.step(batch)
        differing.append([label for (label, x), y in pairs if not torch.equal(x.grad, y.grad)])
    torch.use_deterministic_algorithms(False)
    first = next(filter(None, differing), [])
    return {"same_bits": not first, "first_gradients_to_differ": first if len(first) < 4 else len(first)}


def compare(case: Case, device: str, steps: int) -> dict[str, Any]:
    runs = {name: Run(model, device, case.dtype) for name, model in case.models.items()}
    title = f"{case.name}, {str(case.dtype).removeprefix('torch.')}"
    for _ in tqdm(range(steps), title, disable=None):
        batch = case.batch().to(device)
        for run in runs.values():
            run.step(batch)

    step_ms = {name: 1e3 * statistics.median(run.seconds[WARM_UP:]) for name, run in runs.items()}
    pairs = zip(runs["ours"].losses, runs["pytorch"].losses, strict=True)
    summary = {
        "case": title,
        "step_ms": step_ms,
        "speedup": {name: step_ms["pytorch"] / ms for name, ms in step_ms.items() if name != "pytorch"},
        "largest_relative_loss_gap": max(abs(ours / theirs - 1) for ours, theirs in pairs),
        "twice": {
            "pytorch": repeatability(case, "pytorch", device),
            "ours": repeatability(case, "ours", device),
            "ours, in PyTorch's deterministic mode": repeatability(case, "ours", device, strict=True),
        },
    }
    print(json.dumps(summary, ensure_ascii=False), flush=True)
    return {**summary, "losses": {name: run.losses for name, run in runs.items()}}


def plot(results: list[dict[str, Any]], hardware: str, path: Path) -> None:
    figure = Figure((13, 7), layout="constrained")
    figure.suptitle(f"Training loss on {hardware}")
    for index, result in enumerate(results, 1):
        axes = figure.add_subplot(2, 3, index)
        for name, style in (("pytorch", {"linewidth": 4, "color": "0.75"}), ("ours", {"linewidth": 1.2})):
            axes.plot(result["losses"][name], label=f"{name}: {result['step_ms'][name]:.1f} ms a step", **style)
        axes.set(title=result["case"], xlabel="step", ylabel="loss")
        axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    for name, default in {"steps": 25, "batch": 8, "context": 2048, "rows": 4096}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if arguments.steps <= WARM_UP:
        parser.error(f"--steps must be more than the {WARM_UP} of the warm-up")

    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else "the CPU"
    results = [
        compare(case, arguments.device, arguments.steps)
        for case in cases(arguments.batch, arguments.context, arguments.rows)
    ]
    arguments.folder.mkdir(parents=True, exist_ok=True)
    report = {"hardware": hardware, "torch": torch.__version__, "results": results}
    (arguments.folder / "training.json").write_text(json.dumps(report, indent=1))
    plot(results, hardware, arguments.folder / "training.png")


if __name__ == "__main__":
    main()
