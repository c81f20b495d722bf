"""What the dialects share: request fields, and the shapes of replies."""
