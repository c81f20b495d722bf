"""Draft heads: small networks that guess the next tokens from the model's hidden states."""
