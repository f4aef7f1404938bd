"""A long mix of launches on two streams. Each result must have the bits of a first one that agreed with FP64."""

import collections
import functools
import os
import random
from pathlib import Path

import torch
from reference import E4M3, assert_grouped, assert_product, experts, operands, scaled
from stress_cases import BF16, BITS, BLOCK

import cute_fp8 as cf

ROW = ("row", "row")
_BURST = 500  # calls that are queued with none of torch's kernels between them
_STALL = 10_000_000  # cycles for which a stream waits, so that its kernels then run back to back
_HOST_SLACK = 16 << 20  # bytes by which Python's and the driver's own pools may grow


def _gemm(sizes, scalings, device, dtypes=(E4M3, E4M3), **options):
    a, b = operands(*sizes, scalings, device, dtypes)
    return lambda: cf.gemm(a, b, **options), lambda out: assert_product(out, a, b)


def _linear(sizes, scalings, device):
    m, n, k = sizes
    x, weight = torch.randn(m, k, device=device).to(BF16), scaled((n, k), scalings[1], device)
    return lambda: cf.linear(x, weight), lambda out: assert_product(out, cf.quantize(x, scalings[0]), weight.T)


def _fresh_weight(sizes, device):
    """The kernel just before the product writes its weight, in memory that another weight has just left."""
    m, n, k = sizes
    a, weight = scaled((m, k), "row", device), torch.randn(n, k, device=device).to(BF16)
    return lambda: cf.gemm(a, cf.quantize(weight).T), lambda out: assert_product(out, a, cf.quantize(weight).T)


def _quantize(shape, scaling, device):
    x = torch.randn(shape, device=device).to(BF16)

    def check(out):
        assert torch.equal(_bits(out).cpu(), _bits(cf.quantize(x.cpu(), scaling).data)), "the CPU gives other codes"

    return lambda: cf.quantize(x, scaling).data, check


def _grouped(sizes, scalings, device):
    a, b, offs = experts(sizes, scalings, device, tail=3)
    return lambda: cf.grouped_gemm(a, b, offs), lambda out: assert_grouped(out, a, b, offs)


# Each takes a device, and gives a call on new random inputs and a check of its result.
JOBS = {
    "gemm": functools.partial(_gemm, (300, 520, 400), ROW, batch_invariant=True),
    "block gemm": functools.partial(_gemm, (133, 1000, 656), BLOCK),
    "split-K": functools.partial(_gemm, (16, 1024, 4096), ROW, config=cf.Config(split_k=4)),
    "block split-K": functools.partial(_gemm, (5, 576, 2048), BLOCK, config=cf.Config(split_k=2)),
    "stream-K": functools.partial(_gemm, (1100, 2048, 640), BLOCK, config=cf.Config(128, 128, stream_k=True)),
    "mixed": functools.partial(_gemm, (9, 1024, 1024), (None, "row"), dtypes=(BF16, E4M3)),
    "linear": functools.partial(_linear, (16, 2048, 1024), ROW),
    "block linear": functools.partial(_linear, (33, 1024, 1536), BLOCK),
    "fresh weight": functools.partial(_fresh_weight, (16, 2048, 1024)),
    "quantize": functools.partial(_quantize, (133, 1024), (1, 128)),
    "two-pass quantize": functools.partial(_quantize, (300, 1024), "tensor"),
    "grouped": functools.partial(_grouped, (62, 0, 257, 3), BLOCK),
}


def _bits(x):
    return x.view(BITS[x.itemsize])


def checked(name, device):
    """A call and its right result, or None if this kernel family cannot split or stream K."""
    call, check = JOBS[name](device)
    try:
        out = call()
    except cf.BackendUnsupported:
        if name.endswith("-K"):
            return None
        raise
    check(out)
    return call, _bits(out)


class _Lane:
    """A stream, with two sets of inputs for each job, a graph of all jobs, and a count of each job's wrong elements."""

    def __init__(self, names, device, rng):
        self.stream = torch.cuda.Stream() if device == "cuda" else None
        self.work = [(name, *job) for name in names * 2 if (job := checked(name, device))]
        self.wrong = {name: torch.zeros((), dtype=torch.int64, device=device) for name, _, _ in self.work}
        self.results = collections.defaultdict(list)
        order = rng.sample(range(len(self.work)), len(self.work))
        self.replay = functools.partial(self._all, order)
        if self.stream is not None:
            self.replay()  # loads torch's kernels too
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.replay()
            self.replay = graph.replay

    def enter(self):
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)

    def call(self, at):
        self.results[at].append(self.work[at][1]())

    def audit(self, results):
        """Also poisons the results, or a kernel that wrote nothing would find the right values in reused memory."""
        for at, outs in results.items():
            name, _, right = self.work[at]
            outs = [_bits(out) for out in outs]
            self.wrong[name].add_((torch.stack(outs) != right).sum())
            for out in outs:
                out.fill_(-1)
        results.clear()

    def _all(self, order):
        self.audit({at: [self.work[at][1]()] for at in order})


def _burst(lanes, calls, rng):
    for lane in lanes:
        lane.enter()
        if lane.stream is not None:
            torch.cuda._sleep(_STALL)
    for _ in range(calls):
        lane = rng.choice(lanes)
        lane.enter()
        if rng.random() < 0.02:
            lane.replay()
        else:
            lane.call(rng.randrange(len(lane.work)))
    for lane in lanes:
        lane.enter()
        lane.audit(lane.results)


def _memory(device):
    """Bytes in the GPU's tensors, and in this process on the host."""
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return torch.cuda.memory_allocated() if device == "cuda" else 0, host


def soak(launches, seed, device, names=tuple(JOBS)):
    """Makes this many calls and replays. Raises if an element was wrong or memory grew, and else returns a summary."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lanes = [_Lane(list(names), device, rng) for _ in range(2)]
    bursts, readings = [min(_BURST, launches - done) for done in range(0, launches, _BURST)], []
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    with torch.cuda.stream(lanes[0].stream):  # restores the caller's stream
        for at, calls in enumerate(bursts):
            _burst(lanes, calls, rng)
            wait()
            if at in (len(bursts) // 4, len(bursts) - 1):
                readings.append(_memory(device))
    wrong = {name: count for name in lanes[0].wrong if (count := sum(int(lane.wrong[name]) for lane in lanes))}
    assert not wrong, f"wrong elements: {wrong}"
    tensors, host = (last - first for first, last in zip(readings[0], readings[-1], strict=True))
    growth = f"memory grew by {tensors} bytes on the GPU and {host} on the host"
    assert tensors <= 0 and host <= _HOST_SLACK, growth
    return f"{launches} launches of {', '.join(lanes[0].wrong)}: no wrong element; {growth}"
