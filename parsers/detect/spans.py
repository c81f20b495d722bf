"""Compares renderings without cutting through a marker."""

import re
from itertools import takewhile

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
# A tag, with its name if that stands between two tokens; or a slot, a word, or any one character.
_ATOM = re.compile(rf"(?:{TAG})(?:\w+<\|[^<>\s]+>)?|\{{\w+\}}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


def shared_start(first: str, second: str) -> str:
    return "".join(_shared(atoms(first), atoms(second)))


def shared_end(first: str, second: str) -> str:
    return "".join(_shared(atoms(first)[::-1], atoms(second)[::-1])[::-1])


def between(text: str, start: str, stop: str) -> str:
    return text.partition(start)[2].partition(stop)[0]


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
