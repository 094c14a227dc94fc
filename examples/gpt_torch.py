"""A character-level GPT in PyTorch, trained on Python's own manual. It needs torch and tqdm.

python examples/gpt_torch.py
torchrun --nproc-per-node 2 examples/gpt_torch.py
"""

import argparse
import os
import pydoc_data.topics
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import trange

import unified_attn as ua

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
TEXT = torch.tensor(list("".join(pydoc_data.topics.topics.values()).encode()))
ON_A_GPU = {"steps": 500, "batch": 8, "context": 256, "layers": 6, "width": 384, "heads": 6}
ON_A_CPU = {"steps": 300, "batch": 8, "context": 64, "layers": 2, "width": 128, "heads": 2}


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All that this model asks of unified_attn. The tensors are `[B, T, H, D]` views, and none is copied."""
    q, k = ua.rope(q, layout="bthd"), ua.rope(k, layout="bthd")
    return ua.attention(q, k, v, layout="bthd", causal=True)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, attend: Attend) -> None:
        super().__init__()
        self.heads, self.attend = heads, attend
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.out(self.attend(q, k, v).flatten(2))
        return x + self.mlp(x)


def gpt(layers: int = 6, width: int = 384, heads: int = 6, attend: Attend = attend) -> nn.Module:
    blocks = [Block(width, heads, attend) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(256, width), *blocks, nn.LayerNorm(width), nn.Linear(width, 256))


def sample(batch: int, context: int) -> Tensor:
    return TEXT.unfold(0, context + 1, 1)[torch.randint(len(TEXT) - context, (batch,))]


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ON_A_GPU:
        parser.add_argument(f"--{name}", type=int, help="the default suits the device")
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(check_available=True) or "cpu")
    parser.set_defaults(**ON_A_CPU if str(parser.parse_args().device) == "cpu" else ON_A_GPU)
    arguments = parser.parse_args()

    device, rank = torch.device(arguments.device), int(os.environ.get("RANK", 0))
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.manual_seed(rank)
    model = gpt(arguments.layers, arguments.width, arguments.heads).to(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    losses = []
    for _ in (progress := trange(arguments.steps, disable=rank > 0)):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = loss_of(model, sample(arguments.batch, arguments.context).to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        progress.set_postfix(loss=losses[-1], refresh=False)
    if rank == 0:
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
