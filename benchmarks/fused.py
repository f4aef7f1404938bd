"""Times the examples' kernels: beside `torch.compile` around the best peer, and beside `cf.gemm`."""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import cute_fp8 as cf
from cute_fp8.bench import peers, trials
from cute_fp8.bench.case import BLOCK, Case, Trial, real
from cute_fp8.cli import bench, exit_status

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
from bias_gelu import bias_gelu
from block_scales import block_scales
from fp8_gemm import fp8_gemm
from swiglu import swiglu
from swiglu_quantized import swiglu_quantized


def plain(inputs, m, n, k, *, against_gemm=False):
    x, w = (inputs.normal(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    one = torch.ones((), device=inputs.device)
    trial = trials.product(partial(fp8_gemm, x, w.T), *(cf.ScaledTensor(data, one, "tensor") for data in (x, w)))
    return trial._replace(peers={"cf.gemm": partial(cf.gemm, x, w.T)}) if against_gemm else trial


def blocks(inputs, m, n, k, *, against_gemm=False):
    x, w = trials.operands(inputs, m, n, k, BLOCK)
    trial = trials.product(partial(block_scales, x.data, w.data, x.scale, w.scale), x, w)
    return trial._replace(peers={"cf.gemm": partial(cf.gemm, x, w.T)}) if against_gemm else trial


def gelu(inputs, m, n, k, *, against_gemm=False):
    """Torch adds the bias inside its product. `cf.gemm` does not store the pre-activation."""
    (x, w), bias = trials.operands(inputs, m, n, k, "row"), inputs.normal(n)
    arguments = (x.data, w.data, x.scale[:, 0], w.scale[:, 0], bias)

    def with_torch():
        before = torch._scaled_mm(x.data, w.data.T, x.scale, w.scale.T, bias, out_dtype=torch.bfloat16)
        return peers.compiled(_gelu)(before)

    with_gemm = partial(cf.gemm, x, w.T, bias=bias, activation="gelu")
    return Trial(
        lambda: bias_gelu(*arguments)[0],
        {"cf.gemm": with_gemm} if against_gemm else {"torch": with_torch},
        lambda rows: F.gelu(real(x, rows) @ real(w).T + bias),
    )


def _gelu(x):
    return F.gelu(x)


def gated(inputs, m, n, k, *, quantized=False):
    x, both = trials.operands(inputs, m, 2 * n, k, "row")
    (gate, up), x_scale, w_scale = both.data.chunk(2), x.scale[:, 0], both.scale.view(2, n)
    multiply = partial(peers.products(both)["torch"], x.data, x.scale)

    def exact(rows):
        return peers.swiglu(real(x, rows) @ real(both).T)

    if not quantized:
        ours = partial(swiglu, x.data, gate.T, up.T, x_scale, *w_scale)
        return Trial(ours, {"torch": lambda: peers.compiled(peers.swiglu)(multiply())}, exact)
    return Trial(
        lambda: cf.ScaledTensor(*swiglu_quantized(x.data, gate, up, x_scale, w_scale), (1, 128)),
        {"torch": lambda: cf.ScaledTensor(*peers.compiled(peers.quantized_swiglu)(multiply(), (1, 128)), (1, 128))},
        exact,
        trials.QUANTIZED,
    )


def cases(suite, setups, shapes):
    for shape in shapes or [(4096, 4096, 4096), (4096, 14336, 4096)]:
        for name, setup in setups.items():
            yield Case(suite, name, shape, setup, peers_compile=True)


PRODUCTS = {"fp8_gemm": plain, "bias_gelu": gelu, "block_scales": blocks}
FUSED = {**PRODUCTS, "swiglu": gated, "swiglu_quantized": partial(gated, quantized=True)}
SUITES = {
    "peers": partial(cases, "peers", FUSED),
    "gemm": partial(cases, "against cf.gemm", {name: partial(f, against_gemm=True) for name, f in PRODUCTS.items()}),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    bench.add_arguments(parser, SUITES, default="all")
    sys.exit(exit_status(bench.run, parser.parse_args()))
