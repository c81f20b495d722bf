"""Mistral 3, with Pixtral's tower: an image keeps its size, and a token ends each row of its slots."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.vision.family import Family, Picture
from mlx_fill.server.values.input import Layout, Pixels

_LOW_DETAIL_SIDE = 512  # Its processor has no least size. This is the side that OpenAI gives low detail.


class Mistral(Family):
    markup = slot_token = "[IMG]"
    processor_name = "PixtralImageProcessorPil"
    tower_parts = ("vision_tower", "multi_modal_projector")

    def prepare(self, picture: Picture, low_detail: bool) -> tuple[Layout, Sequence[Pixels]]:
        slot = self.config["vision_config"]["patch_size"] * self.config.get("spatial_merge_size", 2)
        side = self.processor.size["longest_edge"]
        size = {"longest_edge": min(side, _LOW_DETAIL_SIDE) if low_detail else side}
        [planes] = self.processor(picture, size=size, patch_size=slot)["pixel_values"]
        rows, columns = (length // slot for length in planes.shape[1:])
        text = "[IMG_BREAK]".join([self.slot_token] * rows) + "[IMG_END]"
        return Layout(text, (columns,) * rows), [{"planes": planes}]

    def encode(self, tower: nn.Module, pixels: dict[str, mx.array]) -> mx.array:
        planes = pixels["planes"]
        _, layers = tower.vision_tower(planes.transpose(1, 2, 0)[None], output_hidden_states=True)
        states = layers[self.config.get("vision_feature_layer", -1)]
        features: mx.array = tower.multi_modal_projector(states, [planes.shape[1:]])
        return features
