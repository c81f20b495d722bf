"""From a conversation, through the chat template, to token ids. No HTTP, no MLX."""
