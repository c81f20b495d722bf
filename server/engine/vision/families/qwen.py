"""Qwen3.5 and later: an image keeps its size, and its slots have rows and columns (M-RoPE)."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.stock.hooks import Call, intercept
from mlx_fill.server.engine.vision.family import Family, Picture
from mlx_fill.server.values.input import Layout, Pixels

# Qwen allows 16 million, where one photo takes 12,000 tokens and holds up every stream while it is encoded.
_MOST_PIXELS = 2560 * 1024
_LOW_DETAIL_PIXELS = 256 * 256  # The least that its processor gives any image.
_QUERIES_AT_ONCE = 256


class Qwen(Family):
    markup = "<|vision_start|><|image_pad|><|vision_end|>"
    slot_token = "<|image_pad|>"
    processor_name = "Qwen2VLImageProcessorPil"
    tower_parts = ("vision_tower",)

    def load(self) -> nn.Module:
        model = super().load()
        if mx.default_device() == mx.Device(mx.cpu):
            for block in model.vision_tower.blocks:
                intercept(block.attn, _attend_in_parts)
        return model

    def prepare(self, picture: Picture, low_detail: bool) -> tuple[Layout, Sequence[Pixels]]:
        size = self.processor.size
        most = min(size["longest_edge"], _LOW_DETAIL_PIXELS if low_detail else _MOST_PIXELS)
        pixels = self.processor(
            picture, size={"shortest_edge": min(size["shortest_edge"], most), "longest_edge": most}
        )
        _, rows, columns = (int(side) // self.processor.merge_size for side in pixels["image_grid_thw"][0])
        return Layout(self.markup, (rows * columns,), columns=columns), [pixels]

    def encode(self, tower: nn.Module, pixels: dict[str, mx.array]) -> mx.array:
        features: mx.array = tower.vision_tower(pixels["pixel_values"], pixels["image_grid_thw"])[0]
        return features

    @property
    def rotary_axes(self) -> Sequence[int]:
        """The frequencies take the axes in turn, until an axis has had its section. The rest follow time."""
        sections = self.config["text_config"].get("rope_parameters", {}).get("mrope_section", (11, 11, 10))
        return [at % 3 if at // 3 < sections[at % 3] else 0 for at in range(sum(sections))]


def _attend_in_parts(
    stock: Call, layer: nn.Module, patches: mx.array, cu_seqlens: mx.array, rotary_pos_emb: mx.array
) -> mx.array:
    """Attention over one picture. The CPU's kernel holds all scores at once: gigabytes, for a screenshot."""
    from mlx_vlm.models.qwen3_vl.vision import apply_rotary_pos_emb_vision as rotate

    count = len(patches)
    projected = layer.qkv(patches).reshape(1, count, 3, layer.num_heads, -1)
    queries, keys, values = projected.transpose(2, 0, 1, 3, 4)
    queries, keys = (rotate(each, rotary_pos_emb).swapaxes(1, 2) for each in (queries, keys))
    values, parts = values.swapaxes(1, 2), []
    for start in range(0, count, _QUERIES_AT_ONCE):
        some = queries[:, :, start : start + _QUERIES_AT_ONCE]
        parts.append(mx.fast.scaled_dot_product_attention(some, keys, values, scale=layer.scale))
        mx.eval(parts[-1])
    output: mx.array = layer.proj(mx.concatenate(parts, axis=2).swapaxes(1, 2).reshape(count, -1))
    return output
