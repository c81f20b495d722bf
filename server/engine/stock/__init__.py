"""Every reach into mlx-lm's insides. Its models stay its own stock classes."""
