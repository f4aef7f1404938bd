"""`Experts`: the gated MLPs of a mixture, which transformers stacks in 3-D parameters, on `grouped_gemm`."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module

from cute_fp8.arguments import AnyTensor, wants_gradient
from cute_fp8.experts import grouped_gemm
from cute_fp8.nn.codes import Codes, bits_of
from cute_fp8.nn.linear import Linear, become, is_patched
from cute_fp8.quantization import quantize
from cute_fp8.scaled_tensor import ScaledTensor

_PLAIN = {"has_gate": True, "has_bias": False, "is_transposed": False}  # what transformers says of a module of experts
_PLAIN_IF_SAID = {"is_concatenated": True, "has_post_expert_norm": False}


class Stack(Codes):
    """One projection of every expert: an (E, N, K) weight and, if inputs have static scales, one for each expert."""

    def __init__(self, weight: ScaledTensor, options: dict[str, Any], input_scale: Tensor | None = None) -> None:
        super().__init__()
        self.hold(weight, options, input_scale)

    @classmethod
    def of(cls, experts: Sequence[tuple[ScaledTensor, Tensor | None]], options: dict[str, Any]) -> Self:
        """From each expert's 8-bit weight and static input scale."""
        weights, input_scales = zip(*experts, strict=True)
        data, scale = _stack([weight.data for weight in weights]), _stack([weight.scale for weight in weights])
        input_scale = None if input_scales[0] is None else _stack([scale.reshape(()) for scale in input_scales])
        return cls(ScaledTensor(data, scale, weights[0].scaling), options, input_scale)

    def layers(self) -> Iterator[Linear]:
        """Each expert's layer. They share the stack's memory."""
        whole = self.scaled_weight()
        for expert, data in enumerate(whole.data):
            scale = whole.scale[expert] if whole.scale.dim() else whole.scale
            weight = ScaledTensor._unchecked(data, scale, whole.scaling, whole.packing)
            input_scale = None if self.input_scale is None else self.input_scale[expert]
            yield Linear.from_quantized(weight, input_scale=input_scale, **self.options)

    def left_operand(self, rows: Tensor, experts: Tensor) -> AnyTensor:
        """`rows`, quantized to suit the weight. `experts` says whose each row is."""
        options, weight = self.settled_options(), self.scaled_weight()
        if options.weight_only:
            return rows
        if self.input_scale is not None:
            return quantize(rows, "row", scale=self.input_scale[experts.clamp(max=weight.shape[0] - 1)])
        return quantize(rows, options.scaling_of_input(weight), scale_dtype=options.scale_dtype(weight))

    def forward(self, a: AnyTensor, ends: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
        options = self.settled_options()
        chosen: Any = {"fast_accum": options.fast_accum, "batch_invariant": options.batch_invariant}
        return grouped_gemm(a, self.scaled_weight().T, ends, bias=bias, out_dtype=dtype, **chosen)

    def extra_repr(self) -> str:
        return f"shape={(len(self.weight), self.out_features, self.in_features)}, {super().extra_repr()}"


class Experts(Module):
    """Made by `convert` and `load_checkpoint`. It never waits for the GPU, so it compiles, and runs in a CUDA graph."""

    gate_proj: Stack
    up_proj: Stack
    down_proj: Stack
    act_fn: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For each row, the weighted sum of its experts' results. An index past the last expert adds nothing."""
        gate, up, down, dtype = self.gate_proj, self.up_proj, self.down_proj, hidden_states.dtype
        experts, order = top_k_index.flatten().sort()
        every = torch.arange(gate.weight.size(0), dtype=experts.dtype, device=experts.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        rows = hidden_states.detach()[order // top_k_index.size(-1)]
        a = gate.left_operand(rows, experts)
        alike = gate.input_scale is None and up.input_scale is None and gate.options == up.options
        hidden = self.act_fn(gate(a, ends, dtype)) * up(a if alike else up.left_operand(rows, experts), ends, dtype)
        # With this zero as its bias, the product refuses a backward pass, which would otherwise skip the experts.
        zero = hidden_states[:0].sum() if wants_gradient(hidden_states) else None
        out = down(down.left_operand(hidden, experts), ends, dtype, zero)
        out = torch.empty_like(out).index_copy_(0, order, out).unflatten(0, top_k_index.shape)
        return (out * top_k_weights[..., None]).sum(-2).to(dtype)


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    if len({tensor.dtype for tensor in tensors}) > 1:  # scales, all of whose types FP32 holds exactly
        tensors = [tensor.float() for tensor in tensors]
    return torch.stack([bits_of(tensor) for tensor in tensors]).view(tensors[0].dtype)


def is_stacked(module: Module) -> bool:
    """Whether it is a transformers module of experts that says that they are plain gated MLPs."""
    return (
        set(module._parameters) == {"gate_up_proj", "down_proj"}
        and all(getattr(module, name, None) == value for name, value in _PLAIN.items())
        and all(getattr(module, name, value) == value for name, value in _PLAIN_IF_SAID.items())
        and getattr(getattr(module, "_apply_gate", None), "__name__", None) == "_default_apply_gate"
        and not is_patched(module)
    )


def stacks_of(module: Any) -> dict[str, Tensor]:
    """The (E, N, K) weights of a module that `is_stacked`."""
    gate, up = module.gate_up_proj.chunk(2, dim=1)
    return {"gate_proj": gate, "up_proj": up, "down_proj": module.down_proj}


def shapes_of(module: Module) -> dict[str, tuple[int, ...]]:
    """Those of the three weights, before or after `make_experts`."""
    if not isinstance(module, Experts):
        return {name: weight.shape for name, weight in stacks_of(module).items()}
    return {name: stack.scaled_weight().shape for name, stack in module.named_children() if isinstance(stack, Stack)}


def make_experts(module: Module, stacks: dict[str, Stack]) -> None:
    """Turns a module that `is_stacked` into ours in place."""
    become(module, Experts)
    module._parameters.clear()
    for name, stack in stacks.items():
        setattr(module, name, stack.train(module.training))
