"""Fill the kernel cache for some weights, so that no first call waits for the compiler. Needs no GPU."""

import argparse
from typing import Any

import torch

import cute_fp8 as cf
from codegen import settings
from cute_fp8 import devices
from cute_fp8.cli import arguments

_SCALINGS: dict[str, Any] = {"tensor": "tensor", "row": "row", "block": (128, 128), "mxfp8": (1, 32)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", nargs="+", type=arguments.shape("NK"), metavar="NxK", help="the shape of each weight")
    add("--scaling", nargs="+", action="extend", choices=_SCALINGS, help="of the weights (default: row)")
    add("--min-m", type=arguments.positive, default=1, help="the fewest rows of an input (default: 1)")
    add("--max-m", type=arguments.positive, default=16384, help="the most (default: 16384)")
    add("--dtype", choices=("bfloat16", "float16"), default="bfloat16", help="of inputs and outputs")
    add("--bias", action="store_true", help="the layers have a bias")
    add("--weight-only", action="store_true", help="inputs are not quantized")
    arguments.add_arch(parser)
    add("--sm-count", type=arguments.positive, help="the card's multiprocessors (default: a common card's)")
    arguments.add_jobs(parser)


def run(options: argparse.Namespace) -> int:
    target = devices.chosen_target(options.arch, options.sm_count)
    done = cf.precompile(
        options.weights,
        scaling=[_SCALINGS[name] for name in options.scaling or ["row"]],
        m=range(options.min_m, options.max_m + 1),
        dtype=getattr(torch, options.dtype),
        bias=options.bias,
        weight_only=options.weight_only,
        arch=target.arch,
        sm_count=target.sm_count,
        jobs=options.jobs,
    )
    print(
        f"{done.kernels} kernels for {target.arch} with {target.sm_count} SMs are in {settings.cache_dir()}; "
        f"{done.compiled} of them are new."
    )
    return 0
