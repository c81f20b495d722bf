"""Gemma 4: an image is scaled to a budget of slots. In the larger models, they see each other in windows."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.vision.family import Family, LookAhead, Picture
from mlx_fill.server.values.input import Layout, Pixels

_LOW_DETAIL_SLOTS = 70  # The least of the budgets that it was trained on.


class Gemma4(Family):
    markup = slot_token = "<|image|>"
    processor_name = "Gemma4ImageProcessorPil"
    tower_parts = ("vision_tower", "embed_vision")

    def prepare(self, picture: Picture, low_detail: bool) -> tuple[Layout, Sequence[Pixels]]:
        budget = _LOW_DETAIL_SLOTS if low_detail else self.processor.max_soft_tokens
        patch, pooling = self._patching()
        padded = self.processor(
            picture, max_soft_tokens=budget, patch_size=patch, pooling_kernel_size=pooling
        )
        slots = int(padded["num_soft_tokens_per_image"][0])
        pixels = {
            name: padded[name][:, : slots * pooling**2] for name in ("pixel_values", "image_position_ids")
        }
        return Layout(f"<|image>{self.slot_token}<image|>", (slots,)), [pixels]

    def encode(self, tower: nn.Module, pixels: dict[str, mx.array]) -> mx.array:
        states = tower[self.tower_parts[0]](pixels["pixel_values"], pixels["image_position_ids"])
        features: mx.array = tower.embed_vision(states)
        return features / float(
            features.shape[-1] ** 0.5
        )  # The text model multiplies all it is given by this.

    @property
    def looks_ahead(self) -> LookAhead:
        return (
            "in windows"
            if self.config["text_config"].get("use_bidirectional_attention") == "vision"
            else "never"
        )

    @property
    def slot_id(self) -> int:
        """The small models look up a further embedding for each layer, and at a slot take the padding's."""
        return int(self.config["text_config"].get("pad_token_id") or 0)

    def _patching(self) -> tuple[int, int]:
        """The side of a patch in pixels, and of a slot in patches."""
        return self.processor.patch_size, self.processor.pooling_kernel_size


class Gemma4Unified(Gemma4):
    """Has no encoder: each slot is one large patch, projected."""

    tower_parts = ("vision_embedder", "embed_vision")

    @property
    def looks_ahead(self) -> LookAhead:
        """transformers opens all of this one's layers, and not only its windows."""
        return "never" if super().looks_ahead == "never" else "always"

    def _patching(self) -> tuple[int, int]:
        patch, pooling = super()._patching()
        return patch * pooling, 1
