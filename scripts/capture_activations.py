"""Attention on the q, k and v of pretrained models, whose logits are far from unit-normal ones.

    python scripts/capture_activations.py capture speech.wav activations.npz
    python scripts/capture_activations.py check activations.npz
    python scripts/capture_activations.py time activations.npz

`capture` needs PyTorch and transformers, and downloads three small models. It takes the first and last layers of
whisper-tiny's encoder on a 16-bit WAV file (`espeak-ng -w speech.wav -f LICENSE` synthesises one), and of distilgpt2
and SmolLM2 on English prose. The others need only the file. `check` exits with 1 if an error is more than twice that of
the plain formula evaluated in the same dtype. `time` repeats each layer's heads to the size of the benchmark's main
grid, and measures them as the benchmark does, beside unit-normal arrays of that shape.
"""

import argparse
import dataclasses
import pydoc_data.topics
import sys
import wave
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import unified_attn as ua
from unified_attn.cli.bench.attention import Attention
from unified_attn.cli.bench.contest import Contest
from unified_attn.cli.bench.machines import Machine
from unified_attn.cli.bench.report import Report, Results
from unified_attn.cli.bench.runner import rows_of
from unified_attn.cli.bench.suites import SUITES, Suite

Array = NDArray[Any]
WHISPER_RATE = 16000
SECONDS = 0.1  # of timing for each row


def read_speech(path: Path) -> Array:
    """The first channel's first 30 seconds, at Whisper's rate."""
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            sys.exit(f"{path} must hold 16-bit samples, got {8 * file.getsampwidth()}-bit ones")
        rate = file.getframerate()
        samples = np.frombuffer(file.readframes(30 * rate), "<i2")[:: file.getnchannels()] / 2**15
    return np.fft.irfft(np.fft.rfft(samples), len(samples) * WHISPER_RATE // rate) * WHISPER_RATE / rate


def capture(speech: Path, destination: Path) -> None:
    import torch
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    layers: list[dict[str, Any]] = []

    def record(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
        qkv = torch.stack([q[:, :: q.shape[1] // k.shape[1]], k, v]).half().numpy()  # one head of each group
        layers.append({"qkv": qkv, "scale": options["scaling"], "causal": module.is_causal})
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    transformers.AttentionInterface.register("record", record)
    whisper = "openai/whisper-tiny"
    features = transformers.AutoFeatureExtractor.from_pretrained(whisper)
    inputs = {whisper: features(read_speech(speech), sampling_rate=WHISPER_RATE, return_tensors="pt")}
    for name, tokens, page in (
        ("distilbert/distilgpt2", 500, "objects"),  # of Python's own manual
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 4096, "types"),
    ):
        tokenizer, prose = transformers.AutoTokenizer.from_pretrained(name), pydoc_data.topics.topics[page].split()
        inputs[name] = tokenizer(" ".join(prose), max_length=tokens, truncation=True, return_tensors="pt")
    arrays = {}
    for name, batch in inputs.items():
        layers.clear()
        model = transformers.AutoModel.from_pretrained(name, attn_implementation="record", dtype=torch.float32)
        with torch.inference_mode():
            getattr(model, "encoder", model)(**batch)
        for index in (0, len(layers) - 1):
            arrays |= {f"{Path(name).name}.{index}:{field}": value for field, value in layers[index].items()}
    np.savez_compressed(destination, **arrays)


def plain_formula(q: Array, k: Array, v: Array, dout: Array, scale: float, causal: bool) -> dict[str, Array]:
    """What eager PyTorch computes: each step sums in float32, and rounds its result to the inputs' dtype."""
    dtype = q.dtype

    def rounded(x: Array) -> Array:
        return x.astype(dtype).astype(np.float32)

    q, k, v, dout = map(rounded, (q, k, v, dout))
    scores = rounded(rounded(q @ k.swapaxes(-1, -2)) * scale)
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights = rounded(weights / weights.sum(-1, keepdims=True))
    dweights = rounded(dout @ v.swapaxes(-1, -2))
    dscores = rounded(rounded(weights * (dweights - (weights * dweights).sum(-1, keepdims=True))) * scale)
    return {
        "out": rounded(weights @ v),
        "dq": rounded(dscores @ k),
        "dk": rounded(dscores.swapaxes(-1, -2) @ q),
        "dv": rounded(weights.swapaxes(-1, -2) @ dout),
    }


def check_layer(label: str, qkv: Array, scale: float, causal: bool) -> bool:
    options: dict[str, Any] = {"scale": scale, "causal": causal}
    dout = np.random.default_rng(0).standard_normal(qkv[0].shape).astype(qkv.dtype)
    plain = plain_formula(qkv[0], qkv[1], qkv[2], dout, scale, causal)
    exact = ua.oracle.attention(*qkv, return_lse=True, **options)
    expected = {"out": exact[0], **ua.oracle.attention_backward(dout, *qkv, *exact, **options)._asdict()}

    forward = ua.plan(ua.attention, *qkv, return_lse=True, **options)
    out, lse = forward(*qkv)
    backward = ua.plan(ua.attention_backward, dout, *qkv, out, lse, **options)
    actual = {"out": out, **backward(dout, *qkv, out, lse)._asdict()}

    passed = True
    for name in plain:
        error, plain_error = (
            np.linalg.norm(result[name].astype(np.float64) - expected[name]) / np.linalg.norm(expected[name])
            for result in (actual, plain)
        )
        plan, within = forward if name == "out" else backward, bool(error <= 2 * plain_error)
        print(
            f"{label:16} {qkv.dtype.name:9} {name:4} error {error:.2e}  bound {2 * plain_error:.2e}"
            f"  {'ok  ' if within else 'FAIL'}  {plan.backend}: {plan.kernel}",
            flush=True,
        )
        passed &= within
    return passed


def layer_names(keys: Iterable[str]) -> list[str]:
    return [key.removesuffix(":qkv") for key in keys if key.endswith(":qkv")]


def check(source: Path) -> bool:
    with np.load(source) as file:
        results = [
            check_layer(
                name, file[f"{name}:qkv"].astype(dtype), file[f"{name}:scale"].item(), file[f"{name}:causal"].item()
            )
            for name in layer_names(file)
            for dtype in (np.float16, ml_dtypes.bfloat16)
        ]
    if not results:
        sys.exit(f"{source} holds no captured layer")
    return all(results)


@dataclasses.dataclass(frozen=True)
class Captured(Attention):
    """The benchmark's scale is the default one, so q carries the rest of the layer's."""

    source: Path = Path()

    def contests(self, machine: Machine) -> Iterator[Contest]:
        """The tolerances are for unit-normal inputs. Here ours gets the peers' bound, and `check` judges the errors."""
        return (contest._replace(tolerances=5) for contest in super().contests(machine))

    def array(self, machine: Machine, name: str) -> Any:
        if name == "dout":
            return super().array(machine, name)
        with np.load(self.source) as file:
            x = file[f"{self.name}:qkv"]["qkv".index(name), 0].astype(np.float32)
            x *= file[f"{self.name}:scale"] * self.dim**0.5 if name == "q" else 1
        heads = machine.library.astype(machine.library.from_numpy(x), self.dtype)
        return heads[machine.library.from_numpy(np.arange(self.batch * self.heads).reshape(self.batch, -1) % len(x))]


def timed_cases(source: Path) -> list[Attention]:
    cases: dict[Attention, None] = {}
    like = SUITES["main"].cases[0]
    assert isinstance(like, Attention)
    with np.load(source) as file:
        for name in layer_names(file):
            *_, tokens, dim = file[f"{name}:qkv"].shape
            sizes = 16384 // tokens, 2048 // dim, tokens, dim, file[f"{name}:causal"].item()
            options: dict[str, Any] = {"layout": "bhtd", "variants": like.variants, "cuda_peers": like.cuda_peers}
            cases |= dict.fromkeys(
                [Attention(*sizes, **options), Captured(*sizes, name=name, source=source, **options)]
            )
    return list(cases)


def print_times(source: Path) -> None:
    machine, suite = Machine(), Suite("Pretrained models' activations", timed_cases(source))
    rows = [row for case in suite.cases for row in rows_of(suite, case, machine, SECONDS)]
    print(Report("", {}, 0, {"activations": Results(suite.title, suite.measure, rows, 0)}).section("activations"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    capturing, *others = map(commands.add_parser, ("capture", "check", "time"))
    capturing.add_argument("speech", type=Path)
    for command in (capturing, *others):
        command.add_argument("activations", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "capture":
        capture(arguments.speech, arguments.activations)
    elif arguments.command == "time":
        print_times(arguments.activations)
    elif not check(arguments.activations):
        sys.exit(1)


if __name__ == "__main__":
    main()
