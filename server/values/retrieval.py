"""What an embedding or rerank model is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class EmbeddingTask:
    texts: Sequence[str]
    prompt_name: str | None = None  # One of the prefixes that the model's files name.
    dimensions: int | None = None
    truncate: bool = False
    max_tokens: int | None = None  # For each text, if fewer than the model takes.


@dataclass(frozen=True, slots=True)
class RerankTask:
    query: str
    documents: Sequence[str]
    instruction: str | None = None
    truncate: bool = True
    max_document_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class EncoderOutput:
    values: Floats  # A row for each text, in the order given: its vector, or its one logit.
    tokens: int
    truncated: int  # How many texts were cut.
