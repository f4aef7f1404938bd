"""Times each interface and awkward layouts on ragged shapes, and other types on a square. All have row scales."""

import argparse
import sys
from functools import partial

import torch

import cute_fp8 as cf
from cute_fp8.bench import peers, trials
from cute_fp8.bench.case import Case, Trial, real
from cute_fp8.cli import bench, exit_status

RAGGED = [(7, 1200, 2000), (45, 9104, 3312), (333, 5008, 3056), (3001, 3504, 1808)]  # torch needs multiples of 16


def with_torch(x_data, x_scale, w_data, w_scale, bias=None):
    return torch._scaled_mm(x_data, w_data.T, x_scale, w_scale.T, bias, out_dtype=torch.bfloat16)


def scaled_mm(inputs, m, n, k):
    x, w = trials.operands(inputs, m, n, k, "row")
    return trials.product(partial(cf.scaled_mm, x.data, w.data.T, x.scale, w.scale.T, out_dtype=torch.bfloat16), x, w)


def torch_linear(x, w_data, w_scale):
    return with_torch(*peers.quantize(x.contiguous(), "row"), w_data, w_scale)


def call(layer, x):
    return layer(x)


def module(inputs, m, n, k, *, compiled=False, transposed=False):
    """The peer is compiled as a whole."""
    x, w = inputs.normal(k, m).T if transposed else inputs.normal(m, k), inputs.weight((n, k), "row")
    layer = cf.nn.Linear.from_quantized(w)
    return Trial(
        partial(peers.compiled(call), layer, x) if compiled else partial(layer, x),
        {"torch": partial(peers.compiled(torch_linear), x, w.data, w.scale)},
        lambda rows: real(x, rows) @ real(w).T,
        trials.QUANTIZED,
    )


def relaid(inputs, m, n, k, *, left=None, right=None):
    """torch is given contiguous copies, made in each call, of operands whose layout it refuses."""
    x, w = trials.operands(inputs, m, n, k, "row")
    a, b = (cf.ScaledTensor(lay(t.data), t.scale, "row") if lay else t for t, lay in ((x, left), (w, right)))

    def theirs():
        a_data, b_data = (t.data if t.data.stride(1) == 1 else t.data.contiguous() for t in (a, b))
        return with_torch(a_data, a.scale, b_data, b.scale)

    return Trial(partial(cf.gemm, a, b.T), {"torch": theirs}, lambda rows: real(x, rows) @ real(w).T)


def column_major(data):
    return data.T.contiguous().T


def sliced(data):
    return data.new_empty(len(data), data.size(1) + 48)[:, 32:-16].copy_(data)


def biased(inputs, m, n, k):
    (x, w), bias = trials.operands(inputs, m, n, k, "row"), inputs.normal(n)
    return Trial(
        partial(cf.gemm, x, w.T, bias=bias),
        {"torch": partial(with_torch, x.data, x.scale, w.data, w.scale, bias)},
        lambda rows: real(x, rows) @ real(w).T + bias,
    )


def fp16_out(inputs, m, n, k):
    trial = trials.gemm(inputs, m, n, k, scaling="row")
    return trial._replace(ours=partial(trial.ours, out_dtype=torch.float16), peers={"BF16 out": trial.ours})


def cases(suite, setups, shapes, *, eager=False, usual=RAGGED):
    for shape in shapes or usual:
        for name, setup in setups.items():
            compiles = getattr(setup, "func", setup) in (module, trials.linear)
            yield Case(suite, name, shape, setup, compiles, eager)


INTERFACES = {
    "gemm": partial(trials.gemm, scaling="row"),
    "scaled_mm": scaled_mm,
    "kernel": trials.decorated,
    "linear": partial(trials.linear, scaling="row"),
    "module": module,
    "compiled": partial(module, compiled=True),
}
LAYOUTS = {
    "slices": partial(relaid, left=sliced, right=sliced),
    "column-major-a": partial(relaid, left=column_major),
    "row-major-b": partial(relaid, right=column_major),
    "column-major-x": partial(module, transposed=True),
    "bias": biased,
}
TYPES = {"fp16-out": fp16_out, "against-bf16": partial(trials.against_bf16, scaling="row", both=True)}
SUITES = {
    "graph": partial(cases, "in a graph", INTERFACES),
    "eager": partial(cases, "eager", INTERFACES, eager=True),
    "layouts": partial(cases, "layouts", LAYOUTS),
    "types": partial(cases, "types", TYPES, usual=[(4096,) * 3]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    bench.add_arguments(parser, SUITES, default="all")
    sys.exit(exit_status(bench.run, parser.parse_args()))
