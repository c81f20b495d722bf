"""Images: from a file's bytes to the embeddings of its slots. Nothing heavy is imported before the first."""
