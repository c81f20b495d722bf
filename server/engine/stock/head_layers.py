"""Builds the layers of draft heads from mlx-lm's own classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models import deepseek_v3, gemma4_text, glm4_moe, glm4_moe_lite, llama, qwen3_5
from mlx_lm.models.base import create_attention_mask
from mlx_lm.utils import infer_quant_config

_DEEPSEEK_LAYERS = {
    "deepseek_v3": deepseek_v3.DeepseekV3DecoderLayer,
    "glm4_moe": glm4_moe.DecoderLayer,
    "glm4_moe_lite": glm4_moe_lite.Glm4MoeLiteDecoderLayer,
}
DEEPSEEK_LAYOUT = tuple(_DEEPSEEK_LAYERS)


def causal_mask(x: mx.array, cache: Any, window: int | None = None, as_array: bool = False) -> Any:
    return create_attention_mask(x, cache, window_size=window, return_array=as_array)


def qwen_layer(args: Any) -> nn.Module:
    """One with full attention."""
    return qwen3_5.DecoderLayer(args, args.full_attention_interval - 1)


def deepseek_layer(architecture: str, args: Any) -> nn.Module:
    """The one that would follow the model's last."""
    return _DEEPSEEK_LAYERS[architecture](args, args.num_hidden_layers)


def llama_layer(width: int, heads: int, kv_heads: int, mlp_width: int) -> nn.Module:
    args = llama.ModelArgs(
        model_type="llama",
        hidden_size=width,
        num_hidden_layers=1,
        intermediate_size=mlp_width,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        rms_norm_eps=1e-5,
        vocab_size=0,
        rope_theta=10_000,
    )
    return llama.TransformerBlock(args)


def gemma_layers(config: Mapping[str, Any]) -> list[nn.Module]:
    """Layers without keys or values of their own. Their `cache` is a `Borrowed`."""
    args = gemma4_text.ModelArgs.from_dict(config)
    args = replace(
        args,
        num_kv_shared_layers=args.num_hidden_layers,
        hidden_size_per_layer_input=0,
        use_double_wide_mlp=False,
    )
    layers = [gemma4_text.DecoderLayer(args, number) for number in range(args.num_hidden_layers)]
    for number, layer in enumerate(layers):
        layer.self_attn = _BorrowingAttention(args, number)
    return layers


class Borrowed:
    """The last `window` entries, or all, of one of the model's caches. It takes no new ones."""

    def __init__(self, cache: Any, window: int | None) -> None:
        self.offset: int = cache.offset
        self._entries = tree_map(lambda x: x[..., -(window or 0) :, :], cache.keys_and_values())
        if hasattr(cache, "bits"):  # mlx-lm knows a quantised cache by these.
            self.bits, self.group_size = cache.bits, cache.group_size

    def update_and_fetch(self, *_: object) -> Any:
        return self._entries


class _BorrowingAttention(gemma4_text.Attention):  # type: ignore[misc]
    """Takes everything from `cache`, which is what a packed pass hands to each sequence."""

    def __call__(self, x: mx.array, mask: None, cache: Borrowed, **_: None) -> tuple[mx.array, None, None]:
        return super().__call__(x, mask, cache, shared_kv=(None, None), offset=cache.offset)[0], None, None


def quantise_like(module: nn.Module, weights: Mapping[str, mx.array]) -> None:
    """Quantise exactly the parts that `weights` has scales for. Their shapes say how."""

    def how(path: str, part: nn.Module) -> Any:
        packed = f"{path}.scales" in weights and hasattr(part, "to_quantized")
        return packed and infer_quant_config(path, part, weights)

    nn.quantize(module, class_predicate=how)
