"""Text in, events out; also the grammar of each format. No I/O, no MLX."""
