"""Multi-token-prediction heads, as Qwen, DeepSeek and GLM publish them: one more layer of the model."""

import re
from collections import defaultdict
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.heads.head import Head, States
from mlx_fill.server.engine.heads.target import Target
from mlx_fill.server.engine.stock import head_layers
from mlx_fill.server.engine.stock.states import KVCache

Tensors = dict[str, mx.array]

# These tokenizers number their tokens from common to rare, and then add the control tokens.
_COMMON_TOKENS = 65_536
_LAST_TOKENS = 2_048

_QWEN_NAMES = {
    "fc.": "eh_proj.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "layers.0.": "layer.",
    "norm.": "norm.",
}
_DEEPSEEK_NAMES = {
    "eh_proj.": "eh_proj.",
    "enorm.": "enorm.",
    "hnorm.": "hnorm.",
    "shared_head.norm.": "norm.",
    "shared_head_norm.": "norm.",
    "mtp_block.": "layer.",
    "": "layer.",
}
_COPIES = ("embed_tokens.", "shared_head.head.", "lm_head.")  # Of what the model has already.


class MtpHead(Head):
    def __init__(self, target: Target, layer: nn.Module) -> None:
        super().__init__(target)
        size, eps = target.hidden_size, target.text_model.args.rms_norm_eps
        self.enorm, self.hnorm, self.norm = (nn.RMSNorm(size, eps) for _ in range(3))
        self.eh_proj = nn.Linear(2 * size, size, bias=False)
        self.layer = layer
        count = target.vocabulary_size
        if count > _COMMON_TOKENS + _LAST_TOKENS:
            self.use_tokens(
                mx.concatenate([mx.arange(_COMMON_TOKENS), mx.arange(count - _LAST_TOKENS, count)])
            )
        else:
            self._tokens, self._output = mx.arange(count), target.logits

    def make_cache(self) -> list[Any]:
        return [KVCache()]

    def __call__(self, tokens: mx.array, hidden: mx.array, cache: list[Any]) -> States:
        x = self.eh_proj(mx.concatenate([self.enorm(self.target.embedding(tokens)), self.hnorm(hidden)], -1))
        # Latent attention adds the mask to its scores itself, so it cannot take the word "causal".
        mask = head_layers.causal_mask(x, cache[0], as_array="kv_a_layernorm" in self.layer.self_attn)
        x = self.norm(self.layer(x, mask, cache[0]))
        return States(x, x)


def qwen_head(target: Target, tensors: Tensors) -> tuple[Head, Tensors]:
    """The head, and the tensors under its names. `tensors` has no `mtp.` before its names."""
    weights = _stack_experts(_split_experts(_renamed(tensors, _QWEN_NAMES)))
    norms = [name for name in weights if name.endswith("norm.weight")]
    # The makers store each norm as an offset from 1, and converters may or may not have added that.
    # The offsets of this one are all negative, which no norm's weights are.
    if "enorm.weight" in weights and weights["enorm.weight"].astype(mx.float32).mean() < 0:
        weights |= {name: weights[name].astype(mx.float32) + 1 for name in norms}
    return MtpHead(target, head_layers.qwen_layer(target.text_model.args)), weights


def deepseek_head(target: Target, tensors: Tensors) -> tuple[Head, Tensors]:
    """The head, and the tensors under its names. `tensors` has no `model.layers.N.` before its names."""
    own = {name: tensor for name, tensor in tensors.items() if not name.startswith(_COPIES)}
    weights = _renamed(own, _DEEPSEEK_NAMES)
    # Passed off as the model's first layer, it is unpacked as the model's layers are.
    first = "model.layers.0."
    weights = target.text_model.sanitize(_renamed(weights, {"layer.": first, "": ""}))
    weights = _renamed(weights, {first: "layer.", "": ""})
    weights.pop("layer.self_attn.rotary_emb.inv_freq", None)
    return MtpHead(target, head_layers.deepseek_layer(target.architecture, target.text_model.args)), weights


def _renamed(tensors: Tensors, prefixes: dict[str, str]) -> Tensors:
    """By the first prefix that each name has. A tensor with none is left out."""
    renamed = {}
    for name, tensor in tensors.items():
        if (old := next((prefix for prefix in prefixes if name.startswith(prefix)), None)) is not None:
            renamed[prefixes[old] + name.removeprefix(old)] = tensor
    return renamed


def _split_experts(weights: Tensors) -> Tensors:
    """From one tensor for all experts' gate and up projections, to one for each projection."""
    split = {}
    for name, tensor in weights.items():
        if found := re.fullmatch(r"(.*)\.experts\.(gate_up|down)_proj(?:[._](\w+))?", name):
            projections = found[2].split("_")
            for projection, part in zip(projections, mx.split(tensor, len(projections), -2), strict=True):
                split[f"{found[1]}.switch_mlp.{projection}_proj.{found[3] or 'weight'}"] = mx.contiguous(part)
        else:
            split[name] = tensor
    return split


def _stack_experts(weights: Tensors) -> Tensors:
    """From a tensor for each expert, to one for all."""
    others, experts = {}, defaultdict[str, dict[int, mx.array]](dict)
    for name, tensor in weights.items():
        if found := re.fullmatch(r"(.*)\.experts\.(\d+)\.(.*)", name):
            experts[f"{found[1]}.switch_mlp.{found[3]}"][int(found[2])] = tensor
        else:
            others[name] = tensor
    return others | {name: mx.stack([each[at] for at in sorted(each)]) for name, each in experts.items()}
