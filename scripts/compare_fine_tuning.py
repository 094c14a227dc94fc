"""Fine-tune a pretrained model with and without `ua.transformers.patch`, and print both loss curves.

Both runs start from the same weights and see the same batches of a text file. It fails if the curves part.
"""

import argparse
import contextlib
import pydoc_data.topics
import sys
from pathlib import Path

import torch
import transformers

import unified_attn as ua


def losses_of(arguments: argparse.Namespace, batches: torch.Tensor, is_patched: bool) -> list[float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype))
    model.to(arguments.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate, fused=True)
    losses = []
    with ua.transformers.patch(model) if is_patched else contextlib.nullcontext() as report:
        for batch in batches.to(arguments.device):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            print(f"{'patched' if is_patched else 'stock'} {len(losses)}: {losses[-1]:.6f}", file=sys.stderr)
    if report:
        print(report)
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: the pages of Python's own manual")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--tolerance", type=float, default=0.01, help="of a step's loss, as a share of it")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text("utf-8") if arguments.text else "".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(tokenizer(text).input_ids)
    if len(tokens) <= arguments.tokens:
        parser.error(f"--text must have more than {arguments.tokens} tokens, got {len(tokens)}")
    torch.manual_seed(0)
    starts = torch.randint(len(tokens) - arguments.tokens, (arguments.steps, arguments.batch, 1))
    stock, patched = (losses_of(arguments, tokens[starts + torch.arange(arguments.tokens)], x) for x in (False, True))
    print("step     stock   patched")
    for step, pair in enumerate(zip(stock, patched, strict=True), 1):
        print(f"{step:4} {pair[0]:9.5f} {pair[1]:9.5f}")
    worst = float((torch.tensor(patched, dtype=torch.float64) / torch.tensor(stock) - 1).abs().max())
    print(f"The largest difference is {worst:.1e} of the loss.")
    return int(not worst <= arguments.tolerance)


if __name__ == "__main__":
    sys.exit(main())
