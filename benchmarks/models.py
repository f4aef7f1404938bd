"""Whole models: `python benchmarks/models.py`. Needs transformers.

The model has the shape of Llama 3 8B, and random weights. A ratio above 1 means that ours is the faster.
"""

import argparse
import copy
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from turns import Entry, Job, Turns

import cute_fp8 as cf
from cute_fp8.bench import peers
from cute_fp8.bench.case import BLOCK, OURS, Inputs, input_scaling

Settings = argparse.Namespace

SCALINGS: dict[str, Any] = {"tensor": "tensor", "row": "row", "block": BLOCK}
PARTS = ("decode", "prefill", "eager", "train", "backward")
PEER = "_scaled_mm"
LLAMA_3_8B = dict(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8
)
SMALL = dict(vocab_size=256, hidden_size=256, intermediate_size=768, num_attention_heads=4, num_key_value_heads=4)
LAP_SECONDS = 0.04


class Side(NamedTuple):
    library: str
    scaling: str = ""


BF16 = Side("BF16")


def show(label: str, *cells: str) -> None:
    print(f"{label:<52}{'   '.join(cells)}\n", end="", flush=True)  # one write, as several processes print


def check(what: str, out: Tensor, expected: Tensor, tolerance: float) -> None:
    error = ((out.float() - expected.float()).norm() / expected.float().norm()).item()
    if not error <= tolerance:
        show(f"WRONG {what}", f"the relative error is {error:.2g}, above {tolerance}")


def timed(label: str, side: Side, call: Callable[[], Any], device: str) -> Entry:
    """The call in a CUDA graph, whose result is checked against the call's own. The CPU only repeats the call."""
    expected, run = call(), call
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = call()
        run = graph.replay
        run()
        check(f"{label}, {side}, replayed", out, expected, 0.3)

    def seconds(count: int, _alive: Any = call) -> float:  # a graph does not keep the tensors that it reads alive
        start = time.perf_counter()
        for _ in range(count):
            run()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    return Entry(label, side, lambda: seconds(math.ceil(LAP_SECONDS / seconds(1))) * 1e3)


def scaled_mm(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> Tensor:
    return torch._scaled_mm(a[0], b[0].T, a[1], b[1].T, out_dtype=torch.bfloat16)


class PeerLinear(nn.Module):
    def __init__(self, weight: Tensor, scaling: Any) -> None:
        super().__init__()
        self.codes, self.scale = map(nn.Buffer, peers.quantize(weight, scaling))
        self.scaling = input_scaling(scaling)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.size(-1))
        count = len(rows)
        if self.scaling == (1, 128) and count % 4:  # cuBLAS takes these scales only for multiples of 4 rows
            rows = F.pad(rows, (0, 0, 0, -count % 4))
        return scaled_mm(peers.quantize(rows, self.scaling), (self.codes, self.scale))[:count].view(*x.shape[:-1], -1)


def llama(sizes: dict[str, Any], layers: int, dtype: torch.dtype, device: str) -> Any:
    import transformers

    config = transformers.LlamaConfig(num_hidden_layers=layers, max_position_embeddings=8192, **sizes)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")


def original(settings: Settings) -> Any:
    """The head is tied to the embedding, which saves memory and no time."""
    sizes = {**(SMALL if settings.tiny else LLAMA_3_8B), "tie_word_embeddings": True}
    return llama(sizes, settings.layers, torch.bfloat16, settings.device).eval().requires_grad_(False)


def twin(module: Any, *shared: Any) -> Any:
    """A copy that shares the tensors."""
    return copy.deepcopy(module, {id(part): part for part in (*module.parameters(), *module.buffers(), *shared)})


def model_of(side: Side, plain: Any, depth: int) -> Any:
    """Further layers repeat the first ones' weights, which have long left L2 by then."""
    model = twin(plain)
    layers = model.model.layers
    if side.library == OURS:
        cf.convert(model, SCALINGS[side.scaling], progress=False)
    elif side.library == PEER:
        for name, layer in list(layers.named_modules()):
            if isinstance(layer, nn.Linear):
                layers.set_submodule(name, PeerLinear(layer.weight, SCALINGS[side.scaling]))
    for n in range(len(layers), depth):
        layers.append(twin(layers[n % len(plain.model.layers)], model.config))
        layers[n].self_attn.layer_idx = n
    model.config.num_hidden_layers = len(layers)
    return model


class LayerCache:
    """One layer's static cache, full up to its last position, which each step writes."""

    def __init__(self, config: Any, batch: int, length: int, device: str) -> None:
        shape = (batch, config.num_key_value_heads, length, config.head_dim)
        self.keys, self.values = (torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(2))
        self.position = torch.tensor([length - 1], device=device)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.position, keys), self.values.index_copy_(2, self.position, values)


def run_layer(layer: Any, hidden: Tensor, rotation: Any, cache: LayerCache | None) -> Tensor:
    return layer.forward(
        hidden, None, None, cache, position_embeddings=rotation
    )  # releases differ in what they call it


@torch.no_grad()
def step(model: Any, run: Callable[..., Tensor], tokens: Tensor, positions: Tensor, caches: list[Any]) -> Tensor:
    """The logits of each sequence's last token, after as many layers as there are caches."""
    hidden = model.model.embed_tokens(tokens)
    rotation = model.model.rotary_emb(hidden, positions)
    for layer, cache in zip(model.model.layers, caches, strict=False):
        hidden = run(layer, hidden, rotation, cache)
    return model.lm_head(model.model.norm(hidden[:, -1]))


def graphed(settings: Settings, side: Side, batch: int, length: int) -> Iterator[Entry]:
    """A decode step if `length` is 1, and otherwise prefill. Each side compiles one whole decoder layer."""
    plain, device = original(settings), settings.device
    model, config = model_of(side, plain, settings.depth), plain.config
    tokens = torch.randint(config.vocab_size, (batch, length), device=device)
    positions = torch.arange(length, device=device)[None] + (settings.context - 1 if length == 1 else 0)
    caches = [LayerCache(config, batch, settings.context, device) if length == 1 else None for _ in model.model.layers]
    for layer in model.model.layers:
        layer.self_attn.layer_idx = 0  # or each layer would be compiled by itself
    expected = step(plain, run_layer, tokens, positions, caches[:1])  # more random layers would amplify the rounding
    for how in ["compiled"] if side.library == PEER else ["not compiled", "compiled"]:
        label = (f"decode, batch {batch}" if length == 1 else f"prefill, {length} tokens") + f", graph, {how}"
        run = peers.compiled(run_layer) if how == "compiled" else run_layer
        check(f"{label}, {side}", step(model, run, tokens, positions, caches[:1]), expected, 0.25)
        yield timed(label, side, functools.partial(step, model, run, tokens, positions, caches), device)


def weight_bytes(model: Any) -> int:
    return sum(tensor.nbytes for name, tensor in model.state_dict().items() if "_proj." in name)


def eager(settings: Settings, sides: list[Side]) -> Iterator[Entry]:
    """The model as transformers runs it, with its own cache. Also shows the weights' memory."""
    plain = original(settings)
    prompt = torch.randint(plain.config.vocab_size, (1, 1), device=settings.device)

    @torch.no_grad()
    def lap(model: Any, steps: int = 4) -> float:
        start, tokens, cache = time.perf_counter(), prompt, None
        for _ in range(steps):
            out = model(tokens, None, None, cache, use_cache=True)
            tokens, cache = out.logits.argmax(-1), out.past_key_values
        tokens.cpu()
        return (time.perf_counter() - start) * 1e3 / steps

    whole = weight_bytes(model_of(BF16, plain, settings.depth))
    for side in sides:
        model = model_of(side, plain, settings.depth)
        if side != BF16:
            size = weight_bytes(model)
            show(
                f"weights, {side.scaling}",
                f"ours {size / 1e9:.3f} GB",
                f"BF16 {whole / 1e9:.3f} GB ({size / whole:.4f} of it)",
            )
        lap(model)
        yield Entry("decode, batch 1, eager", side, functools.partial(lap, model))


def sequences(count: int, length: int, vocabulary: int, device: str) -> Tensor:
    """Each token is drawn from odds that the two before it set, so the loss has a floor above zero."""
    odds = torch.randn(2, vocabulary, 16, device=device) @ torch.randn(2, 16, vocabulary, device=device) / 2
    tokens = torch.randint(vocabulary, (count, length), device=device)
    for n in range(2, length):
        tokens[:, n] = (odds[0, tokens[:, n - 1]] + odds[1, tokens[:, n - 2]]).softmax(-1).multinomial(1)[:, 0]
    return tokens


def losses(model: Any, batches: Tensor) -> Tensor:
    optimizer, found = torch.optim.AdamW(model.train().parameters(), betas=(0.9, 0.95), fused=True), []
    for n, tokens in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 2e-3 * min((n + 1) / 20, 1 - n / len(batches))
        with torch.autocast(batches.device.type, torch.bfloat16):
            # With no cache, transformers would wait for the GPU at each step, to look for packed sequences.
            loss = model(tokens, labels=tokens, use_cache=True).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found).cpu()


def train(settings: Settings, scaling: str, gradients: str) -> Iterator[Entry]:
    """Shows the last 20 steps' mean loss. Both sides start from the same FP32 weights and see the same batches."""
    steps, batch = settings.steps, 2 if settings.tiny else 32
    batches = sequences(steps * batch, 64, SMALL["vocab_size"], settings.device).view(steps, batch, -1)
    plain, dtype = llama(SMALL, 2, torch.float32, settings.device), getattr(torch, f"float8_{gradients}")
    ours = cf.convert(copy.deepcopy(plain), SCALINGS[scaling], training=True, grad_dtype=dtype, progress=False)
    curves = [losses(model, batches) for model in (ours, plain)]
    final, reference = (curve[-20:].mean().item() for curve in curves)
    show(
        f"loss, {steps} steps, {gradients} gradients, {scaling}",
        f"ours {final:.4f} ({final / reference - 1:+.2%})",
        f"BF16 {reference:.4f}",
        f"at first {curves[1][0]:.4f}",
    )
    yield from ()


def both_ways(x: Tensor, scaling: Any) -> tuple[Any, Any]:
    return peers.quantize(x, scaling), peers.quantize(x.T.contiguous(), scaling)


def peer_forward(x: Tensor, weight: Tensor, scaling: Any) -> tuple[Any, ...]:
    (a, a_t), (w, w_t) = both_ways(x, input_scaling(scaling)), both_ways(weight, scaling)
    return scaled_mm(a, w), a_t, w_t


def peer_backward(gradient: Tensor, a_t: Any, w_t: Any, scaling: Any) -> tuple[Tensor, Tensor]:
    g, g_t = both_ways(gradient, input_scaling(scaling))
    return scaled_mm(g, w_t), scaled_mm(g_t, a_t)


def backward(settings: Settings, sides: list[Side]) -> Iterator[Entry]:
    """All three products, with their quantization."""
    m, n, k = (128, 384, 256) if settings.tiny else (8192, 14336, 4096)
    x, weight, gradient = (Inputs(settings.device).normal(*shape) for shape in ((m, k), (n, k), (m, n)))

    def gradients(side: Side) -> Any:
        scaling = SCALINGS.get(side.scaling)
        if side.library == PEER:
            _, *saved = peers.compiled(peer_forward)(x, weight, scaling)
            return peers.compiled(peer_backward)(gradient, *saved, scaling)
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        out = F.linear(*leaves) if side == BF16 else cf.linear(*leaves, scaling=scaling)
        return torch.autograd.grad(out, leaves, gradient)

    label = f"forward and backward, {m} x {k} -> {n}"
    for side in sides:
        for out, expected in zip(gradients(side), gradients(BF16), strict=True):
            check(f"{label}, {side}", out[-128:], expected[-128:], 0.06)
        yield timed(label, side, lambda side=side: gradients(side)[1][-128:], settings.device)  # type: ignore[misc]


def jobs(settings: Settings) -> dict[str, Job]:
    """Compiling takes most of the time, so no process has more than one side that needs it."""
    ours, others = ([Side(library, scaling) for scaling in settings.scaling] for library in (OURS, PEER))
    shapes = [(batch, 1) for batch in settings.batch if "decode" in settings.parts]
    shapes += [(1, settings.prefill)] if "prefill" in settings.parts else []
    found: dict[str, tuple[Any, ...]] = {}
    for side in (*ours, *others, BF16):
        name = " ".join(side).strip()
        found |= {f"{batch} x {length} tokens, {name}": (graphed, side, batch, length) for batch, length in shapes}
        if "backward" in settings.parts and side != BF16:
            found[f"backward, {name}"] = backward, [BF16, side] if side == ours[0] else [side]
        if "train" in settings.parts and side in ours:
            found |= {f"train, {name}, {kind}": (train, side.scaling, kind) for kind in ("e4m3fn", "e5m2")}
    if "eager" in settings.parts:
        found["eager"] = eager, [BF16, *ours]
    return {name: functools.partial(job, settings, *arguments) for name, (job, *arguments) in found.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scaling", nargs="+", choices=SCALINGS, default=["row"])
    parser.add_argument("--layers", type=int, default=2, help="decoder layers with weights of their own")
    parser.add_argument("--depth", type=int, default=32, help="decoder layers that a step runs")
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--context", type=int, default=256, help="tokens in the cache")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens in the prompt")
    parser.add_argument("--steps", type=int, default=300, help="of training")
    parser.add_argument("--timeout", type=float, default=180, help="seconds after which timing starts in any case")
    parser.add_argument("--wait", action="store_true", help='print "ready", and read a line before timing')
    parser.add_argument("--tiny", action="store_true", help="small matrices, to try the script out")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    settings = parser.parse_args()
    if settings.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; try the script out with --device cpu --tiny")
    with Turns(jobs(settings)) as turns:
        turns.prepare(settings.timeout)
        if settings.wait:
            print("ready", flush=True)
            sys.stdin.readline()
        for label, times in turns.times():
            for scaling in settings.scaling:
                ours, cells = times.get(Side(OURS, scaling)), []
                for side in (Side(OURS, scaling), Side(PEER, scaling), BF16):
                    if side in times:
                        ratio = f" ({times[side] / ours:.2f}x)" if ours and side.library != OURS else ""
                        cells.append(f"{side.library} {times[side]:.3f} ms{ratio}")
                show(f"{label}, {scaling}", *cells)
    return int(turns.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
