"""The benchmark's suites, by name."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from ...configs import PRESETS, AttentionConfig
from . import census
from .attention import Attention
from .caches import Cached
from .contest import BACKWARD, BOTH, FORWARD, Case
from .derivatives import SECOND, TANGENT, Derivatives
from .flex import LEARNED_TABLE, MASKS, TABLE, Flex, MaskBuilding
from .host import NewLength, OnMps, TrainingStep
from .latent import Latent
from .losses import CrossEntropy, LinearLoss
from .model_rope import ModelRope
from .peers import CUDNN, EFFICIENT, FLASH, FLASH_3, FLASH_3_REPEATABLE, FLEX, MATH, PYTORCH
from .sharing import Sharing
from .streaming import Mse, Rope, Softmax
from .training import QWEN3_06B, Qwen3Step
from .workload import HOLES

TIME, HOST_TIME, PEAK_MEMORY, FIRST_CALL = "time", "host time", "peak memory", "first call"

CENSUS = "census"


class Suite(NamedTuple):
    title: str
    cases: Sequence[Case]
    measure: str = TIME
    cuda_path: str | None = None  # a suite that has one is for CUDA alone. "" forces nothing
    compiles_slowly: bool = False  # as FlexAttention does, so it is started first


_BOTH_WAYS = (False, True)
_DTYPES = ("bfloat16", "float32")
_ELEMENTS = 2**27
_UNORDERED = (("deterministic", False),)
_MIXED_LENGTHS = (4096, 64, 1500, 333, 2900, 128, 777, 4000, 200, 1024, 3100, 90, 2048, 512, 3500, 640, 1900, 1870)
_CACHES: list[tuple[Any, ...]] = [(16,), (None, "fp8"), (None, "int8"), (None, "int4"), (None, None, True)]
_EQUAL_LENGTH = 3072  # the average token of the mixed batch is in a sequence of about 2800
_LAST_LAYERS = [LinearLoss(8192, 1024, 151936, "bfloat16", frozen) for frozen in _BOTH_WAYS]
_MODEL_ROPES = [
    *(ModelRope((8, 32, 4096, 128), *options) for options in product(_DTYPES, _BOTH_WAYS)),
    ModelRope((4, 16, 2048, 128), "bfloat16", True),  # the queries of the step below
]
_STEPS = [Qwen3Step("Qwen3-0.6B", QWEN3_06B, 4, 2048)]

_tuned = partial(Attention, variants=_UNORDERED, cuda_peers=(CUDNN, FLASH))
_model = partial(_tuned, directions=(FORWARD, BACKWARD, BOTH))
_option = partial(Attention, directions=(FORWARD, BACKWARD, BOTH), cuda_peers=(CUDNN, EFFICIENT, FLEX))
_short = partial(Attention, cuda_peers=(CUDNN, FLASH, EFFICIENT, MATH))
_float32 = partial(Attention, dtype="float32", cuda_peers=(EFFICIENT,))
_decode = partial(Attention, heads=32, kv_heads=8, dim=128, layout="bhtd", directions=(FORWARD,), memory_bound=True)

_GRID = [
    _tuned(16384 // tokens, 2048 // dim, tokens, dim, causal, cuda_peers=(CUDNN, FLASH, FLASH_3, FLASH_3_REPEATABLE))
    for dim, causal, tokens in product((64, 128, 256), _BOTH_WAYS, (1024, 4096, 16384))
]
_SWEPT = sorted([*(2**power for power in range(15)), 96, 192, 384])


def _swept(tokens: int, dim: int) -> Attention:
    """FlashAttention-2's backward pass pads each sequence to 128 tokens, and faults past 2^31 elements of that."""
    case = Attention(32768 // tokens, 8, tokens, dim)
    too_many = case.batch * case.heads * 128 * max(dim, 32) > 2**31
    return replace(case, cuda_peers=(CUDNN, EFFICIENT)) if too_many else case


SUITES = {
    "main": Suite("16,384 tokens a batch, hidden size 2048", _GRID),
    "models": Suite(
        "Models' shapes",
        [
            _model(16, 12, 1024, 64, True, name="GPT-2"),
            _model(4, 32, 4096, 128, True, kv_heads=8, name="Llama"),
            _model(8, 12, 1500, 64, dtype="float16", name="Whisper small"),
        ],
    ),
    "off-grid": Suite(
        "Sizes off the main grid",
        [
            _tuned(20, 16, 777, 128, True),
            _tuned(10, 32, 1500, 64),
            _tuned(5, 16, 3000, 128),
            _tuned(5, 32, 3000, 64, True),
            _tuned(4, 24, 4096, 80, True),
            _tuned(4, 24, 4096, 96),
            _tuned(4, 16, 4096, 128, True, "float16"),
            _tuned(1, 16, 4096, 128, True),
            _tuned(4, 16, 4096, 128, layout="bhtd"),
        ],
    ),
    "options": Suite(
        "Masks, bias, dropout and windows",
        [
            _option(4, 16, 4096, 128, padded=True),
            _option(4, 16, 4096, 128, bias=True),
            _option(4, 16, 4096, 128, dropout=0.1, cuda_peers=(CUDNN, FLASH, EFFICIENT)),
            _option(2, 16, 8192, 128, True, window=1024),
        ],
        compiles_slowly=True,
    ),
    "masks": Suite(
        "Dense masks with holes, and additive ones",
        [
            *(Attention(4, 16, 4096, 128, holes=holes) for holes in HOLES),
            Attention(8, 12, 1023, 64, holes="scattered keys"),
            Attention(4, 16, 4096, 128, padded=True, additive=True),
            Attention(32, 12, 512, 64, padded=True, additive=True),
            Attention(4, 16, 2047, 64, holes="first keys and a window", additive=True),
        ],
    ),
    "sharing": Suite(
        "Beside a kernel that holds some SMs",
        [Sharing(Attention(4, 16, 4096, 128, causal, cuda_peers=(CUDNN,))) for causal in _BOTH_WAYS],
        cuda_path="",
    ),
    "flex": Suite(
        "Sparse masks and score functions",
        [Flex(pattern) for pattern in (*MASKS, TABLE, LEARNED_TABLE)],
        compiles_slowly=True,
    ),
    "mask-building": Suite("Building a mask, until the device is done", [*map(MaskBuilding, MASKS)], HOST_TIME),
    "caches": Suite(
        "Paged and quantized caches, and invariance, beside our plain arrays",
        [
            *(Cached(batch, 1, keys, *kind) for (batch, keys), kind in product(((1, 131072), (32, 4096)), _CACHES)),
            *(Cached(2, 4096, 16384, page_size) for page_size in (16, 256)),
            Cached(2, 4096, 16384, invariant=True),
        ],
    ),
    "derivatives": Suite(
        "Tangents and second derivatives",
        [
            Derivatives(8192 // tokens, 1024 // dim, tokens, dim, dtype)
            for dtype, dim, tokens in product(_DTYPES, (64, 128), (1024, 4096))
        ],
    ),
    "packed": Suite(
        "Packed sequences of 64 to 4096 tokens, beside equal ones",
        [
            case
            for causal in _BOTH_WAYS
            for case in (
                Attention(10, 16, _EQUAL_LENGTH, 128, causal, name="equal", with_peers=False),
                Attention(
                    1, 16, sum(_MIXED_LENGTHS), 128, causal, name="mixed", lengths=_MIXED_LENGTHS, with_peers=False
                ),
            )
        ],
    ),
    "mma": Suite(
        "The kernels for GPUs without wgmma, in 99 KB of shared memory",
        [replace(case, cuda_peers=(FLASH,)) for case in _GRID if case.q_len <= 4096],
        cuda_path="mma",
    ),
    "memory": Suite(
        "Peak memory, inputs included",
        [
            _tuned(1, 16, 131072, 128, True, directions=(BOTH,), cuda_peers=(CUDNN,)),
            *(Derivatives(1, 4, n, 128, directions=(TANGENT, SECOND), with_peers=False) for n in (16384, 65536)),
        ],
        PEAK_MEMORY,
    ),
    "float32": Suite(
        "float32",
        [_float32(4, 16, 4096, 64), _float32(2, 16, 4096, 128, True), _float32(8, 12, 1500, 64, name="Whisper small")],
    ),
    "short": Suite(
        "Many short sequences",
        [
            *(_short(4096, 8, 32, 16, dtype=dtype, name="tabular") for dtype in _DTYPES),
            *(_short(131072 // tokens, 8, tokens, dim) for tokens, dim in product((8, 64, 128), (16, 32, 64))),
        ],
    ),
    "decode": Suite(
        "Decoding",
        [
            _decode(batch, q_len=rows, kv_len=keys, cuda_peers=(CUDNN, FLASH))
            for (batch, keys), rows in product(((1, 8192), (1, 131072), (32, 4096)), (1, 4, 8))
        ],
    ),
    "wide": Suite(
        "Wide heads",
        [
            *(Latent(batch, heads, 4096) for batch, heads in ((32, 128), (32, 16), (1, 128))),
            *(
                Attention(1, 1, tokens, 512, dtype=dtype, name="VAE", cuda_peers=(CUDNN, EFFICIENT, MATH))
                for dtype, tokens in product(_DTYPES, (4096, 9216, 16384))
            ),
            *(
                _decode(batch, heads=16, kv_heads=4, q_len=1, kv_len=4096, dim=dim, cuda_peers=(CUDNN, FLASH, MATH))
                for dim, batch in product((256, 512), (1, 32))
            ),
        ],
    ),
    "whisper": Suite(
        "Whisper at batch 1",
        [
            Attention(1, 8, 50, 64, dtype="float16", kv_len=1500, name="cross-attention"),
            Attention(1, 6, 1500, 64, dtype="float16", name="tiny encoder"),
        ],
    ),
    "sweep": Suite(
        "Sequence lengths at 32,768 tokens a batch",
        [_swept(tokens, dim) for dim, tokens in product((16, 64, 128), _SWEPT)],
    ),
    "softmax": Suite(
        "Softmax of 2^27 elements",
        [
            Softmax(_ELEMENTS // length, length, dtype)
            for dtype, length in product(_DTYPES, (32, 49, 77, 128, 197, 577, 1024, 4096, 32768, 50257, 262144))
        ],
    ),
    "rope": Suite(
        "RoPE",
        [
            *(Rope((8, 32, 4096, 128), *options) for options in product(_DTYPES, (True, False), ("bhtd", "bthd"))),
            *_MODEL_ROPES,
        ],
    ),
    "mse": Suite("MSE of 2^27 elements", [Mse(128, _ELEMENTS // 128, dtype) for dtype in _DTYPES]),
    "loss": Suite(
        "Cross-entropy of 2^27 logits",
        [
            CrossEntropy(_ELEMENTS // classes, classes, dtype)
            for dtype, classes in product(_DTYPES, (256, 4096, 32000, 50257, 151936, 262144))
        ],
    ),
    "linear-loss": Suite("The last layer and its loss", _LAST_LAYERS),
    "linear-loss-memory": Suite("The last layer and its loss, inputs included", _LAST_LAYERS, PEAK_MEMORY),
    "step": Suite("A training step with fused AdamW", _STEPS),
    "step-memory": Suite("A training step, with the weights and AdamW's state", _STEPS, PEAK_MEMORY),
    "host": Suite(
        "Host time of small calls",
        [
            Attention(2, 4, 256, 64, True, directions=(FORWARD,), cuda_peers=(PYTORCH,)),
            Attention(2, 4, 32, 64, directions=(FORWARD,), cuda_peers=(PYTORCH,)),
            _decode(1, q_len=1, kv_len=2048, cuda_peers=(PYTORCH,)),
            Softmax(8, 128, "float32"),
            Rope((2, 4, 16, 64), "float32"),
            Mse(8, 128, "float32"),
            NewLength(decodes=True),
            NewLength(decodes=False),
            TrainingStep(128, compiled=False),
            TrainingStep(128, compiled=True),
            OnMps(_decode(1, q_len=1, kv_len=2048)),
            OnMps(Rope((2, 4, 16, 64), "float32")),
            OnMps(NewLength(decodes=True)),
        ],
        HOST_TIME,
    ),
    "first-call": Suite(
        "A process's first call",
        [Attention(1, 8, 4096, 128, True, directions=(FORWARD, BACKWARD)), Flex(LEARNED_TABLE, 8, 4096)],
        FIRST_CALL,
    ),
}
_FOR_LARGE_GPUS = tuple(SUITES)

SUITES["laptop"] = Suite(
    "All ops, at sizes for a laptop's GPU",
    [
        *(Attention(1, 8, *sizes, "float16") for sizes in product((1024, 4096), (64, 128), _BOTH_WAYS)),
        Attention(1, 6, 1500, 64, dtype="float32", name="Whisper tiny"),
        _decode(1, q_len=1, kv_len=8192, dtype="float16"),
        *(Softmax(2**24 // length, length, "float16") for length in (128, 4096, 50257)),
        *(Rope((1, 32, 4096, 128), "float16", interleaved) for interleaved in _BOTH_WAYS),
        Mse(16, 2**20, "float32"),
    ],
)
SUITES["small"] = Suite(
    "All ops, at sizes for a CPU",
    [
        Attention(1, 12, 512, 64, True, "float32"),
        _decode(1, q_len=1, kv_len=2048, dtype="float32"),
        Softmax(1024, 1024, "float32"),
        Rope((1, 16, 512, 128), "float32"),
        Mse(4, 2**18, "float32"),
    ],
)
SUITES["flex-small"] = Suite(
    "Sparse masks and score functions, at sizes for a laptop",
    [Flex(pattern, 2, 1024, 64, "float32") for pattern in (*MASKS, TABLE, LEARNED_TABLE)],
)

SUITES["model-rope"] = Suite("RoPE from a model's tables, and with a norm", _MODEL_ROPES)

DEFAULTS = {"cuda": "main", "metal": "laptop", "cpu": "small"}


def preset_usage(preset: str) -> str:
    return ":".join(filter(None, [preset, ",".join(inspect.signature(getattr(AttentionConfig, preset)).parameters)]))


def preset_case(name: str, batch: int, dtype: str) -> Attention:
    """From a preset of `AttentionConfig`, spelt as `whisper_tiny` or `cross_attention:50,1500,8,64`."""
    preset, _, text = name.partition(":")
    if preset not in PRESETS:
        raise ValueError(f"there is no preset {preset!r}: choose from {', '.join(map(preset_usage, PRESETS))}")
    make, sizes = getattr(AttentionConfig, preset), text.split(",") if text else []
    if len(sizes) != len(inspect.signature(make).parameters) or not all(map(str.isdecimal, sizes)):
        raise ValueError(f"expected {preset_usage(preset)}, got {name!r}")
    config = make(*map(int, sizes))
    config.flops(batch)  # refuses a bad batch
    return Attention(
        batch, config.num_heads, config.seq_len_q, config.head_dim, config.causal, dtype, kv_len=config.seq_len_kv
    )


def _census(seed: int) -> Suite:
    return Suite(f"{census.CASES} cases of real models, from seed {seed}", census.drawn(seed))


def select(names: Sequence[str], batch: int, dtype: str, seed: int = 0) -> dict[str, Suite]:
    chosen: dict[str, Suite] = {}
    for name in names:
        if name in (*SUITES, "all"):
            chosen |= {each: SUITES[each] for each in (_FOR_LARGE_GPUS if name == "all" else [name])}
        elif name == CENSUS:
            chosen[name] = _census(seed)
        elif name.partition(":")[0] in PRESETS:
            chosen[name] = Suite("A preset", [preset_case(name, batch, dtype)])
        else:
            known = ", ".join([*SUITES, CENSUS, "all", *map(preset_usage, PRESETS)])
            raise ValueError(f"there is no suite or preset {name!r}: choose from {known}")
    return chosen
