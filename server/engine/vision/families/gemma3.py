"""Gemma 3: every image is one square, whose slots see each other in all layers."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.vision.family import Family, LookAhead, Picture
from mlx_fill.server.values.input import Layout, Pixels

_PUBLISHED = "vision_tower.vision_model."


class Gemma3(Family):
    markup = "<start_of_image>"
    slot_token = "<image_soft_token>"
    processor_name = "Gemma3ImageProcessorPil"
    tower_parts = ("vision_tower", "multi_modal_projector")

    def load(self) -> nn.Module:
        """transformers 5 saves the tower's weights one level higher than they were published."""
        from mlx_vlm.utils import load_model

        weights: dict[str, mx.array] = {}
        for file in self.folder.glob("[!.]*.safetensors"):
            weights.update(mx.load(str(file)).items())  # type: ignore[union-attr]
        if any(name.startswith(_PUBLISHED) for name in weights):
            return super().load()
        model = load_model(self.folder, lazy=True, strict=False)
        renamed = {name.replace("vision_tower.", _PUBLISHED): array for name, array in weights.items()}
        weights = model.vision_tower.sanitize(renamed)
        for part in self.tower_parts:  # Each strictly, so that no weight stays random.
            own = (name for name in weights if name.startswith(f"{part}."))
            model[part].load_weights([(name.removeprefix(f"{part}."), weights[name]) for name in own])
        return model

    def prepare(self, picture: Picture, low_detail: bool) -> tuple[Layout, Sequence[Pixels]]:
        square = self.processor(picture, do_pan_and_scan=False)["pixel_values"][0]
        text = f"\n\n{self.markup}{self.slot_token}<end_of_image>\n\n"
        return Layout(text, (self.config.get("mm_tokens_per_image", 256),)), [{"square": square}]

    def encode(self, tower: nn.Module, pixels: dict[str, mx.array]) -> mx.array:
        states = tower.vision_tower(pixels["square"].transpose(1, 2, 0)[None], output_hidden_states=True)[0]
        features: mx.array = tower.multi_modal_projector(states)
        # The text model multiplies all that it is given by this, rounded as here.
        return features / mx.array(features.shape[-1] ** 0.5, mx.bfloat16).astype(features.dtype)

    @property
    def looks_ahead(self) -> LookAhead:
        return "always"
