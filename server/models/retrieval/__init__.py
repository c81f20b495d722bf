"""A served embedding or rerank model. Importing this package imports MLX."""

from mlx_fill.server.models.retrieval.retriever import Retriever, load_retriever, require_extra

__all__ = ["Retriever", "load_retriever", "require_extra"]
