"""The programs of `compare_patched.py`. None of them names us.

Each builds its model on the device, and returns its steps by name. A step is told whether it is patched, which
only the one for flash-attn needs to know, and returns groups of tensors to compare.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

Step = Callable[[bool], list[list[Tensor]]]


def inference(model: nn.Module, run: Callable[[bool], Tensor]) -> Step:
    @torch.no_grad()
    def step(is_patched: bool) -> list[list[Tensor]]:
        if model.training:
            model.eval()
        return [[run(is_patched)]]

    return step


def training(model: nn.Module, run: Callable[[bool], Tensor], target: Tensor) -> Step:
    """A forward pass under autocast, and the backward pass."""
    weights = list(model.parameters())

    def step(is_patched: bool) -> list[list[Tensor]]:
        if not model.training:
            model.train()
        with torch.autocast(target.device.type, torch.bfloat16):
            out = run(is_patched)
        return [[out.detach()], list(torch.autograd.grad(nn.functional.mse_loss(out.float(), target), weights))]

    return step


@contextlib.contextmanager
def in_bfloat16() -> Iterator[None]:
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def vit(device: torch.device, is_tiny: bool) -> dict[str, Step]:
    import timm

    batch, side, depth = (2, 32, 1) if is_tiny else (128, 224, 12)
    with device:
        trained, served = (timm.create_model("vit_base_patch16_224", img_size=side, depth=depth) for _ in range(2))
        images, target = torch.randn(batch, 3, side, side), torch.randn(batch, 1000)
    served, halves = served.bfloat16(), images.bfloat16()
    name = f"timm ViT-B/16, {batch} images"
    return {
        f"{name}, training": training(trained, lambda _: trained(images), target),
        f"{name}, inference": inference(served, lambda _: served(halves)),
    }


def unet(device: torch.device, is_tiny: bool) -> dict[str, Step]:
    from diffusers import UNet2DConditionModel

    heads, side, depths = ((1, 1, 2), 8, (1, 1, 1)) if is_tiny else ((5, 10, 20), 128, (1, 2, 10))
    with device, in_bfloat16():
        model = UNet2DConditionModel(
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            block_out_channels=tuple(64 * count for count in heads),
            attention_head_dim=heads,  # diffusers' name for the numbers of heads
            transformer_layers_per_block=depths,
            cross_attention_dim=2048,
            use_linear_projection=True,
        )
        latents, text, time = torch.randn(2, 4, side, side), torch.randn(2, 77, 2048), torch.tensor([500, 500])
    return {f"SDXL's UNet, 2 images of {8 * side}²": inference(model, lambda _: model(latents, time, text).sample)}


def vae(device: torch.device, is_tiny: bool) -> dict[str, Step]:
    from diffusers import AutoencoderKL

    channels, side = ((32, 32, 32, 32), 4) if is_tiny else ((128, 256, 512, 512), 128)
    with device, in_bfloat16():
        model = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=channels,
            layers_per_block=2,
        )
        latents = torch.randn(1, 4, side, side)
    return {f"SDXL's VAE, decoding {8 * side}²": inference(model, lambda _: model.decode(latents).sample)}


def flux(device: torch.device, is_tiny: bool) -> dict[str, Step]:
    from diffusers import FluxTransformer2DModel

    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1} if is_tiny else {}
    side, words = (4, 8) if is_tiny else (64, 512)
    places = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side)).to(device, torch.float32)
    with device, in_bfloat16():
        model = FluxTransformer2DModel(**sizes)
        inputs = {
            "hidden_states": torch.randn(1, side * side, 64),
            "encoder_hidden_states": torch.randn(1, words, 4096),
            "pooled_projections": torch.randn(1, 768),
            "timestep": torch.tensor([0.5]),
            "img_ids": places,
            "txt_ids": places.new_zeros(words, 3),
        }
    return {f"FLUX.1's transformer, an image of {16 * side}²": inference(model, lambda _: model(**inputs).sample)}


def encoder(device: torch.device, is_tiny: bool) -> dict[str, Step]:
    batch, tokens, width, depth = (2, 8, 64, 1) if is_tiny else (16, 1024, 768, 6)

    def build(dropout: float) -> nn.Module:
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout, batch_first=True)
        return nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)

    with device:
        x, target = torch.randn(2, batch, tokens, width)
        plain, dropping, half, halves = build(0.0), build(0.1), build(0.0).bfloat16(), x.bfloat16()
    name = f"nn.TransformerEncoder, {depth} layers of {width}, {batch} × {tokens} tokens"
    return {
        f"{name}, training": training(plain, lambda _: plain(x), target),
        f"{name}, training with dropout": training(dropping, lambda _: dropping(x), target),
        f"{name}, inference": inference(half, lambda _: half(halves)),
        f"{name}, inference in float32": inference(plain, lambda _: plain(x)),
    }


class FlashBlock(nn.Module):
    """A GPT's block, written for flash-attn. Without the patch there is no such package, and it uses SDPA."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Unflatten(-1, (3, -1, 128)))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, has_flash_attn: bool) -> Tensor:
        qkv = self.qkv(x)
        if has_flash_attn:
            from flash_attn import flash_attn_qkvpacked_func

            mixed = flash_attn_qkvpacked_func(qkv, causal=True)
        else:
            heads = (part.transpose(1, 2) for part in qkv.unbind(2))
            mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)
        x = x + self.out(mixed.flatten(2))
        return x + self.mlp(x)


def flash(device: torch.device, is_tiny: bool) -> dict[str, Step]:
    batch, tokens, width, depth = (2, 8, 128, 1) if is_tiny else (4, 4096, 1024, 6)
    with device:
        blocks = nn.ModuleList(FlashBlock(width) for _ in range(depth))
        inputs, target = torch.randn(2, batch, tokens, width)

    def run(is_patched: bool) -> Tensor:
        x = inputs
        for block in blocks:
            x = block(x, is_patched)
        return x

    name = f"a GPT for flash-attn, {depth} layers of {width}, {batch} × {tokens} tokens, training"
    return {name: training(blocks, run, target)}
