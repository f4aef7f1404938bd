"""Quantize, multiply and check the error; on a GPU, time the product beside torch's."""

import argparse
import time
from functools import partial

import torch

import cute_fp8 as cf
from codegen import compiler
from cute_fp8 import devices

_TOLERANCE = 0.05  # E4M3 keeps four significant bits of each operand


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo has no options."""


def run(options: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available()
    device, size = ("cuda", 4096) if on_gpu else ("cpu", 512)
    print(f"On the {torch.cuda.get_device_name()}." if on_gpu else "There is no GPU, so this runs on the CPU.")

    x, weight = torch.randn(2, size, size, dtype=torch.bfloat16, device=device)
    a, w = cf.quantize(x, "row"), cf.quantize(weight, "row")
    print(f"Quantized two {size} x {size} BF16 matrices to E4M3, with a scale for each row.")
    exact = x.double() @ weight.double().T
    error = ((cf.gemm(a, w.T) - exact).norm() / exact.norm()).item()
    print(f"Their product is {error:.1%} from that of the unquantized matrices; E4M3 should cost about 3.7%.")
    if not error < _TOLERANCE:
        raise RuntimeError("the product is wrong; please report this with the output of `cute-fp8 info`")

    if on_gpu:
        return _race(size)
    target = devices.named_target("sm_90a")
    with devices.rehearsal(target) as sources:
        cf.gemm(a.to("meta"), w.to("meta").T)
    start = time.perf_counter()
    code = sum(len(compiler.compile_object(source, target.arch)) for source in sources)
    seconds = time.perf_counter() - start
    print(f"Compiled its {target.arch} kernel for an H100, without running it: {code // 1024} KiB in {seconds:.1f} s.")
    return 0


def _race(size: int) -> int:
    from cute_fp8.bench import case, timing, trials

    timer = timing.Timer()
    for m in (16, size):
        result = timer.measure(case.Case("gemm", "row", (m, size, size), partial(trials.gemm, scaling="row")))
        if case.OURS in result.problems:
            raise RuntimeError(result.problems[case.OURS])
        times = result.microseconds
        peer = f"{times['torch']:.1f} us ({result.ratio:.2f}x ours)" if result.ratio else "cannot run it on this GPU"
        print(f"{m:>4} x {size} x {size}: cf.gemm {times[case.OURS]:.1f} us, torch._scaled_mm {peer}")
    return 0
