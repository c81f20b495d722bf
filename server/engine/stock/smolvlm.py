"""SmolVLM's text model. It is a Llama, which mlx-lm does not know under that name."""

import re
from typing import Any

import mlx.core as mx
import transformers
from mlx_lm.models import llama

MODEL_TYPES = ("idefics3", "smolvlm")
# As transformers saves the weights, and as mlx-vlm does.
_TEXT_WEIGHT = re.compile(r"(?:model\.text_model\.|language_model\.(?:model\.)?|(?=lm_head\.))(.+)")


class SmolVlmArgs:
    @staticmethod
    def from_dict(config: dict[str, Any]) -> Any:
        text = transformers.LlamaConfig(
            **config["text_config"]
        ).to_dict()  # The file leaves out what has its default.
        return llama.ModelArgs.from_dict(text | {"rope_theta": text["rope_parameters"]["rope_theta"]})


class SmolVlmText(llama.Model):  # type: ignore[misc]
    def sanitize(self, weights: dict[str, mx.array]) -> Any:
        own = {found[1]: array for name, array in weights.items() if (found := _TEXT_WEIGHT.match(name))}
        return super().sanitize(
            {name if name.startswith("lm_head.") else f"model.{name}": array for name, array in own.items()}
        )
