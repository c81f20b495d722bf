"""Keeps what the model meant where its text leaves a grammar.

A mask alone turns a slip into another valid value: it ends a string at an unescaped quote, and 250 at 25. So
the last few bytes of a reply are held back while they can be read in two ways, and the grammar and the parser
get the reading that fits. The model's own context keeps what it wrote.
"""
