"""Small models for the tests of modules and checkpoints."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn


class MLP(nn.Module):
    def __init__(self, features=128, hidden=256, bias=False):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(features, hidden, bias), nn.Linear(features, hidden, bias)
        self.down_proj = nn.Linear(hidden, features, bias)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Net(nn.Module):
    """An embedding, a layer with a bias and partial blocks, a gated MLP, and a head."""

    def __init__(self, tied=False):
        super().__init__()
        self.embed, self.proj, self.mlp = nn.Embedding(50, 160), nn.Linear(160, 160), MLP(160, 192)
        self.lm_head = nn.Linear(160, 50, bias=False)
        if tied:
            self.lm_head.weight = self.embed.weight

    def forward(self, tokens):
        return self.lm_head(self.mlp(self.proj(self.embed(tokens))))


def llama(**changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, **sizes, **changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def mixture():
    """Qwen3's mixture of experts, with partial blocks. Nearly all of its logits come from the experts."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "moe_intermediate_size": 160, "num_experts": 4, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=64, num_hidden_layers=1, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.model.layers[0].self_attn.o_proj.weight.data.zero_()  # so that rounding never changes a token's experts
    model.model.layers[0].mlp.experts.down_proj.data.mul_(32)
    return model


def empty_from(folder):
    """A transformers model on the meta device, made from a checkpoint's config."""
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()


def snapshot(model):
    """All that a failed call must leave alone: the modules' types, and each tensor's dtype and bytes."""
    state = model.state_dict()
    tensors = {name: (t.dtype, t.cpu().flatten().view(torch.uint8).numpy().tobytes()) for name, t in state.items()}
    return [type(module) for module in model.modules()], tensors
