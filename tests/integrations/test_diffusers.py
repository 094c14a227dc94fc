"""diffusers' models under `ua.patch()`, and on the attention backend "unified_attn"."""

import pytest

import unified_attn as ua

from .tensors import assert_close, randn, torch

diffusers = pytest.importorskip("diffusers")


def unet():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4, cross_attention_dim=8, **blocks
    )
    image, text = randn((1, 4, 8, 8), (1, 5, 8))
    return model, lambda: model(image, 3, text).sample


def vae():
    model = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    return model, lambda: model(*randn((1, 3, 8, 8))).sample


def flux():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8), **sizes
    )
    image, text, pooled, image_ids, text_ids = randn((1, 9, 4), (1, 5, 8), (1, 8), (9, 3), (5, 3), grad=False)
    return model, lambda: model(image, text, pooled, torch.ones(1), image_ids, text_ids).sample


@pytest.mark.parametrize(("build", "calls"), [(unet, 8), (vae, 2), (flux, 2)])
def test_a_model_under_the_patch(build, calls, monkeypatch):
    monkeypatch.setenv("UNIFIED_ATTN_BACKEND", "cpu")
    torch.manual_seed(0)
    _, run = build()
    expected = run()
    with ua.patch() as report:
        assert_close(run(), expected)
    assert (report.served, report.left) == (calls, 0)


def test_the_backend(monkeypatch):
    """It is asked for by name, so it serves tensors on the CPU too. The patch only counts."""
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    monkeypatch.delenv("UNIFIED_ATTN_BACKEND", raising=False)
    torch.manual_seed(0)
    (model, run), qkv = flux(), randn((2, 3, 2, 8), (2, 5, 2, 8), (2, 5, 2, 8))
    padding = torch.arange(5) < torch.tensor([[5], [2]])
    expected = run(), dispatch_attention_fn(*qkv, padding, scale=0.3)
    ua.diffusers.register()
    ua.diffusers.register()
    with ua.patch() as report, diffusers.attention_backend("native"):  # which restores the default afterwards
        model.set_attention_backend("unified_attn")
        out = run()
        with diffusers.attention_backend("unified_attn"):
            assert_close((out, dispatch_attention_fn(*qkv, padding, scale=0.3)), expected)
            with pytest.raises(ua.UnsupportedError, match="return_lse"):
                dispatch_attention_fn(*qkv, attention_kwargs={"return_lse": True})
    assert (report.served, report.left) == (3, 0)
