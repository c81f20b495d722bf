"""A client's own grammar, as an expression within one of ours."""

from collections.abc import Sequence
from typing import Literal

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import GbnfToLarkError, any_to_lark

from mlx_fill.parsers.grammar.compiler import is_too_hard
from mlx_fill.parsers.grammar.lark import EMPTY, Unenforceable, either, literal

Notation = Literal["regex", "grammar", "choice"]


def given_grammar(notation: Notation, texts: Sequence[str]) -> str:
    """Raises `Unenforceable`. A `grammar` is in GBNF or llguidance's Lark."""
    if notation == "choice":
        return either(f"/{literal(text)}/" if text else EMPTY for text in texts)
    try:
        expression = f"/{regex_to_lark(texts[0], '')}/" if notation == "regex" else _nested(texts[0])
    except (GbnfToLarkError, RecursionError) as error:
        raise Unenforceable(f"it is not GBNF or Lark ({str(error)[:200]})") from error
    if is_too_hard(expression):
        raise Unenforceable("it is too large")
    return expression


def _nested(grammar: str) -> str:
    return "%lark {\n" + any_to_lark(grammar) + "\n}"
