"""The census: many ordinary cases, drawn from a seed out of real models' shapes, to find where we are slower."""

import math
import random
from dataclasses import replace
from typing import NamedTuple

from .attention import Attention
from .contest import BACKWARD, FORWARD
from .peers import CUDNN, EFFICIENT, FLASH, MATH

CASES = 300
_MOST_ELEMENTS = 2**27  # of q, and of k: several processes compile at once, each with its own arrays
_MOST_FLOPS = 2e12  # a few milliseconds
_MOST_SCORES = 2**28  # that PyTorch's unfused backend is given


class _Model(NamedTuple):
    name: str
    heads: int
    kv_heads: int
    dim: int
    longest: int  # sequence
    causal: bool = True
    window: int = 0
    bias: bool = False
    keys: int = 0  # of cross-attention


_MODELS = (
    _Model("GPT-2", 12, 12, 64, 1024),
    _Model("SmolLM2-135M", 9, 3, 64, 8192),
    _Model("TinyLlama", 32, 4, 64, 2048),
    _Model("Llama-3-8B", 32, 8, 128, 32768),
    _Model("Qwen2.5-0.5B", 14, 2, 64, 32768),
    _Model("Qwen2.5-7B", 28, 4, 128, 32768),
    _Model("Qwen3-0.6B", 16, 8, 128, 32768),
    _Model("Mistral-7B", 32, 8, 128, 16384, window=4096),
    _Model("Phi-2", 32, 32, 80, 2048),
    _Model("Phi-3-mini", 32, 32, 96, 4096),
    _Model("Gemma-2B", 8, 1, 256, 8192),
    _Model("Gemma-3-4B", 8, 4, 256, 16384, window=1024),
    _Model("Falcon-7B", 71, 1, 64, 2048),
    _Model("BERT", 12, 12, 64, 512, causal=False),
    _Model("MiniLM", 12, 12, 32, 512, causal=False),
    _Model("T5-base", 12, 12, 64, 1024, causal=False, bias=True),
    _Model("ViT-H", 16, 16, 80, 1370, causal=False),
    _Model("DiT-XL", 16, 16, 72, 4096, causal=False),
    _Model("FLUX", 24, 24, 128, 4608, causal=False),
    _Model("SD1.5", 8, 8, 40, 4096, causal=False),
    _Model("SDXL-text", 10, 10, 64, 4096, causal=False, keys=77),
    _Model("SD-VAE", 1, 1, 512, 16384, causal=False),
    _Model("Whisper-encoder", 12, 12, 64, 1500, causal=False),
    _Model("Whisper-cross", 12, 12, 64, 448, causal=False, keys=1500),
    _Model("Perceiver", 8, 8, 32, 512, causal=False, keys=50176),
)


def _size(draw: random.Random, most: int) -> int:
    """From 1 up, with as many draws in each octave. Half of them are powers of two, as users' sizes often are."""
    exponent = draw.uniform(0, math.log2(most))
    return min(round(2 ** (round(exponent) if draw.random() < 0.5 else exponent)), most)


def _case(draw: random.Random) -> Attention:
    model = draw.choice(_MODELS)
    phase = draw.choice(("training", "training", "prefill", "decoding")[: 4 if model.causal else 3])
    tokens = max(_size(draw, model.longest) for _ in range(2))  # long sequences are the commoner
    decodes = phase == "decoding"
    return Attention(
        _size(draw, 256),
        model.heads,
        1 if decodes else tokens,
        model.dim,
        causal=model.causal and not decodes,
        dtype=draw.choice(("bfloat16", "bfloat16", "bfloat16", "float16", "float32")),
        kv_heads=model.kv_heads,
        kv_len=model.keys or (min(tokens, model.window or tokens) if decodes else tokens),
        name=f"{model.name} {phase}",
        layout="bhtd" if decodes else "bthd",
        padded=(decodes or not model.causal) and not model.bias and draw.random() < 0.3,
        bias=model.bias,
        window=model.window if tokens > model.window and not decodes else 0,
        directions=(FORWARD, BACKWARD) if phase == "training" else (FORWARD,),
    )


def _is_affordable(case: Attention) -> bool:
    elements = case.batch * max(case.heads * case.q_len, case.kv_heads * case.kv_len) * case.dim
    return elements <= _MOST_ELEMENTS and case.flops() <= _MOST_FLOPS


def drawn(seed: int) -> list[Attention]:
    """`CASES` different cases. PyTorch's fused backends are the peers of all, and its unfused one where it has room."""
    draw, cases = random.Random(seed), dict[str, Attention]()
    while len(cases) < CASES:
        if _is_affordable(case := _case(draw)):
            has_room = case.batch * case.heads * case.q_len * case.kv_len <= _MOST_SCORES
            cases[str(case)] = replace(case, cuda_peers=(CUDNN, FLASH, EFFICIENT, MATH)[: 3 + has_room])
    return list(cases.values())
