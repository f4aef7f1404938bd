"""FP8 layers for `torch.nn` models, and `convert`, which puts them into a model."""

from cute_fp8.nn.converting import convert
from cute_fp8.nn.experts import Experts
from cute_fp8.nn.linear import Linear
from cute_fp8.nn.mlp import GatedMLP

__all__ = ["Experts", "GatedMLP", "Linear", "convert"]
