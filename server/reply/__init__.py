"""One reply as it grows, and what it is held to. No MLX."""
