"""Reads and writes FP8 checkpoints in their public forms."""

from cute_fp8.checkpoint.loading import load_checkpoint
from cute_fp8.checkpoint.saving import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
