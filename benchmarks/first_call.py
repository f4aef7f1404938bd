"""Times the first `gemm` of a new process, imports aside: with an empty kernel cache, and then with that cache."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor


def seconds(m: int, scaling: object) -> float:
    import cutlass.cute  # noqa: F401
    import torch
    import tvm_ffi  # noqa: F401

    import cute_fp8 as cf
    from cute_fp8.bench import trials
    from cute_fp8.bench.case import Inputs

    x, w = trials.operands(Inputs("cuda"), m, 4096, 4096, scaling)
    torch.cuda.synchronize()
    start = time.perf_counter()
    cf.gemm(x, w.T)
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    for case in ((16, "row"), (4096, (128, 128))):
        with (
            tempfile.TemporaryDirectory() as os.environ["CUTE_FP8_CACHE_DIR"],
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            cold, warm = (pool.submit(seconds, *case).result() for _ in range(2))
        print(f"M = {case[0]}, {case[1]} scales: {cold:.2f} s, and with the cache {warm * 1e3:.0f} ms", flush=True)
