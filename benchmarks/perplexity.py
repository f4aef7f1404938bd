"""The perplexity of a pretrained model before and after `convert`: `python benchmarks/perplexity.py`.

The default text is the Python Software Foundation's language reference, which Python ships for `help()`.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import cute_fp8 as cf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCE = " ".join(word for name in sorted(topics) for word in topics[name].split())
CONVERSIONS: dict[str, dict[str, Any]] = {
    "row": {"scaling": "row"},
    "block": {"scaling": (128, 128)},
    "weight-only": {"weight_only": True},
}


def passages(model: str, text: str, count: int, length: int = 512) -> torch.Tensor:
    """Up to `count` runs of `length` tokens, spread evenly over the text."""
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)
    if len(tokens) < length:
        raise ValueError(f"the text has {len(tokens)} tokens, but needs at least {length}")
    runs = tokens.unfold(0, length, length)
    return runs[:: max(len(runs) // count, 1)][:count]


@torch.no_grad()
def losses(model: Any, runs: torch.Tensor) -> torch.Tensor:
    """Each token's cross-entropy."""
    return torch.cat(
        [
            torch.nn.functional.cross_entropy(model(run[None]).logits[0, :-1].float(), run[1:], reduction="none")
            for run in runs
        ]
    )


def growth(before: torch.Tensor, after: torch.Tensor) -> tuple[float, float]:
    """The relative growth in perplexity between two results of `losses`, and its standard error."""
    change = after - before
    return change.mean().expm1().item(), change.std().item() / len(change) ** 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--passages", type=int, default=32, help="of 512 tokens each")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    settings = parser.parse_args()
    text = settings.text.read_text(encoding="utf-8") if settings.text else REFERENCE
    runs = passages(settings.model, text, settings.passages).to(settings.device)
    model = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.bfloat16).to(settings.device)
    before = losses(model, runs)
    print(f"{'BF16':<12}{before.mean().exp():8.3f}   on {runs.numel()} tokens", flush=True)
    for name, options in CONVERSIONS.items():
        after = losses(cf.convert(copy.deepcopy(model), **options), runs)
        print("{:<12}{:8.3f}   {:+.2%} ± {:.2%}".format(name, after.mean().exp(), *growth(before, after)), flush=True)


if __name__ == "__main__":
    main()
