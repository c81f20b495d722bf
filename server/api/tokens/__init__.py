"""The endpoints that show what the model sees, and generate nothing."""
