"""The reader of arguments that are written as tags, flat or nested."""

import re
from collections.abc import Container, Sequence

from mlx_fill.configs.format import Calls, Tags
from mlx_fill.parsers.read.alphabet import has_control
from mlx_fill.parsers.read.call_writer import JsonWriter, quoted
from mlx_fill.parsers.read.literal_reader import MAX_DEPTH
from mlx_fill.parsers.read.markers import Markers, Sighting, opener, through
from mlx_fill.parsers.read.scanner import Broken, Reading, Scanner, discard
from mlx_fill.parsers.read.text_value import Hint, TextValue
from mlx_fill.parsers.schema import NO_SCHEMA, Schema

_ENTITIES = (("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">"), ("&quot;", '"'), ("&apos;", "'"), ("&#39;", "'"))


def entities(escaped: str) -> dict[str, str]:
    return {entity: character for entity, character in _ENTITIES if character in escaped}


def unescape(text: str, escaped: str) -> str:
    return re.sub(r"&#?\w+;", lambda match: entities(escaped).get(match[0], match[0]), text)


class TagSyntax:
    """The call's close ends the arguments. So do the markers in `after`, if the model leaves it out."""

    def __init__(self, tags: Tags, calls: Calls, after: Sequence[str]) -> None:
        self.tags = tags
        self.escaped = calls.escaped
        self.section_open = Markers(open=calls.section.open)
        self.call_open = Markers(open=calls.open)
        self.separator = Markers(separator=[tags.separator])
        self.key = Markers(key=[through(marker, "{key}") for marker in tags.key])
        self.open = Markers(open=tags.open)
        stop = [*calls.close, *after]
        self.outer = Markers(stop=stop, key=tags.key, open=tags.open)
        self.inner = Markers(close=tags.close, item=tags.item, key=tags.key)
        keys = [opener(marker) for marker in tags.key]
        self.after_outer = Markers(next=[*stop, *keys, *tags.open])
        self.after_inner = Markers(next=[*tags.close, *keys, *map(opener, tags.item)])
        self.open_or_close = Markers(open=tags.open, close=tags.close)
        self.closers = Markers(stop=stop)
        self.text = Markers(close=tags.close, entity=entities(tags.escaped), key=tags.key, stop=stop)
        before = tags.framing[0]
        verbatim, verbatim_end = tags.verbatim or ("", "")
        self.framing = Markers(
            exact=True, plain=[before], crlf=[before.replace("\n", "\r\n")], verbatim=[verbatim]
        )
        self.verbatim_text = Markers(close=[f"{verbatim_end} {marker}" for marker in tags.close])


class _Framed:
    """Keeps the whitespace that frames a value's end out of the value."""

    def __init__(self, value: TextValue, frame: str) -> None:
        self.at_line_start = False
        self._value = value
        self._frame = frame
        self._held = ""

    def write(self, text: str) -> None:
        self.at_line_start = text.endswith("\n") if text else self.at_line_start
        if self._frame:
            text = self._held + text
            cut = max(len(text.rstrip(self._frame)), len(text) - len(self._frame))
            text, self._held = text[:cut], text[cut:]
        self._value.write(text)

    def close(self) -> None:
        self._value.write(self._held.removesuffix(self._frame))
        self._value.close()


class TagReader:
    def __init__(
        self, scan: Scanner, syntax: TagSyntax, out: JsonWriter, schema: Schema, tools: Container[str] = ()
    ) -> None:
        self._tools = tools
        self._scan = scan
        self._syntax = syntax
        self._tags = syntax.tags
        self._out = out
        self._schema = schema

    def arguments(self) -> Reading[None]:
        """Read up to the call's closing marker."""
        scan, out = self._scan, self._out
        out.write("{")
        tag: Sighting | None = None  # A key that has no value yet.
        while (found := (yield from self._next_tag())) and found.kind != "stop":
            scan.skip(found.text)
            if found.kind == "key":
                tag, out.key = found, self._key(found)
                if self._tags.open:
                    continue
            if tag:
                key = self._key(tag)
                out.write(f"{', ' if out.ended else ''}{quoted(key)}: ")
                out.begin_value()
                yield from self._value(tag, self._schema.member(key), depth=0)
                out.end_value()
            else:
                yield from TagReader(scan, self._syntax, JsonWriter(), NO_SCHEMA)._value(found, NO_SCHEMA, 0)
            tag = None
        if not found and scan.truncated:
            raise Broken
        out.key = None
        out.write("}")

    def _next_tag(self) -> Reading[Sighting | None]:
        scan, syntax = self._scan, self._syntax
        if not (yield from self._gap()):
            return None
        if found := (yield from scan.peek(syntax.key)):
            self._out.key = self._key(found)
        # After a mere mention of the opener, all the rest of the reply would pass for stray text.
        if self._tags.stray_text and self._schema.node is not None:
            if (found := (yield from scan.until(syntax.outer, discard))) or scan.truncated:
                return found
        elif found := (yield from scan.peek(syntax.outer)):
            return found
        raise Broken

    def _gap(self) -> Reading[str]:
        """Pass what stands between two tags, and give the character after it."""
        if (following := (yield from self._scan.run())) and (
            yield from self._scan.take(self._syntax.separator)
        ):
            return (yield from self._scan.run())
        return following

    def _key(self, tag: Sighting) -> str:
        if tag.kind == "item" and (as_key := self._syntax.key.whole.match(tag.text)):
            tag = self._syntax.key.found(as_key)  # The marker of an item may be that of a key called so.
        key = unescape(tag.slots.get("key", ""), self._syntax.escaped)
        return key if key == key.strip() or self._schema.member(key).node is not None else key.strip()

    def _value(self, tag: Sighting, schema: Schema, depth: int) -> Reading[None]:
        words, word = self._tags.types, tag.slots.get("type")
        hint: Hint = "json" if self._tags.quoted else ""
        if depth > MAX_DEPTH:
            raise Broken
        if words and words.binding and word:
            if self._tags.item and word in (words.object, words.array):
                return (yield from self._container(schema, word == words.array, depth + 1))
            hint = "string" if word == words.string else "json"
        elif self._tags.item and schema.types() != {"string"}:
            start = self._scan.tell()
            yield from self._scan.run()
            child = yield from self._scan.peek(self._syntax.inner)
            if child and child.kind != "close":
                kinds = schema.types() & {"object", "array"}
                is_list = kinds == {"array"} or (child.kind == "item" and kinds != {"object"})
                return (yield from self._container(schema, is_list, depth + 1))
            self._scan.seek(start)
        return (yield from self._text(tag, schema, hint, depth))

    def _container(self, schema: Schema, is_list: bool, depth: int) -> Reading[None]:
        scan, out, count = self._scan, self._out, 0
        out.write("[" if is_list else "{")
        while True:
            yield from self._gap()
            if not (tag := (yield from scan.take(self._syntax.inner))):
                raise Broken
            if tag.kind == "close":
                return out.write("]" if is_list else "}")
            out.write(", " if count else "")
            if is_list:
                yield from self._value(tag, schema.item(count), depth)
            else:
                key = self._key(tag)
                out.write(f"{quoted(key)}: ")
                yield from self._value(tag, schema.member(key), depth)
            count += 1

    def _text(self, tag: Sighting, schema: Schema, hint: Hint, depth: int) -> Reading[None]:
        scan, syntax = self._scan, self._syntax
        markers, frame = syntax.text, self._tags.framing[1]
        framing = yield from scan.take(syntax.framing)
        if framing and framing.kind == "verbatim":
            markers, frame, hint = syntax.verbatim_text, "", "string"
        elif framing and framing.kind == "crlf":
            frame = frame.replace("\n", "\r\n")
        value = _Framed(TextValue(self._out, schema, hint, nested=bool(self._tags.item)), frame)
        while found := (yield from scan.until(markers, value.write)):
            start = scan.tell()
            scan.skip(found.text)
            if found.kind == "entity":
                value.write(unescape(found.text, self._tags.escaped))
                continue
            if found.kind == "close":
                if (yield from self._closes(tag, found, depth)):
                    return value.close()
            elif depth == 0 and (yield from self._close_was_forgotten(found, value)):
                scan.seek(start)
                return value.close()
            # Another marker may begin inside this one.
            scan.seek(start + 1)
            value.write(found.text[0])
        raise Broken

    def _closes(self, tag: Sighting, close: Sighting, depth: int) -> Reading[bool]:
        """A closing tag ends a value only if the structure after it agrees."""
        scan, syntax, start = self._scan, self._syntax, self._scan.tell()
        if "key" in close.slots and self._key(close) != self._key(tag):
            return False
        if not (yield from self._gap()):
            return not scan.truncated
        if (yield from scan.peek(syntax.after_inner if depth else syntax.after_outer)):
            return True
        if not self._tags.stray_text:
            return False
        # What follows is stray text, unless the value turns out to have another closing tag.
        following = yield from scan.until(syntax.open_or_close, discard)
        scan.seek(start)
        return not following or following.kind == "open"

    def _close_was_forgotten(self, found: Sighting, value: _Framed) -> Reading[bool]:
        """True where another declared argument opens, or at closing markup before a call or the end."""
        scan, syntax = self._scan, self._syntax
        if found.kind == "key":
            key = self._key(found)
            if key == self._out.key or key in self._out.ended or key not in self._schema.keys().declared:
                return False
            if value.at_line_start or has_control(found.text):
                return True
            yield from scan.run()
            return bool((yield from scan.peek(syntax.open)))
        for _ in range(3):  # The call's, the section's and the turn's.
            if (yield from scan.finished()):
                return True
            if not (yield from scan.take(syntax.closers)):
                break
        yield from scan.take(syntax.section_open)
        yield from scan.run()
        call = yield from scan.peek(syntax.call_open)
        return call is not None and unescape(call.slots["name"], syntax.escaped) in self._tools
