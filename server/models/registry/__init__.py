"""Several models in one server: their names, one memory budget, and swaps."""
