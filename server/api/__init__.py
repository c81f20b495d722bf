"""HTTP dialects, errors and limits. No MLX."""
