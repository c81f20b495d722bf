"""POST /v1/completions: finished prompts in, raw text out."""
