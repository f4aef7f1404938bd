"""The choice of a tiling, and the result of each kind of tiling."""

import pytest
import stress_cases
from reference import check_gemm, operands

import cute_fp8 as cf
from codegen import settings
from codegen.plan import shared_memory
from cute_fp8 import devices
from mma_support import architecture

BLOCKS = (1, 128), (128, 128)


def plan_of(m, n, k, arch="sm_90a", scalings=("row", "row"), **options):
    with devices.rehearsal(devices.named_target(arch)._replace(family=None)) as sources:
        cf.gemm(*operands(m, n, k, scalings, "meta"), **options)
    module = {}
    exec(sources.pop().partition("@cute.jit")[0], module)
    return module["PLAN"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("m", [1, 200, 8192])
def test_a_chosen_tiling_fits_its_gpu(arch, m):
    plan = plan_of(m, 5120, 3072, arch, BLOCKS)
    assert plan.tiling.blocks_per_sm * shared_memory(plan).total <= architecture(arch).shared_memory
    assert plan.fits_registers()


def test_few_rows_get_narrow_tiles_and_keep_the_gpu_loading():
    tiling = plan_of(8, 2048, 8192).tiling
    assert tiling.swap and tiling.cols <= 32
    assert 2048 // tiling.rows * tiling.split >= 64  # half the GPU: the next kernel loads on the rest


def test_batch_invariance_never_splits_k():
    assert plan_of(8, 2048, 8192, batch_invariant=True).tiling.split == 1


@pytest.mark.parametrize(
    ("config", "arch", "reason"),
    [
        (cf.Config(256, 256), "sm_90a", "registers"),
        (cf.Config(128, 100, False), "sm_90a", "multiples of 8"),
        (cf.Config(128, 128, stages=9), "sm_90a", "shared memory"),
        (cf.Config(cluster_m=4, split_k=4), "sm_90a", "up to 8 thread blocks"),
        (cf.Config(teams=2), "sm_90a", "two teams need"),
        (cf.Config(split_k=2, stream_k=True), "sm_90a", "stream-K needs"),
        (cf.Config(split_k=2), "sm_89", "warp kernels have no"),
    ],
)
def test_an_impossible_config_is_refused_with_the_reason(config, arch, reason):
    with pytest.raises(cf.BackendUnsupported, match=reason):
        plan_of(512, 512, 512, arch, config=config)


@pytest.mark.parametrize("field", [{"tile_m": 0}, {"split_k": -1}, {"tile_n": 64.5}, {"depth": "2"}, {"stream_k": 3}])
def test_a_config_of_nonsense_is_refused_by_name(field):
    with pytest.raises(ValueError, match=f"config.{next(iter(field))} is"):
        plan_of(512, 512, 512, config=cf.Config(**field))
    with pytest.raises(ValueError, match=f"config.{next(iter(field))} is"):
        cf.kernel(backend="cute", config=cf.Config(**field))(plan_of)


@pytest.mark.gpu
@pytest.mark.skipif(settings.family() == "warp", reason="the warp family has few of these tilings")
@pytest.mark.parametrize("name", [name for name, recipe in stress_cases.VARIANTS.items() if recipe.form == "matrix"])
def test_each_kind_of_tiling_over_several_waves(name):
    recipe = stress_cases.VARIANTS[name]
    a, b = operands(2100, 2312, 2960, recipe.scalings, "cuda", recipe.dtypes, recipe.scale_dtype)
    check_gemm(a, b, fast_accum=recipe.fast_accum, config=recipe.config)
