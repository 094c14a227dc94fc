"""Attention on the q, k and v of pretrained models, whose logits are far from unit-normal ones.

    python scripts/capture_activations.py capture speech.wav activations.npz
    python scripts/capture_activations.py check activations.npz

`capture` needs PyTorch and transformers, and downloads two small models. It takes the first and last layers of
whisper-tiny's encoder on a 16-bit WAV file (`espeak-ng -w speech.wav -f LICENSE` synthesises one), and of distilgpt2 on
English prose. `check` needs only the file. It exits with 1 if an error is more than twice that of the plain formula
evaluated in the same dtype.
"""

import argparse
import pydoc_data.topics
import sys
import wave
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import unified_attn as ua

Array = NDArray[Any]
WHISPER_RATE = 16000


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
        qkv = torch.stack([q, k, v]).half().numpy()
        layers.append({"qkv": qkv, "scale": options["scaling"], "causal": module.is_causal})
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    transformers.AttentionInterface.register("record", record)
    whisper, gpt = "openai/whisper-tiny", "distilbert/distilgpt2"
    features = transformers.AutoFeatureExtractor.from_pretrained(whisper)
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    prose = " ".join(pydoc_data.topics.topics["objects"].split())  # a page of Python's own manual
    inputs = {
        whisper: features(read_speech(speech), sampling_rate=WHISPER_RATE, return_tensors="pt"),
        gpt: tokenizer(prose, max_length=500, truncation=True, return_tensors="pt"),
    }
    arrays = {}
    for name, batch in inputs.items():
        layers.clear()
        model = transformers.AutoModel.from_pretrained(name, attn_implementation="record")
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


def check(source: Path) -> bool:
    with np.load(source) as file:
        results = [
            check_layer(
                name, file[f"{name}:qkv"].astype(dtype), file[f"{name}:scale"].item(), file[f"{name}:causal"].item()
            )
            for name in [key.removesuffix(":qkv") for key in file if key.endswith(":qkv")]
            for dtype in (np.float16, ml_dtypes.bfloat16)
        ]
    if not results:
        sys.exit(f"{source} holds no captured layer")
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    capturing, checking = commands.add_parser("capture"), commands.add_parser("check")
    capturing.add_argument("speech", type=Path)
    for command in (capturing, checking):
        command.add_argument("activations", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "capture":
        capture(arguments.speech, arguments.activations)
    elif not check(arguments.activations):
        sys.exit(1)


if __name__ == "__main__":
    main()
