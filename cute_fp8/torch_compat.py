"""`scaled_mm`: the arguments of `torch._scaled_mm`, on the kernel of `gemm`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C._dynamo.guards import TensorGuards
from torch.compiler import is_compiling

from cute_fp8 import arguments, kernels, ops, plans
from cute_fp8.conversion import require_tensor
from cute_fp8.mxfp8 import bind_product
from cute_fp8.plans import describe, find, remember
from cute_fp8.scaled_tensor import ScaledTensor
from cute_fp8.scaling import Scaling, transposed

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_OUT_DTYPES = (*arguments.REAL_DTYPES, *_FP8)
_MX: Scaling = (1, 32)


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`((input * scale_a) @ (mat2 * scale_b) + bias) * scale_result`, as `torch._scaled_mm` has it on CUDA.

    As in torch, each scale's shape tells its scaling, and `out_dtype` defaults to the dtype of `input`.
    """
    call = _through_operator if is_compiling() else _scaled_mm
    return call(out_dtype, use_fast_accum, input, mat2, scale_a, scale_b, bias, scale_result, out)


def _scaled_mm(
    out_dtype: Any, fast_accum: bool, a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, result: Any, out: Any
) -> Tensor:
    # Describing four plain tensors would cost more than the rest of the call. So the key has only two shapes, and
    # finds the plan that was last used with them, along with a quick test of whether it fits.
    key = (
        "scaled_mm",
        out_dtype,
        fast_accum,
        is_grad_enabled(),
        getattr(a, "shape", None),
        getattr(b, "shape", None),
        bias is None or describe(bias),
        result is None or describe(result),
        out is None or describe(out),
    )
    entry = find(key)
    if entry is None or not entry[0](a, scale_a, b, scale_b):
        exact = key, describe(a), describe(scale_a), describe(b), describe(scale_b)
        if (entry := find(exact)) is None:
            plan = _plan(out_dtype, fast_accum, a, b, scale_a, scale_b, bias, result, out)
            entry = remember(exact, (_matcher(a, scale_a, b, scale_b), plan))
        remember(key, entry)
    return entry[1](a, b, scale_a, scale_b, bias, result, out)


def _matcher(*tensors: Tensor) -> Callable[..., bool]:
    """A test that passes only operands and scales with the same descriptions as these."""
    if any(x.data_ptr() & 15 for x in tensors):
        return lambda *_: False
    # One guard for each side, because a guard refuses a tensor that it sees twice, and one scale often serves both.
    left, right = _guard(*tensors[:2]), _guard(*tensors[2:])

    def matches(a: Tensor, scale_a: Tensor, b: Tensor, scale_b: Tensor) -> bool:
        return (
            left(a, scale_a)
            and right(b, scale_b)
            and not (a.data_ptr() | scale_a.data_ptr() | b.data_ptr() | scale_b.data_ptr()) & 15
        )

    return matches


def _guard(*tensors: Tensor) -> Callable[..., bool]:
    sizes: Any = [list(x.shape) for x in tensors]
    strides: Any = [list(x.stride()) for x in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _plan(out_dtype: Any, fast_accum: bool, *tensors: Any) -> plans.Plan:
    a, b, scale_a, scale_b, bias, scale_result, out = tensors
    for name, tensor in {"input": a, "mat2": b, "scale_a": scale_a, "scale_b": scale_b}.items():
        require_tensor(name, tensor)
        arguments.check_device(name, tensor, a.device)
    if a.dim() != 2 or b.dim() != 2:
        raise ValueError(f"input and mat2 must be matrices, not {tuple(a.shape)} and {tuple(b.shape)}; see gemm")
    shape = arguments.check_product(a, b, fast_accum)
    left, right = _scaled("scale_a", a, scale_a, transpose=False), _scaled("scale_b", b, scale_b, transpose=True)
    arguments.check_product(left, right, fast_accum)
    arguments.check_addend("bias", bias, shape, a.device)
    dtype = arguments.output_dtype(out_dtype, out, a.dtype, _OUT_DTYPES)
    arguments.check_out(out, shape, a.device)
    if scale_result is not None:
        arguments.check_single_scale("scale_result", scale_result, a.device)
        if dtype not in _FP8:
            raise ValueError(f"scale_result applies only to an FP8 output, not {dtype}; multiply it into scale_a")
    if arguments.wants_gradient(*tensors):
        return functools.partial(_through_operator, out_dtype, fast_accum)
    options: dict[str, Any] = {"activation": None, "out_dtype": dtype}
    if _MX in (left.scaling, transposed(right.scaling)):
        return plans.writing_to_out(
            _tiled_plan(left.scaling, right.scaling, fast_accum=fast_accum, **options), *tensors
        )
    blocks = left.block, right.block

    @functools.wraps(kernels.gemm)  # under one name, equal programs share one compiled kernel
    def gemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any, scale_result: Any, out: Any) -> Tensor:
        operands = (a, scale_a, blocks[0], None), (b, scale_b, blocks[1], None)
        return kernels.gemm(*operands, bias, None, out, scale_result, **options)

    return plans.writing_to_out(plans.bind(gemm, *tensors, fast_accum=fast_accum), *tensors)


def _tiled_plan(left: Scaling, right: Scaling, **options: Any) -> plans.Plan:
    """For MXFP8 on either side, whose scales are first rearranged."""
    steps, wrap = plans.deferred(functools.partial(bind_product, kernels.gemm, **options)), ScaledTensor._unchecked

    def run(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any, scale_result: Any, out: Any) -> Tensor:
        if left == _MX:
            scale_a = _untiled(scale_a, *a.shape)
        if right == transposed(_MX):
            scale_b = _untiled(scale_b, b.size(1), b.size(0)).mT
        return steps[0](wrap(a, scale_a, left), wrap(b, scale_b, right), bias, None, out, scale_result)

    return run


def _scaled(name: str, data: Tensor, scale: Tensor, transpose: bool) -> ScaledTensor:
    """The operand that a scale's shape stands for. Where two of the shapes coincide, so do their meanings."""
    data, scale = data.detach(), scale.detach()
    if scale.numel() == 1:
        return ScaledTensor(data, scale, "tensor")
    lines, k = data.mT.shape if transpose else data.shape
    if scale.dtype == torch.float8_e8m0fnu:
        needed = -(-lines // 128) * -(-k // 128) * 512
        if scale.numel() != needed or not scale.is_contiguous():
            raise ValueError(
                f"{name} is E8M0, so it must be contiguous, with {needed} elements in torch's tiled layout, but has "
                f"shape {tuple(scale.shape)}; for a plain matrix of scales use gemm with ScaledTensors"
            )
        plain = scale.new_empty(lines, -(-k // 32))
        return ScaledTensor(data.mT, plain, _MX).T if transpose else ScaledTensor(data, plain, _MX)
    blocks = -(-k // 128)
    layouts: list[tuple[tuple[int, ...], Scaling]] = [
        ((lines, 1), "row"),
        ((lines, blocks), (1, 128)),
        ((-(-lines // 128), blocks), (128, 128)),
    ]
    if transpose:
        layouts = [(shape[::-1], transposed(scaling)) for shape, scaling in layouts]
    for shape, scaling in layouts:
        if scale.shape == shape:
            return ScaledTensor(data, scale, scaling)
    choices = ", ".join(f"{shape} for {scaling!r} scaling" for shape, scaling in layouts)
    raise ValueError(f"{name} has shape {tuple(scale.shape)}, but must have one element, or shape {choices}")


def _untiled(scale: Tensor, lines: int, k: int) -> Tensor:
    """MXFP8 scales as a matrix. Torch takes them in tiles of 128 lines by 4 blocks, with lines 32 apart adjacent."""
    down, across = -(-lines // 128), -(-k // 128)
    tiles = scale.view(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(down * 128, across * 4)[:lines, : -(-k // 32)]


def _through_operator(out_dtype: Any, fast_accum: bool, *tensors: Any) -> Tensor:
    *inputs, out = tensors
    dtype = arguments.output_dtype(out_dtype, out, inputs[0].dtype, _OUT_DTYPES)
    return ops.into(out, _operator(dtype, bool(fast_accum), *inputs), "scaled_mm")


@ops.define(
    "scaled_mm",
    "ScalarType out_dtype, bool fast_accum, Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, "
    "Tensor? scale_result",
    lambda dtype, _, a, b, *rest: a.new_empty((a.size(0), b.size(-1)), dtype=dtype),
)
def _operator(*flat: Any) -> Tensor:
    return _scaled_mm(*flat, out=None)  # type: ignore[misc]
