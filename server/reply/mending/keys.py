"""Notices a key that its object already has. A grammar can do so only for the keys that a schema declares."""

import re

_PART = re.compile(rb'"((?:[^"\\]|\\.)*+)(")?(\s*:)?|[{}]', re.DOTALL)


class JsonKeys:
    """The keys of the innermost open object of a JSON text. Each part of the text is read once."""

    def __init__(self) -> None:
        self._read = 0
        self._objects: list[set[bytes]] = [set()]

    def within(self, text: bytearray) -> set[bytes]:
        """`text` may only grow between calls, and ends between two members."""
        for part in _PART.finditer(text, self._read):
            if part[0] == b"{":
                self._objects.append(set())
            elif part[0] == b"}":
                self._objects = self._objects[:-1] or [set()]
            elif not part[2]:
                break
            elif part[3]:
                self._objects[-1].add(bytes(part[1]))
            self._read = part.end()
        return self._objects[-1]
