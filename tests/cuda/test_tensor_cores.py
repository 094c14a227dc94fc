"""float32 attention on Ampere and Ada, whose tensor cores keep fewer bits than Hopper's. A model stands for the GPU."""

import numpy as np
import pytest

from tests.conformance.checks import FORWARD, GRADIENT, relative_error
from tests.conformance.inputs import FLOAT32, Shape
from tests.cuda import float32_model
from tests.cuda.attention_calls import plan
from tests.cuda.tensor_cores import AMPERE, HOPPER
from unified_attn import oracle

LONG, SHORT, DECODING = (2048, 2048), (64, 64), (8, 1024)  # queries and keys


@pytest.mark.parametrize(
    ("start", "terms", "on_ampere", "on_hopper"),
    [
        (1, [2**-24] * 2, 1 + 2**-23, 1 + 2**-23),
        (1, [2**-25] * 4, 1, 1 + 2**-23),
        (1, [2**-26] * 8, 1, 1),
        (1, [2**-24] * 3, 1 + 2**-23, 1 + 2**-23),
        (-1, [-(2**-24)] * 3, -1 - 2**-23, -1 - 2**-23),
        (1, [2**-24, *[0] * 7, 2**-24], 1, 1 + 2**-23),
    ],
    ids=["24-bits", "25-bits", "26-bits", "rounds-down", "towards-zero", "8-or-16-terms"],
)
def test_the_model_of_one_instruction(start, terms, on_ampere, on_hopper):
    left, right = np.zeros((1, 16), np.float16), np.full((1, 16), 2**-13, np.float16)
    left[0, : len(terms)] = np.multiply(terms, 2**13)
    sums = [cores.multiply_add(np.full((1, 1), start, np.float32), left, right).item() for cores in (AMPERE, HOPPER)]
    assert sums == [on_ampere, on_hopper]


def products(cores, arch, shape, backward):
    launch, kernels = plan(arch, shape, backward, "float32")
    if launch.kernel.startswith(("decode", "short", "panels 3xtf32")):
        return float32_model.Tf32Triples(cores)
    assert launch.kernel.startswith("mma-split")
    constants = next(dict(kernel.module.constants) for kernel in kernels if kernel.name.startswith("mma_"))
    return float32_model.Float16Pairs(cores, constants["BLOCK_Q"], constants["BLOCK_KV"])


def errors(cores, arch, tokens, head_dim, values=lambda v: v):
    """Of the output, and the largest of the gradients'. Longer sequences only add float32 sums of more tiles."""
    shape = Shape(1, 1, 1, *tokens, head_dim)
    q, k, v, dout = shape._replace(queries=64, keys=min(shape.keys, 256)).arrays(FLOAT32)
    arrays = dout, q, k, values(v)
    exact = oracle.attention(*arrays[1:], return_lse=True)
    exact_gradients = oracle.attention_backward(*arrays, *exact)
    arrays = [x[0, 0] for x in arrays]
    out, lse = float32_model.forward(products(cores, arch, shape, False), *arrays[1:])
    gradients = float32_model.backward(products(cores, arch, shape, True), *arrays, out, lse)
    worst = max(relative_error(x, y[0, 0]) for x, y in zip(gradients, exact_gradients[:3], strict=True))
    return relative_error(out, exact[0][0, 0]), worst


@pytest.mark.parametrize("values", [lambda v: v, lambda v: v + 3], ids=["normal", "one-sign"])
@pytest.mark.parametrize("head_dim", [16, 32, 64, 96, 128, 256])
@pytest.mark.parametrize("tokens", [LONG, SHORT, DECODING], ids=["long", "short", "decoding"])
@pytest.mark.parametrize("arch", [80, 86, 89])
def test_float32_is_within_its_tolerances(arch, tokens, head_dim, values):
    forward, backward = errors(AMPERE, arch, tokens, head_dim, values)
    assert forward < FORWARD[FLOAT32]
    assert backward < GRADIENT[FLOAT32]


def test_with_hoppers_parameters_the_model_comes_near_what_an_h100_gives():
    forward, backward = errors(HOPPER, 86, LONG, 128)
    assert forward == pytest.approx(2.4e-7, rel=0.2)
    assert backward == pytest.approx(4.6e-7, rel=0.2)
