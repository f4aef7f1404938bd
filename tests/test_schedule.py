"""Which thread block takes which steps of which tile, and stream-K, where two of them share a tile."""

import collections
import itertools
from types import SimpleNamespace

import pytest
import torch
from cutlass import Int32, Int64, cute
from cutlass.cute.runtime import from_dlpack
from reference import E4M3, assert_product, operands, problem_of

import cute_fp8 as cf
from codegen import backend, selection, settings
from codegen.device.context import Arguments, Context, quotient
from codegen.device.control import Variable
from codegen.device.schedule import tiles
from codegen.problem import Target
from codegen.sizes import reciprocal

ROW, BLOCK = ("row", "row"), ((1, 128), (128, 128))
AWKWARD = 1100, 4000, 1200  # about 2.3 waves of 128 × 128 tiles on an H100
ON_HOPPER = pytest.mark.skipif(settings.family() == "warp", reason="the warp family has no stream-K")


def planned(shape, config):
    problem = problem_of(lambda: cf.gemm(*operands(*shape, ROW, "meta")), Target("sm_90a", 132))
    request = backend.request_of(problem, config)
    plan = request.plan._replace(tiling=selection.choose(request, shape[0]))
    return plan, backend.launchable(problem, plan)


def walker(plan):
    """The device's own schedule, compiled for the CPU. It lists one cluster's work."""

    @cute.jit(preprocess=False)
    def walk(out: cute.Tensor, words: Int64, cluster: Int32):
        context = SimpleNamespace(plan=plan, tiling=plan.tiling, cluster=cluster, cluster_row=0, cluster_col=0)
        context.sizes, context.split_rank = Arguments.on_host(plan, words, [], [], 0, 0).sizes, 0
        context.step_range = lambda *args: Context.step_range(context, *args)
        line = Variable(Int32(0))
        for work in tiles(context):
            for at, value in enumerate((work.origin["m"], work.origin["n"], *work.steps(context, 0))):
                out[line.get(), at] = Int32(value)
            line.set(line.get() + 1)

    out = torch.empty(1000, 4, dtype=torch.int32)
    compiled = cute.compile(walk, from_dlpack(out), Int64(0), Int32(0), options="--gpu-arch sm_90a")

    def work_of(words, cluster):
        words = torch.tensor(words)
        compiled(from_dlpack(out.fill_(-1)), words.data_ptr(), cluster)
        return out[out[:, 0] >= 0].tolist()

    return work_of


@pytest.mark.parametrize("stream_k", [False, True])
def test_each_step_of_each_tile_is_taken_once_and_in_order(stream_k):
    """With the longest K, M = 5000 has four equal bands, and M = 5200 a shorter last one."""
    config, work_of, shared = cf.Config(128, 128, False, 1, 1, 1, depth=1, stream_k=stream_k), None, 0
    for m, n, k in itertools.product((1, 1100, 5000, 5200), (100, 4000), (100, 1200, 20000)):
        plan, launchable = planned((m, n, k), config)
        work_of = work_of or walker(plan)
        steps, takers = collections.defaultdict(list), collections.defaultdict(list)
        for cluster in range(launchable.words[3]):
            for row, col, first, last in work_of(launchable.words, cluster):
                steps[row, col] += range(first, last)
                takers[row, col].append(cluster)
        whole = list(range(-(-k // 128)))
        assert steps == dict.fromkeys(itertools.product(range(0, m, 128), range(0, n, 128)), whole)
        assert all(each in ([each[0]], [each[0], each[0] + 1]) for each in takers.values())
        shared += sum(len(each) == 2 for each in takers.values())
    assert bool(shared) == stream_k


def test_reciprocals_divide_exactly():
    @cute.jit(preprocess=False)
    def divide(out: cute.Tensor, top: Int32, inverse: Int64):
        out[0] = quotient(top, None, inverse)

    out = torch.empty(1, dtype=torch.int32)
    compiled = cute.compile(divide, from_dlpack(out), Int32(0), Int64(0), options="--gpu-arch sm_90a")
    for bottom in (1, 2, 3, 7, 132, 65537, 2**30 + 1, 2**31 - 1):
        last = (2**31 - 1) // bottom * bottom
        for top in (0, bottom - 1, bottom, last - 1, last, 2**31 - 1):
            compiled(from_dlpack(out), top, reciprocal(bottom))
            assert out.item() == top // bottom


@pytest.mark.parametrize("tile", [(128, 128), (192, 128), (128, 256)])
def test_the_workspace_stays_under_16_mib(tile):
    _, launchable = planned((1100, 4096, 4096), cf.Config(*tile, False, 2, 1, stream_k=True))
    assert 0 < launchable.workspace < 16 << 20


@pytest.mark.parametrize("shape", [(128, 4096, 4096), (1536, 5632, 4096), (*AWKWARD[:2], 0)])
def test_nothing_is_handed_on_in_one_wave_in_full_waves_or_without_k(shape):
    assert planned(shape, cf.Config(128, 128, False, 2, 1, stream_k=True))[1].workspace == 0


@pytest.mark.gpu
@ON_HOPPER
@pytest.mark.parametrize(
    ("scalings", "dtypes", "fast_accum"),
    [(ROW, (E4M3, E4M3), True), (BLOCK, (E4M3, E4M3), False), ((None, "row"), (torch.bfloat16, E4M3), False)],
    ids=["fast", "block", "mixed"],
)
def test_stream_k_changes_no_bit(scalings, dtypes, fast_accum):
    a, b = operands(*AWKWARD, scalings, "cuda", dtypes)
    options = {"out_dtype": torch.float32, "fast_accum": fast_accum}
    whole, shared = (cf.gemm(a, b, config=cf.Config(128, 128, split_k=1, stream_k=s), **options) for s in (False, True))
    assert_product(shared, a, b)
    assert torch.equal(whole, shared)


@pytest.mark.gpu
@ON_HOPPER
def test_stream_k_never_finds_stale_sums_in_graphs_or_on_two_streams():
    pairs, config = [operands(*AWKWARD, BLOCK, "cuda") for _ in range(2)], cf.Config(128, 128, stream_k=True)
    expected = [cf.gemm(*pair, config=config) for pair in pairs]
    for pair, out in zip(pairs, expected, strict=True):
        assert_product(out, *pair)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = [cf.gemm(*pairs[i % 2], config=config) for i in range(4)]
    streams, eager = [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for i in range(40):
        graph.replay()
        with torch.cuda.stream(streams[i // 3 % 2]):
            eager.append(cf.gemm(*pairs[i % 2], config=config))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected[i % 2]) for outs in (replayed, eager) for i, out in enumerate(outs))
