"""Text in, events out; also the grammar of each format. No I/O, no MLX."""

from mlx_fill.parsers.read.parser import Parser, parse

__all__ = ["Parser", "parse"]
