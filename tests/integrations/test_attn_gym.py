"""Every mask and score function of the `attn-gym` package, through `ua.torch.flex_attention`, against the formula."""

import importlib

import pytest

import unified_attn as ua
from tests.conformance import targets

from .tensors import assert_close, randn, torch, with_gradients
from .test_flex_attention import flex, formula

pytest.importorskip("attn_gym")

LENGTH, HEADS = 256, 2


def gym(name):
    module, _, function = name.rpartition(".")
    return getattr(importlib.import_module(f"attn_gym.{module}"), function)


def causal(b, h, i, j):
    return i >= j


def mask_arguments(device):
    def tensor(values):
        return torch.tensor(values, device=device)

    offsets, tree = tensor([0, 70, 71, 200, LENGTH]), [-1, *((node - 1) // 2 for node in range(1, LENGTH))]
    return {
        "batchify.batchify_mask_mod": (causal, 100),
        "block_diffusion.generate_block_diffusion_mask": (LENGTH // 2, 8),
        "dilated_sliding_window.generate_dilated_sliding_window": (40, 3),
        "document_mask.generate_doc_mask_mod": (causal, offsets),
        "document_mask.generate_packed_causal_doc_mask_mod": (offsets,),
        "flamingo.generate_vision_cross_attention_mask_mod": (tensor([[5, 90], [80, 250]]), LENGTH // 2),
        "global_sliding_window.generate_global_sliding_window": (20, torch.arange(LENGTH, device=device) % 200 == 3),
        "jetspec.generate_jetspec_training_mask_mod": (30, 16),
        "jetspec.generate_jetspec_tree_causal_mask_mod": (
            9,
            gym("masks.jetspec.build_tree_ancestor_matrix")(tree, device),
        ),
        "natten.generate_morton_natten": (16, 16, 5, 5),
        "natten.generate_natten": (16, 16, 5, 5),
        "natten.generate_tiled_natten": (16, 16, 5, 5, 8, 4),
        "prefix_lm.generate_prefix_lm_mask": (70,),
        "shared_prefix.generate_shared_prefix_mask_mod": (offsets, tensor([0, 0, 2, 0])),
        "sliding_window.generate_sliding_window": (50,),
        "sta.generate_sta_mask_mod_2d": ((12, 20), (12, 12), (4, 4), 10),
        "sta.generate_sta_mask_mod_3d": ((6, 4, 10), (2, 4, 6), (2, 2, 2), 10),
        "svg.generate_spatial_head_mask_mod": (16, 6, 40, 2, True, 16),
        "svg.generate_temporal_head_mask_mod": (16, 6, 40, 2),
        "vsa.generate_vsa_padding_mask_mod": (tensor([64, 3, 40, 64]), 64),
    }


@pytest.fixture(params=["cpu", "cuda", "metal"])
def device(request, monkeypatch):
    with targets.opened(f"{request.param}-torch") as target:
        monkeypatch.setenv("UNIFIED_ATTN_BACKEND", target.backend)
        yield target.library.device


def check(device, score_mod=None, block_mask=None, visible=True, tables=()):
    qkv = randn(*[(1, HEADS, LENGTH, 16)] * 3, device=device)
    actual = with_gradients(lambda *x: ua.torch.flex_attention(*x[:3], score_mod, block_mask), *qkv, *tables)
    assert_close(actual, with_gradients(lambda *x: formula(*x[:3], score_mod, visible), *qkv, *tables))


@pytest.mark.parametrize("name", mask_arguments("cpu"))
def test_masks(name, device):
    keep = gym(f"masks.{name}")(*mask_arguments(device)[name])
    mask = flex.create_block_mask(keep, None, None, LENGTH, LENGTH, device, BLOCK_SIZE=64)
    check(device, block_mask=mask, visible=flex.create_mask(keep, 1, 1, LENGTH, LENGTH, device))


def test_masks_that_are_made_from_lists_of_blocks(device):
    mask = gym("masks.causal.create_causal_block_mask_fast")(None, None, LENGTH, LENGTH, device)
    check(device, block_mask=mask, visible=gym("masks.causal.causal_mask"))
    chosen = torch.tensor([[0, 2], [3, 1], [1, 0], [2, 3]], device=device).expand(1, HEADS, 4, 2)
    for sizes in (None, torch.tensor([64, 3, 40, 64], device=device)):
        keep = gym("masks.vsa.generate_vsa_mask_mod")(chosen, 64, sizes)
        mask = gym("masks.vsa.create_vsa_block_mask")(chosen, 64, 4, sizes)
        check(device, block_mask=mask, visible=flex.create_mask(keep, 1, HEADS, LENGTH, LENGTH, device))


@pytest.mark.parametrize("name", ["activation", "alibi", "sandwich", "softcap"])
def test_score_functions(name, device):
    function, *args = {
        "activation": ("activation.generate_activation_score_mod",),
        "alibi": ("alibi.generate_alibi_bias", HEADS),
        "sandwich": ("sandwich.generate_sandwich_bias", HEADS, LENGTH, 16, device),
        "softcap": ("softcapping.generate_tanh_softcap", 2),
    }[name]
    check(device, gym(f"mods.{function}")(*args))


def test_learned_biases_of_a_graph(device):
    spatial, edges = randn((HEADS, 6), (HEADS, 3, 5), device=device)
    kinds = torch.randint(5, (1, LENGTH, LENGTH, 3), generator=torch.Generator().manual_seed(0)).to(device)
    check(device, gym("mods.graphormer.generate_graphormer_spatial_bias")(spatial, kinds[..., 0]), tables=[spatial])
    score_mod = gym("mods.graphormer.generate_graphormer_edge_bias")(edges, kinds, kinds[..., 1] % 4)
    check(device, score_mod, tables=[edges])


def test_what_needs_a_reduction_is_refused():
    (x,), chosen = randn((1, HEADS, LENGTH, 16)), torch.zeros(1, HEADS, 4, 2, dtype=torch.int32)
    with pytest.raises(TypeError, match="dot cannot be traced"):
        ua.torch.flex_attention(x, x, x, gym("mods.latent_attention.generate_mla_rope_score_mod")(x, x, HEADS))
    with pytest.raises(TypeError, match="unsqueeze cannot be traced"):  # on the way to `any`
        ua.block_mask(gym("masks.vsa.generate_vsa_mask_mod")(chosen, 64), LENGTH, LENGTH)
    with pytest.raises(TypeError, match="Function cannot be traced"):
        ua.torch.flex_attention(x, x, x, gym("mods.softcapping.generate_tanh_softcap")(2, approx=True))
