"""Seeded random products. A recipe fixes what a kernel is compiled for, and each of its cases draws the rest."""

import functools
import itertools
import math
import random
from typing import Any, NamedTuple

import torch
from reference import ACTIVATIONS, E4M3, E5M2, E8M0, assert_grouped, assert_product, problem_of, scaled

import cute_fp8 as cf
from codegen import backend
from cute_fp8 import devices

BF16, FP16, FP32 = REALS = torch.bfloat16, torch.float16, torch.float32
BLOCK, MX = ((1, 128), (128, 128)), ((1, 32), (1, 32))
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # a value of -1 is NaN in every floating-point type
_CONFIG_CHOICES = {
    "tile_m": (8, 16, 24, 32, 48, 64, 64, 96, 128, 128, 192, 256),
    "tile_n": (8, 16, 40, 64, 64, 80, 112, 128, 128, 160, 192, 208, 256),
    "swap": (False, True),
    "cluster_m": (1, 2, 2, 4),
    "cluster_n": (1, 2, 2, 4),
    "split_k": (1, 1, 2, 3, 4, 6, 8),
    "warpgroups": (1, 2, 3),
    "teams": (1, 2),
    "blocks_per_sm": (1, 2),
    "stages": (2, 3, 4, 5),
    "depth": (1, 2),
    "stream_k": (False, True),
}


class Recipe(NamedTuple):
    dtypes: tuple = (E4M3, E4M3)
    scalings: tuple = ("row", "row")  # the second is that of the (N, K) weight
    scale_dtype: torch.dtype = FP32
    form: str = "matrix"  # or "batches", "shared a", "shared b", "groups"
    bias: Any = None  # a dtype, as is the residual
    activation: Any = None
    residual: Any = None
    out_dtype: torch.dtype = BF16
    out_transposed: bool = False
    out_aligned: bool = True  # the residual's lines too
    fast_accum: bool = False
    config: cf.Config = cf.Config()


class Sizes(NamedTuple):
    m: int
    n: int
    k: int
    count: int  # of batches or groups


_WHOLE_K = functools.partial(cf.Config, split_k=1)
VARIANTS = {
    "plain": Recipe(bias=BF16, activation="gelu", residual=BF16, config=_WHOLE_K(128, 128, False, 1, 1)),
    "swap": Recipe(config=_WHOLE_K(16, swap=True, blocks_per_sm=1)),
    "split-K": Recipe(bias=FP32, config=cf.Config(16, swap=True, split_k=4)),
    "wide split-K": Recipe(scalings=BLOCK, config=cf.Config(128, 128, False, split_k=3)),
    "cluster along M": Recipe(config=_WHOLE_K(128, 128, False, 2, 1)),
    "cluster along N": Recipe(scalings=BLOCK, config=_WHOLE_K(128, 128, False, 1, 2)),
    "teams": Recipe(fast_accum=True, config=cf.Config(teams=2)),
    "stream-K": Recipe(scalings=BLOCK, bias=FP32, config=cf.Config(64, 16, False, 2, 1, stream_k=True)),
    "fast stream-K": Recipe(fast_accum=True, config=cf.Config(16, 64, True, 1, 1, stream_k=True)),
    "two blocks": Recipe(config=_WHOLE_K(blocks_per_sm=2, depth=2)),
    "block scales": Recipe(scalings=BLOCK, out_dtype=FP32, out_aligned=False, config=_WHOLE_K(256, 128, False)),
    "swapped block scales": Recipe(scalings=BLOCK, config=cf.Config(16, swap=True, split_k=2)),
    "MXFP8": Recipe(scalings=MX, scale_dtype=E8M0),
    "mixed": Recipe((BF16, E4M3), (None, "row"), config=cf.Config(tile_m=16)),
    "mixed blocks": Recipe((FP16, torch.int8), (None, (1, 128)), config=_WHOLE_K(tile_m=128)),
    "INT4": Recipe((BF16, torch.int4), (None, (1, 128)), config=cf.Config(tile_m=16)),
    "batches": Recipe((E5M2, E4M3), ("tensor", "tensor"), form="batches", out_transposed=True),
    "groups": Recipe(form="groups", bias=FP32, config=cf.Config(16, swap=True)),
    "groups with blocks": Recipe(scalings=BLOCK, form="groups", config=cf.Config(128, 128, False)),
}


def random_recipe(rng):
    """Its config is left to `pinned`."""
    pick = rng.choice
    dtypes = pick([E4M3, E4M3, E5M2]), pick([E4M3, E4M3, E5M2])
    every = [None, "tensor", "row", (1, 128), (128, 128), (1, 32), (1, 64), (64, 256)]
    scalings = pick([("tensor", "tensor"), ("row", "row"), BLOCK, MX, *[(pick(every), pick(every))] * 2])
    if rng.random() < 0.3:
        wide = pick([BF16, FP16])
        narrow = pick([wide, E4M3, E4M3, E5M2, torch.int8, torch.uint8, torch.int4, torch.int4])
        dtypes, scalings = (wide, narrow), (None, scalings[1] or ("row" if narrow == torch.int4 else None))
        if rng.random() < 0.2:
            dtypes, scalings = dtypes[::-1], scalings[::-1]
    form = pick(["matrix"] * 5 + ["batches", "shared a", "shared b", "groups", "groups"])
    integers = not all(dtype.is_floating_point for dtype in dtypes)  # whose sums may overflow FP16
    return Recipe(
        dtypes=dtypes,
        scalings=scalings,
        scale_dtype=pick([FP32, FP32, FP32, BF16, FP16, E8M0]),
        form=form,
        bias=pick([None, None, *REALS]),
        activation=pick([None, None, *ACTIVATIONS]),
        residual=None if form == "groups" else pick([None] * 4 + [*REALS]),
        out_dtype=pick([BF16, FP32] if integers else REALS),
        out_transposed=rng.random() < 0.15,
        out_aligned=rng.random() < 0.7,
        fast_accum=not any(isinstance(scaling, tuple) for scaling in scalings) and rng.random() < 0.5,
    )


def random_sizes(rng, recipe, largest):
    """Mostly small or next to a tile's edge, and now and then with more tiles than the GPU has room for."""

    def size(least, most):
        value = round(math.exp(rng.uniform(math.log(least), math.log(max(most, least)))))
        edge = rng.choice([1, 1, 1, 16, 64, 128])
        return value if edge == 1 else -(-value // edge) * edge + rng.choice([-1, 0, 0, 1])

    count = 1 if recipe.form == "matrix" else rng.randint(2, 40 if recipe.form == "groups" else 5)
    least = largest // 3 if rng.random() < 0.2 else 2
    rows = 1 if recipe.form == "groups" else count
    m, n = size(max(least // rows, 2), largest // rows), size(least, largest)
    k = size(rng.choice([2, 100]), min(largest, 2 * largest**2 // (count * n)))
    if recipe.residual and recipe.out_aligned:
        n += n % 2  # an odd N reads the residual with another kernel
    return Sizes(m, n, k, count)


def pinned(recipe, rng, largest, wanted=None):
    """The recipe with every field of its config set, so that one kernel serves all of its cases.

    Some fields come from `wanted` or, if the back end refuses that, are drawn. The cost model chooses the others.
    """
    case = Case(recipe._replace(config=cf.Config()), random_sizes(rng, recipe, largest), rng, "meta")
    problem = problem_of(case.launch, devices.chosen_target())
    drawn = (
        cf.Config(**{field: rng.choice(values) for field, values in _CONFIG_CHOICES.items() if rng.random() < 0.4})
        for _ in range(100)
    )
    for config in itertools.chain([wanted] if wanted else [], drawn):
        try:
            return recipe._replace(config=backend.specialize(problem, config).config)
        except cf.BackendUnsupported:
            continue
    return recipe._replace(config=backend.specialize(problem).config)


class Case:
    """The arguments of one call, each a view into a buffer of NaN.

    A `tight` case has buffers with nothing to spare, so that a sanitizer sees a stray access. It makes them on the CPU.
    """

    def __init__(self, recipe, sizes, rng, device, tight=False):
        self.recipe, self.sizes, self.rng, self.device, self.tight = recipe, sizes, rng, device, tight
        self.layouts = {}
        source = "cpu" if tight and device != "meta" else device
        m, n, k, count = sizes
        form, (a_dtype, b_dtype) = recipe.form, recipe.dtypes
        a_batch, b_batch = (count,) * (form in ("batches", "shared b")), (count,) * (form not in ("matrix", "shared b"))
        shape = (m, n) if form in ("matrix", "groups") else (count, m, n)

        self.a = self._operand("a", scaled((*a_batch, m, k), recipe.scalings[0], source, a_dtype, recipe.scale_dtype))
        weight = scaled((*b_batch, n, k), recipe.scalings[1], source, b_dtype, recipe.scale_dtype)
        self.b = self._operand("weight", weight).mT
        self.epilogue = {"activation": recipe.activation}
        if recipe.bias:
            bias = torch.randn((count, n) if form == "groups" else (n,), device=source).to(recipe.bias)
            self.epilogue["bias"] = self._placed("bias", bias, aligned=rng.random() < 0.5)[0]
        # Whether batches can run as one tall product depends on their strides, and decides the kernel.
        lines = {"aligned": recipe.out_aligned, "stacked": form == "shared b"}
        if recipe.residual:
            residual = torch.randn(shape, device=source).to(recipe.residual)
            self.epilogue["residual"] = self._placed("residual", residual, **lines)[0]
        blank = torch.full(shape, math.nan, dtype=recipe.out_dtype, device=source)
        self.out, self.buffer = self._placed("out", blank, transposed=recipe.out_transposed, margin=3, **lines)
        self.offs = ()
        if form == "groups":
            ends = sorted(rng.choice([0, m, *[rng.randint(0, m)] * 6]) for _ in range(count))
            self.layouts["offs"] = ends
            self.offs = (torch.tensor(ends, dtype=torch.int32).to(device),)

    def __str__(self):
        return f"{self.recipe}\n{self.sizes}; strides and offsets: {self.layouts}"

    def launch(self):
        function = cf.grouped_gemm if self.offs else cf.gemm
        options = {"fast_accum": self.recipe.fast_accum, "config": self.recipe.config}
        function(self.a, self.b, *self.offs, out=self.out, **self.epilogue, **options)

    def check(self):
        (assert_grouped if self.offs else assert_product)(self.out, self.a, self.b, *self.offs, **self.epilogue)
        self.out.view(self.buffer.dtype).fill_(-1)
        touched = int((self.buffer != -1).sum())
        assert not touched, f"{touched} elements outside the output were written"

    def _operand(self, name, x):
        """One in five has a layout that must be copied."""
        luck = 1 if self.tight else self.rng.random()
        layout = {"aligned": luck > 0.1, "transposed": 0.08 < luck < 0.2, "stacked": self.recipe.form == "shared b"}
        if isinstance(x, torch.Tensor):
            return self._placed(name, x, **layout)[0]
        across = x.scale.dim() >= 2 and not layout["stacked"] and self.rng.random() < 0.5
        scale = self._placed(f"{name}.scale", x.scale, self.rng.random() < 0.5, across, layout["stacked"])[0]
        data = self._placed(name, x.data, **layout)[0]
        if x.dtype == torch.int4:
            return cf.ScaledTensor.from_int4(data, scale, x.scaling, k=x.shape[-1])
        return cf.ScaledTensor(data, scale, x.scaling)

    def _placed(self, name, x, aligned=True, transposed=False, stacked=False, margin=2):
        """A copy of `x` with gaps between lines and, unless `stacked`, batches; and its buffer, as integers."""
        if transposed:
            view, buffer = self._placed(f"{name}.mT", x.mT, aligned, margin=margin)
            return view.mT, buffer
        unit = 16 // x.itemsize if aligned else 1
        strides, span = [], 1
        for axis, size in enumerate(reversed(x.shape)):
            if axis == 1 or (axis == 2 and not stacked):
                span = (-(-span // unit) + (0 if self.tight else self.rng.randint(0, 3))) * unit
            strides.insert(0, span)
            span *= size
        reach = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
        spare = 0 if self.tight else margin * 256
        offset = spare + (not aligned)
        buffer = torch.full((offset + reach + spare,), -1, dtype=BITS[x.itemsize], device=x.device)
        buffer.as_strided(x.shape, strides, offset).copy_(x.view(buffer.dtype))
        buffer = buffer.to(self.device)
        self.layouts[name] = tuple(strides), offset
        return buffer.view(x.dtype).as_strided(x.shape, strides, offset), buffer


@functools.cache
def recipe_of(seed, number, largest):
    """The first recipes are the named variants."""
    rng = random.Random(f"{seed} {number}")
    if number < len(VARIANTS):
        recipe = list(VARIANTS.values())[number]
        return pinned(recipe, rng, largest, recipe.config)
    return pinned(random_recipe(rng), rng, largest)


def draw(seed, number, case, largest, device):
    recipe, rng = recipe_of(seed, number, largest), random.Random(f"{seed} {number} {case}")
    torch.manual_seed(rng.getrandbits(32))
    return Case(recipe, random_sizes(rng, recipe, largest), rng, device)
