"""Typed settings, and tool-call formats as TOML data."""
