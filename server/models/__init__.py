"""What is served: a model's files, its card, and the loaded model."""
