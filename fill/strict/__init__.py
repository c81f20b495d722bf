"""Strict rows: the markup that a template leaves no choice about."""
