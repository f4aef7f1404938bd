"""Whole models: `python benchmarks/models.py decode train backward`, or any of the three. Needs transformers.

Each line of a table is prepared in a process of its own. Once all are ready, they take turns to be timed.
"""

import argparse
import contextlib
import copy
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cute_fp8 as cf
from cute_fp8.bench import peers
from cute_fp8.bench.case import BLOCK, OURS, Call, Case, Inputs, Trial, input_scaling
from cute_fp8.bench.timing import Timer, describe

Settings = argparse.Namespace
Report = Callable[[], str]  # does the timing, if any

SCALINGS = {"tensor": "tensor", "row": "row", "block": BLOCK}
BF16, PEER = "BF16", "_scaled_mm"
LLAMA_3_8B = dict(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8
)
SMALL = dict(vocab_size=256, hidden_size=256, intermediate_size=768, num_attention_heads=4, num_key_value_heads=4)


def line(label: str, microseconds: dict[str, float], problems: dict[str, str]) -> str:
    ours = microseconds.get(OURS)
    cells = [
        f"{name} {value / 1e3:8.3f} ms" + (f" ({value / ours:.2f}x)" if ours and name != OURS else "")
        for name, value in microseconds.items()
    ]
    return "\n    ".join([f"{label:<50}" + "   ".join(cells), *(f"{name}: {why}" for name, why in problems.items())])


def race(label: str, calls: dict[str, Call], size: int, tolerance: float, settings: Settings) -> Report:
    """Compiles the calls now. The report checks them against BF16's, and times them in CUDA graphs."""
    with torch.no_grad():
        exact = calls[BF16]().double()
        for call in calls.values():
            with contextlib.suppress(Exception):  # the timer gives the reason
                call()

    def setup(inputs: Inputs, *_: int) -> Trial:
        inputs.bytes = max(size, 10**9)  # one set of inputs is far larger than L2
        others = {name: call for name, call in calls.items() if name != OURS}
        return Trial(calls[OURS], others, lambda rows: exact[rows], tolerance)

    return lambda: line(label, *Timer(settings.device).measure(Case("models", label, (len(exact),), setup))[1:])


def scaled_mm(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> Tensor:
    return torch._scaled_mm(a[0], b[0].T, a[1], b[1].T, out_dtype=torch.bfloat16)


class PeerLinear(nn.Module):
    def __init__(self, weight: cf.ScaledTensor) -> None:
        super().__init__()
        self.codes, self.scale = nn.Buffer(weight.data), nn.Buffer(torch.atleast_2d(weight.scale))
        self.scaling = input_scaling(weight.scaling)

    def forward(self, x: Tensor) -> Tensor:
        rows = peers.quantize(x.reshape(-1, x.size(-1)), self.scaling)
        return scaled_mm(rows, (self.codes, self.scale)).view(*x.shape[:-1], -1)


def llama(sizes: dict[str, int], layers: int, dtype: torch.dtype, device: str) -> Any:
    import transformers

    config = transformers.LlamaConfig(num_hidden_layers=layers, max_position_embeddings=8192, **sizes)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")


def twin(module: Any) -> Any:
    """A copy that shares the tensors."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})


def models(settings: Settings, scaling: str) -> dict[str, Any]:
    """The three sides. Past `--layers`, layers repeat the first ones' weights, which have long left L2 by then."""
    sizes = SMALL if settings.tiny else LLAMA_3_8B
    plain = llama(sizes, settings.layers, torch.bfloat16, settings.device).eval().requires_grad_(False)
    ours, peer = cf.convert(twin(plain), SCALINGS[scaling], progress=False), twin(plain)
    for name, layer in ours.named_modules():
        if isinstance(layer, cf.nn.Linear):
            peer.set_submodule(name, PeerLinear(layer.scaled_weight()))
    for model in (ours, plain, peer):
        layers = model.model.layers
        for n in range(len(layers), settings.depth):
            layers.append(twin(layers[n % settings.layers]))
            layers[n].self_attn.layer_idx = n
        model.config.num_hidden_layers = len(layers)
    return {OURS: ours, BF16: plain, PEER: peer}


def weight_bytes(model: Any) -> int:
    return sum(tensor.nbytes for name, tensor in model.state_dict().items() if "_proj." in name)


class LayerCache:
    """One layer's static cache, full up to its last position, which each step writes."""

    def __init__(self, config: Any, batch: int, length: int, device: str) -> None:
        shape = (2, batch, config.num_key_value_heads, length, config.head_dim)
        self.keys, self.values = (part.clone() for part in torch.randn(shape, dtype=torch.bfloat16, device=device))
        self.position = torch.tensor([length - 1], device=device)

    def update(self, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.position, keys), self.values.index_copy_(2, self.position, values)


def run_layer(layer: Any, hidden: Tensor, rotation: Any, cache: LayerCache | None) -> Tensor:
    return layer.forward(hidden, position_embeddings=rotation, past_key_values=cache)


def step(model: Any, run: Callable[..., Tensor], tokens: Tensor, positions: Tensor, caches: list[Any]) -> Tensor:
    """The logits of each sequence's last token."""
    hidden = model.model.embed_tokens(tokens)
    rotation = model.model.rotary_emb(hidden, positions)
    for layer, cache in zip(model.model.layers, caches, strict=True):
        hidden = run(layer, hidden, rotation, cache)
    return model.lm_head(model.model.norm(hidden[:, -1]))


def graphed(settings: Settings, scaling: str, batch: int, length: int) -> Report:
    """A decode step if `length` is 1, and otherwise prefill. All three sides compile the same decoder layer."""
    sides, device = models(settings, scaling), settings.device
    config, depth = sides[BF16].config, len(sides[BF16].model.layers)
    tokens = torch.randint(config.vocab_size, (batch, length), device=device)
    positions = torch.arange(length, device=device)[None] + (settings.context - 1 if length == 1 else 0)
    caches = [LayerCache(config, batch, settings.context, device) if length == 1 else None for _ in range(depth)]
    for model in sides.values():
        for layer in model.model.layers:
            layer.self_attn.layer_idx = 0  # or each layer would be compiled by itself
    label, size = f"decode, batch {batch}" if length == 1 else f"prefill, {length} tokens", weight_bytes(sides[OURS])
    reports = []
    for how, run, names in (("compiled", peers.compiled(run_layer), sides), ("not compiled", run_layer, (OURS, BF16))):
        calls: Any = {name: functools.partial(step, sides[name], run, tokens, positions, caches) for name in names}
        # Random layers amplify the rounding, so only a result that is unlike BF16's counts as wrong.
        reports.append(race(f"{label}, {scaling}, graph, {how}", calls, size, 0.95, settings))
    return lambda: "\n".join(report() for report in reports)


def eager(settings: Settings, scaling: str) -> Report:
    """The model as transformers runs it, with its own cache."""
    sides = models(settings, scaling)
    prompt = torch.randint(sides[BF16].config.vocab_size, (1, 1), device=settings.device)

    @torch.no_grad()
    def decode(model: Any, steps: int = 8) -> float:
        start, tokens, cache = time.perf_counter(), prompt, None
        for _ in range(steps):
            out = model(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = out.logits.argmax(-1), out.past_key_values
        tokens.cpu()
        return (time.perf_counter() - start) * 1e6 / steps

    def report() -> str:
        rounds = [{name: decode(sides[name]) for name in (OURS, BF16)} for _ in range(5)]
        times = {name: statistics.median(reading[name] for reading in rounds) for name in (OURS, BF16)}
        ours, plain = weight_bytes(sides[OURS]), weight_bytes(sides[BF16])
        memory = f"ours {ours / 1e9:8.3f} GB   BF16 {plain / 1e9:8.3f} GB   share {ours / plain:.4f}"
        return line(f"decode, batch 1, {scaling}, eager", times, {}) + f"\n{'weights, ' + scaling:<50}{memory}"

    for name in (OURS, BF16):
        decode(sides[name])
    return report


def sequences(count: int, length: int, vocabulary: int, device: str) -> Tensor:
    """Each token is drawn from odds that the two before it set, so the loss has a floor above zero."""
    odds = torch.randn(2, vocabulary, 16, device=device) @ torch.randn(2, 16, vocabulary, device=device) / 2
    tokens = torch.randint(vocabulary, (count, length), device=device)
    for n in range(2, length):
        tokens[:, n] = (odds[0, tokens[:, n - 1]] + odds[1, tokens[:, n - 2]]).softmax(-1).multinomial(1)[:, 0]
    return tokens


def train(settings: Settings, scaling: str, grad_dtype: torch.dtype) -> Report:
    """Both sides start from the same FP32 weights and see the same fresh batches, under autocast."""
    steps, batch = settings.steps, 2 if settings.tiny else 32
    data = sequences(steps * batch, 64, SMALL["vocab_size"], settings.device).view(steps, batch, -1)
    plain = llama(SMALL, 2, torch.float32, settings.device)
    ours = cf.convert(copy.deepcopy(plain), SCALINGS[scaling], training=True, grad_dtype=grad_dtype, progress=False)
    finals = []
    for model in (ours, plain):
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), 2e-3, (0.9, 0.95), fused=True), []
        for n, tokens in enumerate(data):
            optimizer.param_groups[0]["lr"] = 2e-3 * min((n + 1) / 20, 1 - n / steps)
            with torch.autocast(settings.device, torch.bfloat16):
                loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        finals.append(torch.stack(losses[-20:]).mean().item())
    label = f"train, {steps} steps, {scaling}, {str(grad_dtype).removeprefix('torch.float8_')} gradients"
    text = f"ours {finals[0]:.4f}   BF16 {finals[1]:.4f} ({finals[0] / finals[1] - 1:+.2%})   at first {losses[0]:.4f}"
    return lambda: f"{label:<50}{text}"


def both_ways(x: Tensor, scaling: Any) -> tuple[Any, Any]:
    return peers.quantize(x, scaling), peers.quantize(x.T.contiguous(), scaling)


def peer_forward(x: Tensor, weight: Tensor, scaling: Any) -> tuple[Any, ...]:
    (a, a_t), (w, w_t) = both_ways(x, input_scaling(scaling)), both_ways(weight, scaling)
    return scaled_mm(a, w), a_t, w_t


def peer_backward(gradient: Tensor, a_t: Any, w_t: Any, scaling: Any) -> tuple[Tensor, Tensor]:
    g, g_t = both_ways(gradient, input_scaling(scaling))
    return scaled_mm(g, w_t), scaled_mm(g_t, a_t)


def backward(settings: Settings, scaling: str) -> Report:
    """All three products, with their quantization. The weight's gradient is checked."""
    m, n, k = (128, 384, 256) if settings.tiny else (8192, 14336, 4096)
    x, weight, gradient = map(lambda shape: Inputs(settings.device).normal(*shape), ((m, k), (n, k), (m, n)))

    @torch.enable_grad()
    def with_autograd(linear: Callable[..., Tensor]) -> Tensor:
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return torch.autograd.grad(linear(*leaves), leaves, gradient)[1]

    def with_peer() -> Tensor:
        _, *saved = peers.compiled(peer_forward)(x, weight, SCALINGS[scaling])
        return peers.compiled(peer_backward)(gradient, *saved, SCALINGS[scaling])[1]

    ours = functools.partial(cf.linear, scaling=SCALINGS[scaling])
    calls = {OURS: lambda: with_autograd(ours), BF16: lambda: with_autograd(F.linear), PEER: with_peer}
    return race(f"forward and backward, {k} -> {n}, {scaling}", calls, 0, 0.06, settings)


def jobs(settings: Settings) -> list[tuple[Any, ...]]:
    found: list[tuple[Any, ...]] = []
    for scaling in settings.scaling:
        if "decode" in settings.what:
            found += [(graphed, scaling, batch, 1) for batch in settings.batch]
            found += [(graphed, scaling, 1, settings.prefill), (eager, scaling)]
        if "train" in settings.what:
            found += [(train, scaling, dtype) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]
        if "backward" in settings.what:
            found.append((backward, scaling))
    return found


def work(pipe: Any, settings: Settings, job: Callable[..., Report], *args: Any) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    try:
        report = job(settings, *args)
        if settings.device == "cuda":
            torch.cuda.synchronize()
        pipe.send(None)
        pipe.recv()
        pipe.send(report())
    except Exception as error:
        pipe.send(f"{job.__name__}{args} failed: {describe(error)}")
        raise


def receive(pipe: Any, seconds: float) -> str | None:
    with contextlib.suppress(EOFError, ConnectionError):
        if pipe.poll(max(seconds, 0)):
            return pipe.recv()
    return "a process died or ran out of time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="+", choices=["decode", "train", "backward"])
    parser.add_argument("--scaling", nargs="+", choices=SCALINGS, default=["row"])
    parser.add_argument("--layers", type=int, default=4, help="decoder layers with weights of their own")
    parser.add_argument("--depth", type=int, default=32, help="decoder layers that a step runs")
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--context", type=int, default=256, help="tokens in the cache")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens in the prompt")
    parser.add_argument("--steps", type=int, default=300, help="of training")
    parser.add_argument("--timeout", type=float, default=240, help="seconds for preparing")
    parser.add_argument("--tiny", action="store_true", help="small matrices, to try the script out")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    settings, context, start = parser.parse_args(), multiprocessing.get_context("spawn"), time.monotonic()
    workers = []
    for job in jobs(settings):
        pipe, other_end = context.Pipe()
        workers.append((pipe, context.Process(target=work, args=(other_end, settings, *job))))
        workers[-1][1].start()
        other_end.close()
    problems = [receive(pipe, start + settings.timeout - time.monotonic()) for pipe, _ in workers]
    for (_, process), problem in zip(workers, problems, strict=True):
        if problem:
            process.join(1)
            process.kill()
    print(f"prepared in {time.monotonic() - start:.0f} s; a ratio above 1 means that ours is the faster", flush=True)
    for (pipe, _), problem in zip(workers, problems, strict=True):
        if not problem:
            pipe.send(None)
        print(problem or receive(pipe, 60), flush=True)
    for _, process in workers:
        process.join(2)
        process.kill()


if __name__ == "__main__":
    main()
