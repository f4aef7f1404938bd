"""The cases of each suite. Every suite takes (M, N, K) shapes in place of its own."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from cute_fp8.bench import peers, trials
from cute_fp8.bench.case import BLOCK, Case
from cute_fp8.dtypes import INT4

Shape = tuple[int, int, int]
Shapes = Sequence[Shape] | None

# The (N, K) of Llama 3 8B's four projections, and of two of DeepSeek-V3's.
WEIGHTS = ((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (2112, 7168), (7168, 2048))
_LAYER_SCALINGS: dict[str, Any] = {"row": "row", "block": BLOCK}


def _on_weights(*ms: int) -> list[Shape]:
    return [(m, n, k) for m in ms for n, k in WEIGHTS]


def random_shapes(count: int, seed: int = 0) -> list[Shape]:
    """M from 1 to 8192, and N and K from 1024 to 16384 in steps of 128, each uniform in its logarithm."""
    generator = random.Random(seed)

    def draw(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    return sorted((draw(1, 8192), 128 * draw(8, 128), 128 * draw(8, 128)) for _ in range(count))


def gemm(shapes: Shapes) -> Iterator[Case]:
    for shape in shapes or [*_on_weights(1, 16, 64, 128, 512, 4096), (8192, 8192, 8192)]:
        for name in ("tensor", "row"):
            yield Case("gemm", name, shape, partial(trials.gemm, scaling=name))
            yield Case("gemm", f"{name}-fast", shape, partial(trials.gemm, scaling=name, fast_accum=True))
        yield Case("gemm", "block", shape, partial(trials.gemm, scaling=BLOCK), peers.has_deep_gemm())


def _layers(suite: str, setup: Callable[..., Any], n: int, shapes: Shapes) -> Iterator[Case]:
    for shape in shapes or [(m, n, 4096) for m in (16, 128, 4096)]:
        for name, scaling in _LAYER_SCALINGS.items():
            yield Case(suite, name, shape, partial(setup, scaling=scaling), peers_compile=True)


def eager(shapes: Shapes) -> Iterator[Case]:
    for shape in shapes or [(16, 256, 256)]:
        for name in ("tensor", "row"):
            yield Case("eager", name, shape, partial(trials.gemm, scaling=name), eager=True, note="gemm")
        yield Case("eager", "row", shape, trials.decorated, eager=True, note="kernel")
    for case in _layers("eager", trials.linear, 4096, shapes or [(16, 4096, 4096)]):
        yield case._replace(eager=True, note="linear")


def quantize(shapes: Shapes) -> Iterator[Case]:
    scalings = {"tensor": "tensor", "row": "row", "1x128": (1, 128), "128x128": BLOCK, "mxfp8": (1, 32)}
    for shape in dict.fromkeys((m, k) for m, _, k in shapes) if shapes else [(128, 4096), (8192, 7168)]:
        yield Case("quantize", "cast", shape, trials.cast, peers_compile=True)
        for name, scaling in scalings.items():
            yield Case("quantize", name, shape, partial(trials.quantize, scaling=scaling), peers_compile=True)


def mixed(shapes: Shapes) -> Iterator[Case]:
    weights: dict[str, dict[str, Any]] = {
        "row": {"scaling": "row"},
        "block": {"scaling": BLOCK},
        "int8": {"scaling": "row", "dtype": torch.int8},
        "int4": {"scaling": (1, 128), "dtype": INT4},
        "mxfp8": {"scaling": (1, 32)},
    }
    for shape in shapes or _on_weights(1, 16, 32, 4096):
        for name, weight in weights.items():
            yield Case("mixed", name, shape, partial(trials.against_bf16, **weight))


def _uneven(rows: int, groups: int) -> tuple[int, ...]:
    """Sizes as a router with favourites makes them."""
    generator = random.Random(0)
    choices = generator.choices(range(groups), [generator.lognormvariate(0, 1) for _ in range(groups)], k=rows)
    return tuple(choices.count(group) for group in range(groups))


def grouped(shapes: Shapes) -> Iterator[Case]:
    problems = [(_uneven(m, 32), n, k) for m, n, k in shapes or [(512, 4096, 7168), (8192, 4096, 7168)]]
    if not shapes:
        even = [((rows,) * groups, 4096, 7168) for groups, rows in ((32, 16), (32, 128), (8, 4096))]
        problems = [((4,) * 128, 1536, 2048), *even, *problems]
    for sizes, n, k in problems:
        note = f"{len(sizes)} {'even' if len(set(sizes)) == 1 else 'uneven'}"
        for name, scaling in _LAYER_SCALINGS.items():
            setup = partial(trials.grouped, scaling=scaling, sizes=sizes)
            yield Case("grouped", name, (sum(sizes), n, k), setup, name == "block" and peers.has_deep_gemm(), note=note)


SUITES: dict[str, Callable[[Shapes], Iterator[Case]]] = {
    "gemm": gemm,
    "linear": partial(_layers, "linear", trials.linear, 4096),
    "mlp": partial(_layers, "mlp", trials.gated_mlp, 14336),
    "eager": eager,
    "quantize": quantize,
    "mixed": mixed,
    "grouped": grouped,
}
