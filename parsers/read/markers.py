"""Sets of markers, which can tell a marker from text that may yet become one."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

# A control token travels through the scanner as one lone surrogate, which no decoded text holds.
CONTROL = r"\ud800-\udfff"

# What each slot cannot hold, and how long it is. The bounds keep the look-ahead, and so the time, linear.
_SLOTS = {
    "name": (r"""\s<>"'(){}\[\],=""", "{1,256}"),
    "key": (r"\n", "{0,256}"),
    "type": (r"""\s<>"'""", "{0,32}"),
    "id": (r"""\s<>"'{}\[\]:""", "{0,64}"),
    "any": (r"""\s<>"'{}\[\]""", "{0,32}"),
    "sources": (r"<>a-zA-Z\n", "{0,1024}"),
}
SLOT = re.compile(r"\{(" + "|".join(_SLOTS) + r")\}")
_PIECE = re.compile(SLOT.pattern + r"|\s+|.")


class Sighting(NamedTuple):
    kind: str
    text: str
    slots: Mapping[str, str]


class _Atom(NamedTuple):
    regex: str
    slot: str = ""
    literal: bool = False


def opener(marker: str) -> str:
    """The text before a marker's first slot."""
    return SLOT.split(marker)[0]


def through(marker: str, slot: str) -> str:
    """A marker up to the character that shows `slot` to be whole."""
    before, _, after = marker.partition(slot)
    return before + slot + opener(after)[: len(after) - len(after.lstrip()) + 1]


def _atoms(marker: str) -> list[_Atom]:
    text = marker.strip()
    atoms = []
    for piece in _PIECE.finditer(text):
        if slot := piece[1]:
            excluded, length = _SLOTS[slot]
            following = opener(text[piece.end() :]).lstrip()[:1]
            if slot in ("key", "type", "id"):
                excluded += re.escape(following)
            elif slot == "name" and following in ('"', ">"):
                excluded = r'\s<>"'
            atoms.append(_Atom(f"[^{excluded}{CONTROL}]{length}", slot))
        elif piece[0].isspace():
            atoms.append(_Atom(r"\s{0,64}"))
        else:
            atoms.append(_Atom(re.escape(piece[0]), literal=True))
    if text[-1].isalnum() and marker[-1].isspace():  # Or a longer word would match.
        atoms.append(_Atom(r"\s", literal=True))
    return atoms


class Markers:
    """Markers by kind. Of those that match at one place, the one with the most literal text wins."""

    def __init__(self, *, exact: bool = False, **kinds: Iterable[str]) -> None:
        """With `exact`, markers have no slots and their whitespace counts."""
        self._exact = exact
        self._kinds = [
            (kind, marker)
            for kind, markers in kinds.items()
            for marker in dict.fromkeys(markers)
            if (marker if exact else marker.strip())
        ]

    def __bool__(self) -> bool:
        return bool(self._kinds)

    @cached_property
    def whole(self) -> re.Pattern[str]:
        """Matches a marker."""
        return self._compile(self._whole_branches())

    @cached_property
    def growing(self) -> re.Pattern[str]:
        """As `whole`, but first matches, as the group `open`, an ending that may yet become a marker."""
        starts = {
            "".join(rf"(?:{atom.regex}|\Z)" for atom in (atoms[:-1] if atoms[-1].literal else atoms)): None
            for _, atoms in self._parsed
        }
        return self._compile([rf"(?P<open>(?:{'|'.join(starts)})\Z)", *self._whole_branches()])

    def found(self, match: re.Match[str]) -> Sighting:
        branch = match.lastgroup or ""
        kind, slots = self._branches[branch]
        return Sighting(kind, match[0], {slot: match[slot + branch] for slot in slots})

    @cached_property
    def _parsed(self) -> list[tuple[str, list[_Atom]]]:
        parsed = [
            (kind, [_Atom(re.escape(c), literal=True) for c in marker] if self._exact else _atoms(marker))
            for kind, marker in self._kinds
        ]
        return sorted(parsed, key=lambda entry: -sum(atom.literal for atom in entry[1]))

    @cached_property
    def _branches(self) -> dict[str, tuple[str, set[str]]]:
        return {
            f"_{number}": (kind, {atom.slot for atom in atoms if atom.slot})
            for number, (kind, atoms) in enumerate(self._parsed)
        }

    def _whole_branches(self) -> list[str]:
        branches = []
        for branch, (_, atoms) in zip(self._branches, self._parsed, strict=True):
            last = {atom.slot: place for place, atom in enumerate(atoms) if atom.slot}
            body = "".join(
                f"(?P<{atom.slot}{branch}>{atom.regex})" if last.get(atom.slot) == place else atom.regex
                for place, atom in enumerate(atoms)
            )
            branches.append(f"(?P<{branch}>{body})")
        return branches

    def _compile(self, branches: list[str]) -> re.Pattern[str]:
        # Looking at one character first makes the search through plain text several times faster.
        firsts = "|".join({atoms[0].regex: None for _, atoms in self._parsed})
        return re.compile(f"(?={firsts})(?:{'|'.join(branches)})" if self else "(?!)")
