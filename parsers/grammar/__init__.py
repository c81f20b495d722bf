"""Grammars for llguidance, from the description that drives the parser and from JSON schemas.

llguidance's lexer is greedy and never backs up. So a lexeme here may begin with whitespace but never ends
with it, and no lexeme is left running past the end of a rival that the text turns out to be.
"""
