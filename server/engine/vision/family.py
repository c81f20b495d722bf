"""What differs between families of models that see."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import mlx.core as mx
import mlx.nn as nn
import transformers

from mlx_fill.server.values.input import Layout, Pixels

LookAhead = Literal["never", "in windows", "always"]
Picture = Any  # Pillow's `Image`, which only the extra installs.


class Family(ABC):
    markup: ClassVar[str]  # What its chat template writes for an image.
    slot_token: ClassVar[str]
    processor_name: ClassVar[str]  # In transformers. Those that end in Pil need no torch.
    tower_parts: ClassVar[tuple[str, ...]]  # The modules of mlx-vlm's model that `encode` uses.

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder = folder
        self.config = config

    @cached_property
    def processor(self) -> Any:
        return getattr(transformers, self.processor_name).from_pretrained(self.folder)

    def load(self) -> nn.Module:
        """mlx-vlm's whole model, with no weight read yet."""
        from mlx_vlm.utils import load_model

        return load_model(self.folder, lazy=True)

    @abstractmethod
    def prepare(self, picture: Picture, low_detail: bool) -> tuple[Layout, Sequence[Pixels]]:
        """Runs on any thread."""

    @abstractmethod
    def encode(self, tower: nn.Module, pixels: dict[str, mx.array]) -> mx.array:
        """One tile's embeddings, as the text model takes them. Their last axis is the model's width."""

    @property
    def looks_ahead(self) -> LookAhead:
        """In which layers a slot also attends to the later slots of its tile."""
        return "never"

    @property
    def rotary_axes(self) -> Sequence[int]:
        """Whether each rotary frequency follows time (0), rows (1) or columns (2). Empty for plain RoPE."""
        return ()

    @property
    def slot_id(self) -> int | None:
        """The id that the text model is given at a slot, if not the slot token's."""
        return None
