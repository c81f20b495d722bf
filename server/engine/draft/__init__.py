"""Drafters: guesses that a model makes."""
