"""Who runs, and one step of all who do."""
