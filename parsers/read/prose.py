"""Reasoning and content: trimmed of framing whitespace, cited, and watched for quotation."""

import re

from mlx_fill.parsers.events import Citation, CitedResult, Event, Reasoning, Text

_QUOTING = re.compile(r'`+|~+|[\n"“”]|[^`~\n"“”]+')
_SOURCES = re.compile(r"(\d{1,9})\s*:\s*\[([^\]]*)\]")
_NUMBER = re.compile(r"\d{1,9}")


class Quoting:
    """Follows Markdown just far enough to know where markup may only be an example."""

    def __init__(self) -> None:
        self.line_is_blank = True
        self._fence = ""  # The run of backticks or tildes that opened the code.
        self._run = ""  # Such a run at the end of the text, which may yet grow.
        self._in_quotes = False
        self._in_block_quote = False

    @property
    def in_code(self) -> bool:
        return bool(self._settled_fence())

    @property
    def quoted(self) -> bool:
        return self._in_quotes or self._in_block_quote or self.in_code

    def read(self, text: str) -> None:
        for piece in _QUOTING.findall(text):
            if self._run and piece[0] != self._run[0]:
                self._fence, self._run = self._settled_fence(), ""
            if piece == "\n":
                self._fence = self._fence if len(self._fence) >= 3 else ""
                self.line_is_blank, self._in_quotes, self._in_block_quote = True, False, False
                continue
            if piece[0] in "`~":
                self._run = (self._run + piece)[:16]
            elif piece in '"“”':
                self._in_quotes = not self._in_quotes
            elif self.line_is_blank and piece.lstrip().startswith(">"):
                self._in_block_quote = True
            self.line_is_blank = self.line_is_blank and piece.isspace()

    def _settled_fence(self) -> str:
        if self._fence:
            return "" if self._run.startswith(self._fence) else self._fence
        return "" if self._run in ("~", "~~") else self._run


class Channel:
    """Turns the text of the reasoning, or of the content, into events."""

    def __init__(self, events: list[Event], kind: type[Text | Reasoning], trim: bool) -> None:
        self.quoting = Quoting()
        self.begun = False
        self._events = events
        self._kind = kind
        self._trim = trim
        self._length = 0
        self._gap: list[str] = []  # Whitespace, which is framing unless more text follows.
        self._after_markup = False
        self._gap_is_whole = False
        self._span: list[str] | None = None  # The open citation's text.

    @property
    def citing(self) -> bool:
        return self._span is not None

    def write(self, text: str) -> None:
        if self._kind is Text:
            self.quoting.read(text)
        if self._trim and (not self.begun or self._gap_is_whole):
            text = text.lstrip()
        if self._span is not None:
            self._span.append(text)
        if words := (text.rstrip() if self._trim else text):
            self._gap.append(words)
            self._flush()
            self.begun, self._after_markup, self._gap_is_whole = True, False, False
        if len(words) < len(text):
            self._gap.append(text[len(words) :])

    def interrupt(self) -> None:
        """Markup stands here. The whitespace on one side of it is enough to divide the text around it."""
        self._after_markup, self._gap_is_whole, self._span = True, bool(self._gap), None
        self.quoting = Quoting()

    def forget(self) -> None:
        """What was written so far is the prompt's."""
        self.begun = self.begun and not self._after_markup
        self._length, self._gap, self._span = 0, [], None

    def cut_short(self) -> None:
        """The model meant to go on, so whitespace at the end is not framing."""
        if not self._after_markup:
            self._flush()

    def open_citation(self) -> None:
        self._span = []

    def close_citation(self, sources: str) -> None:
        text, self._span = "".join(self._span or ()), None
        self._flush()
        groups = _SOURCES.findall(sources) if ":" in sources else [("0", sources)]
        cited = tuple(
            CitedResult(int(call), int(n)) for call, results in groups for n in _NUMBER.findall(results)
        )
        self._events.append(
            Citation(self._length - len(text), self._length, text, cited, self._kind is Reasoning)
        )

    def _flush(self) -> None:
        if text := "".join(self._gap):
            self._events.append(self._kind(text))
            self._length += len(text)
        self._gap.clear()
