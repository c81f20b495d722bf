"""Which tokens need no pass of their own: strict rows, guesses and the planner. No MLX."""
