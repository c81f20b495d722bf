"""Control tokens as single characters, so that text which merely spells one cannot match a marker."""

import re
from collections.abc import Iterable

from mlx_fill.parsers.read.markers import CONTROL

_CONTROL = re.compile(f"[{CONTROL}]")


def has_control(text: str) -> bool:
    return bool(_CONTROL.search(text))


class Alphabet:
    def __init__(self, markers: Iterable[str], special: frozenset[str]) -> None:
        spelled = "\0".join(markers)
        tokens = sorted((token for token in special if token.strip() and token in spelled), key=len)
        tokens.reverse()  # Longest first, since one token's text may begin with another's.
        self.codes = {token: chr(0xD800 + number) for number, token in enumerate(tokens)}
        self._texts = {ord(code): token for token, code in self.codes.items()}
        self._token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def encode(self, text: str) -> str:
        """For markers and prompts, in which a control token's text always is that token."""
        return self._token.sub(lambda match: self.codes[match[0]], text)

    def decode(self, text: str) -> str:
        return text if text.isascii() or not self._texts else text.translate(self._texts)
