"""Calls llguidance's compiler, with guards against the schemas that crash or hang it."""

import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_MIB = 1 << 20
_STACK_BYTES_PER_CHARACTER = 512
_MOST_STACK_BYTES = 256 * _MIB  # Enough for a chain through as many rules as a grammar may have.
_STACK_SIZE_LOCK = threading.Lock()  # That setting belongs to the whole process.
_MULTIPLE = re.compile(r'"multipleOf"\s*:\s*(-?\d+(?:\.\d+)?(?:[eE][-+]?\d{1,3})?)')
_PATTERN = re.compile(r'"pattern"\s*:\s*"')
# None of llguidance's own limits stops these costs.
_MOST_REMAINDERS = 100_000  # It visits every remainder of a `multipleOf`.
_MOST_PATTERNS = 16  # Each one more on the same string doubles the time.
_MOST_OBJECTS = 2000  # Time grows with the square of an object's optional keys,
_MOST_REGEX_CHARACTERS = 16_000  # and with the square of a pattern's optional parts.


def new_matcher(tokenizer: LLTokenizer, grammar: str, limits: LLParserLimits | None = None) -> LLMatcher:
    """The compiler recurses along every chain of rules, and a full stack ends the process.

    So a long grammar gets a thread with a stack to match, of which only the part in use takes memory.
    """
    make = partial(LLMatcher, tokenizer, grammar, log_level=0, limits=limits)
    stack_bytes = min(_STACK_BYTES_PER_CHARACTER * len(grammar), _MOST_STACK_BYTES) // _MIB * _MIB
    if not stack_bytes:
        return make()
    with ThreadPoolExecutor(1, "grammar") as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(stack_bytes + 16 * _MIB)
            try:
                made = pool.submit(make)
            finally:
                threading.stack_size(usual)
        return made.result()


def compiles(expression: str) -> bool:
    """Whether llguidance takes this terminal or `%json` schema, and soon."""
    grammar = f"start: {expression}" if expression.startswith("%json") else f"start: T\nT: {expression}"
    return not (is_too_hard(expression) or new_matcher(_bytes(), grammar).is_error())


def is_too_hard(expression: str) -> bool:
    hard_schema = "%json" in expression and (
        math.lcm(*map(_digits, _MULTIPLE.findall(expression))) > _MOST_REMAINDERS
        or len(_PATTERN.findall(expression)) > _MOST_PATTERNS
        or expression.count("{") > _MOST_OBJECTS
    )
    if hard_schema or expression.startswith("%json"):
        return hard_schema
    longest = max(map(len, expression.splitlines()), default=0)
    return expression.count("/ & /") > _MOST_PATTERNS or longest > _MOST_REGEX_CHARACTERS


def _digits(number: str) -> int:
    """The number without its decimal point."""
    value = Decimal(number).normalize()
    return int(value.scaleb(max(0, -int(value.as_tuple().exponent)))) or 1


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
