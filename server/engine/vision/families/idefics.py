"""SmolVLM and Idefics 3: an image is a grid of square tiles, and then the whole of it as one more."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.vision.family import Family, Picture
from mlx_fill.server.values.input import Layout, Pixels

_EDGE = "<fake_token_around_image>"


class Idefics(Family):
    markup = slot_token = "<image>"
    processor_name = "Idefics3ImageProcessorPil"
    tower_parts = ("vision_model", "connector")

    def prepare(self, picture: Picture, low_detail: bool) -> tuple[Layout, Sequence[Pixels]]:
        tile = self.processor.max_image_size["longest_edge"]
        # The processor would blow a picture that fits one tile up to as many as 17, with nothing more to see.
        whole = low_detail or max(picture.size) <= tile
        options = {"do_image_splitting": False, "do_resize": False} if whole else {}
        cut = self.processor(picture, return_row_col_info=True, **options)
        [[rows]], [[columns]], [squares] = cut["rows"], cut["cols"], cut["pixel_values"]
        grid = "".join(
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{self.slot_token}" for column in range(columns))
            + "\n"
            for row in range(rows)
        )
        text = (grid and grid + "\n") + f"{_EDGE}<global-img>{self.slot_token}{_EDGE}"
        slots = (
            tile // self.config["vision_config"]["patch_size"] // self.config.get("scale_factor", 2)
        ) ** 2
        return Layout(text, (slots,) * len(squares), len(squares)), [{"square": square} for square in squares]

    def encode(self, tower: nn.Module, pixels: dict[str, mx.array]) -> mx.array:
        states = tower.vision_model(pixels["square"].transpose(1, 2, 0)[None], output_hidden_states=True)[0]
        features: mx.array = tower.connector(states)
        return features
