"""A force field: the model gives an energy, and the loss is on its gradient. So each step takes a second derivative.

python examples/forces.py
"""

import argparse

import torch
from torch import Tensor, nn
from tqdm import trange

import unified_attn as ua


class Energy(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed, self.qkv = nn.Linear(3, width), nn.Linear(width, 3 * width)
        self.out = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, 1))

    def forward(self, positions: Tensor) -> Tensor:
        x = self.embed(positions)
        return self.out(x + ua.attention(*self.qkv(x).chunk(3, -1), num_heads=2)).sum()


def true_forces(positions: Tensor) -> Tensor:
    """Springs between all particles, which only attention can see."""
    return positions.mean(1, keepdim=True) - positions


def loss_of(model: nn.Module, positions: Tensor) -> Tensor:
    positions = positions + torch.randn_like(positions[:, :1])  # each cloud lies somewhere else
    (slope,) = torch.autograd.grad(model(positions.requires_grad_()), positions, create_graph=True)
    return ua.mse_loss(-slope, true_forces(positions.detach()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"steps": 1000, "batch": 64, "particles": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default=torch.accelerator.current_accelerator(check_available=True) or "cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Energy().to(arguments.device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in (progress := trange(arguments.steps)):
        loss = loss_of(model, torch.randn(arguments.batch, arguments.particles, 3, device=arguments.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        progress.set_postfix(loss=losses[-1], refresh=False)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
