"""Rerank, as Cohere and Jina have it."""
