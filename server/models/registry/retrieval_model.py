"""One embedding or rerank model, loaded or not."""

import logging

from mlx_fill.server.models.registry.found import Found
from mlx_fill.server.models.retrieval import Retriever, load_retriever
from mlx_fill.server.values.listing import Listing

logger = logging.getLogger(__name__)


class RetrievalModel:
    def __init__(self, found: Found) -> None:
        self.found = found
        self.slot = found.slot(self._load)
        self._max_tokens: int | None = None

    def listing(self) -> Listing:
        return self.found.listing(self.slot.state, self._max_tokens)

    def _load(self) -> Retriever:
        logger.info("Loading %s (%s)", self.found.offer.name, self.found.kind)
        retriever = load_retriever(self.found.offer.name, self.found.folder)
        self._max_tokens = retriever.max_tokens
        return retriever
