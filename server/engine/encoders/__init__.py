"""Models that read a text in one pass and generate nothing: embedders and rerankers, on mlx-vlm."""
