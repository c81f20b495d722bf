"""Learns how a template writes calls, by comparing its renderings of the probes.

For each way to read arguments, this proposes the markers that it would need. The caller tries each proposal.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from mlx_fill.configs.format import Calls, Format
from mlx_fill.parsers.detect.derive_prose import without_markers
from mlx_fill.parsers.detect.probes import PAIR, Probes, call
from mlx_fill.parsers.detect.spans import TAG, atoms, between, shared_end, shared_start
from mlx_fill.parsers.sentinels import (
    KEY,
    NAME,
    OTHER_KEY,
    OTHER_NAME,
    OTHER_VALUE,
    VALUE,
)

_Toml = dict[str, Any]
_Render = Callable[[_Toml], str]  # Gives the skeleton of one call with these arguments.
_OBJECT = re.compile(
    rf"""("?)\{{\s*\\?["']{KEY}\\?["']\s*:\s*\\?["']{VALUE}.*?{OTHER_VALUE}\\?["']\s*\}}\1""", re.DOTALL
)
_LITERALS = re.compile(
    rf"([{{(])\s*{KEY}\s*([:=])\s*(\S+?){VALUE}\3\s*,\s*{OTHER_KEY}\s*\2\s*\3{OTHER_VALUE}\3\s*([}})])"
)
_SAMPLES = (("number", 7), ("boolean", True), ("null", None), ("object", PAIR), ("array", [VALUE]))


@dataclass(frozen=True, slots=True)
class _Proposal:
    arguments: _Toml
    body: re.Pattern[str]  # Matches what this reader reads of one call.


def derive_calls(probes: Probes, prose: Format) -> Iterator[Calls]:
    def render(arguments: _Toml) -> str:
        return _skeleton(probes.oracle.reply([call(arguments)]) or "", prose)

    one, two = (_skeleton(reply, prose) for reply in (probes.one, probes.two))
    if NAME not in one:
        return
    for proposal in (*_envelopes(one), *_objects(one), *_tags(one, render)):
        table = _around(proposal, two if OTHER_NAME in two else one, probes.prompt)
        if prose.skip and prose.skip[0] in between(probes.two, VALUE, OTHER_NAME):
            table["separator"] += prose.skip[0]  # Each call is a message.
        with suppress(ValidationError):
            calls = Calls.model_validate(table)
            yield calls
            if calls.open:
                yield _with_short_spellings(calls, render({}))


def _with_short_spellings(calls: Calls, empty: str) -> Calls:
    """For a template that leaves out the markup around the arguments when there are none."""
    before, name, after = calls.open[0].partition("{name}")
    rest = "".join(_marker(empty.partition(NAME)[2].removesuffix("".join(calls.section.close))))
    kept = shared_start(after, rest)
    short = {"open": (*calls.open, before + name + kept), "close": calls.close + _marker(rest[len(kept) :])}
    return calls.model_copy(update=short)


def _skeleton(reply: str, prose: Format) -> str:
    """A reply's calls alone, with a slot for each id or counter."""
    reasoning, content = prose.reasoning, prose.content
    for header in prose.skip:
        reply = reply.replace(header, "")
    reply = without_markers(reply, reasoning.open + reasoning.close + content.open + content.close)
    last = max(map(reply.rfind, (NAME, OTHER_NAME, VALUE, OTHER_VALUE, KEY)))
    stop = min((place for end in prose.end if (place := reply.find(end, last)) >= 0), default=len(reply))
    return re.sub(rf"({TAG})|\w*\d\w*", lambda match: match[1] or "{id}", reply[:stop]).rstrip()


def _around(proposal: _Proposal, text: str, prompt: str) -> _Toml:
    """Divide what stands before, between and after the calls' arguments among the markers."""
    # `split` also gives what the pattern's groups matched, which the stride leaves out.
    gaps = proposal.body.split(text)[:: proposal.body.groups + 1]
    enveloped = proposal.arguments["reader"] == "envelope"
    if enveloped:  # The name may also stand ahead of the envelope, and is then a part of the opening marker.
        gaps = [gap.replace(OTHER_NAME, "{name}").replace(NAME, "{name}") for gap in gaps]
    before, middle, after = gaps[0].lstrip("\n"), gaps[1] if len(gaps) > 2 else None, gaps[-1]
    before, named, rest = before.partition(NAME)
    if middle is None:
        listed = re.fullmatch(r"(.*)\[\s*([^\[\]\w]*)", before, re.DOTALL) if "]" in after else None
        opening, closing = (listed[2], after.partition("]")[0]) if listed else (before, after)
        separator = ", " if listed else ""
    else:
        middle = middle.partition(OTHER_NAME)[0]
        opening = shared_end(before, middle) if before else shared_end(prompt, middle).lstrip()
        closing = shared_start(middle.removesuffix(opening), after.replace(OTHER_NAME, NAME))
        separator = middle.removesuffix(opening).removeprefix(closing)
        after = after.replace(OTHER_NAME, NAME)
    section_open, section_close = before.removesuffix(opening), after.removeprefix(closing)
    is_list = section_open.rstrip().endswith("[") and section_close.lstrip().startswith("]")
    if is_list:
        section_open, section_close = section_open.rstrip()[:-1], section_close.lstrip()[1:]
    table: _Toml = {"arguments": proposal.arguments, "listed": is_list, "separator": separator}
    if not enveloped:
        table |= {"open": _marker(opening + named + rest), "close": _marker(closing)}
    elif opening.strip() or closing.strip():
        start = section_open + opening
        unnamed = _marker(start.removeprefix("{name}")) if start.startswith("{name}") else ()
        wrapper = {"open": _marker(start) + unnamed, "close": _marker(closing), "per_call": True}
        return table | {"section": wrapper}
    return table | {"section": {"open": _marker(section_open), "close": _marker(section_close)}}


def _marker(text: str) -> tuple[str, ...]:
    text = text.replace(NAME, "{name}").replace(OTHER_KEY, KEY).replace(KEY, "{key}")
    return (text,) if text.strip() else ()


def _envelopes(one: str) -> Iterator[_Proposal]:
    flat = re.compile(rf"\{{(?!id)(?:[^{{}}]|\{{id\}})*{_OBJECT.pattern}(?:[^{{}}]|\{{id\}})*\}}", re.DOTALL)
    if not (match := flat.search(one)):
        return
    with suppress(ValueError, KeyError):
        members = json.loads(re.sub(r'(?<!")\{id\}', "0", match[0]))
        keys = {json.dumps(value): key for key, value in members.items()}
        id_key = keys.get('"{id}"', "")
        arguments = {
            "reader": "envelope",
            "name_key": keys[json.dumps(NAME)],
            "arguments_key": [key for value, key in keys.items() if OTHER_VALUE in value],
            "id_key": id_key,
            "id_first": next(iter(members)) == id_key,
        }
        yield _Proposal(arguments, flat)


def _objects(one: str) -> Iterator[_Proposal]:
    if _OBJECT.search(one):
        yield _Proposal({"reader": "json"}, _OBJECT)
    elif match := _LITERALS.search(one):
        literals = {"brackets": match[1] + match[4], "assign": match[2], "quote": match[3]}
        yield _Proposal({"reader": "literals", **literals}, _LITERALS)


def _tags(one: str, render: _Render) -> Iterator[_Proposal]:
    if _OBJECT.search(one) or OTHER_VALUE not in one:
        return
    head, joint = one.partition(KEY)[0], between(one, VALUE, OTHER_KEY)
    before_key = shared_end(head, joint).lstrip()
    after_key = between(one, KEY, VALUE)
    joint = joint.removesuffix(before_key)
    after_value = shared_start(joint, one.partition(OTHER_VALUE)[2].replace(OTHER_KEY, KEY))
    separator = joint.removeprefix(after_value)
    first = f"{before_key}{KEY}{after_key}{VALUE}{after_value}"
    body = re.compile(
        re.escape(first + separator + first.replace(KEY, OTHER_KEY).replace(VALUE, OTHER_VALUE))
    )

    is_quoted = after_key.endswith('"') and after_value.startswith('"') and '"{id}"' not in render({KEY: 7})
    if is_quoted:
        after_key, after_value = after_key[:-1], after_value[1:]
    key, close = before_key + KEY + after_key.rstrip(), after_value.lstrip()
    words = _type_words(render)
    table: _Toml = {
        "reader": "tags",
        "key": _marker(_typed(key, words)),
        "close": _marker(close),
        "separator": separator,
        "framing": (after_key.removeprefix(after_key.rstrip()), after_value.removesuffix(close)),
        "quoted": is_quoted,
        "types": words or None,
    }
    markup = render({KEY: f"{VALUE}<&>\n{OTHER_VALUE}"})
    table["escaped"] = "&<>\"'" if "&lt;" in markup else ""
    wrapper = between(markup, KEY + after_key, VALUE), between(markup, OTHER_VALUE, after_value or "\0")
    if all(wrapper) and not is_quoted:
        table["verbatim"] = wrapper
    array_key = _typed(key, words).replace("{type}", words.get("array", ""))
    item = between(render({KEY: [VALUE]}), array_key, VALUE).strip()
    if re.search(r"\w", item):
        table["item"] = _marker(_typed(item, words))
    yield _Proposal(table, body)


def _type_words(render: _Render) -> dict[str, str]:
    """A type is named where the renderings of a string and another value first differ, before the value."""
    string = atoms(render({KEY: VALUE}).partition(VALUE)[0])
    words = {}
    for kind, value in _SAMPLES:
        pairs = zip(string, atoms(render({KEY: value})), strict=False)
        differing = next((pair for pair in pairs if pair[0] != pair[1]), None)
        if differing and all(word.isidentifier() for word in differing):
            words["string"], words[kind] = differing
    return words


def _typed(marker: str, words: dict[str, str]) -> str:
    return re.sub(rf"(?s)(.*)\b{words['string']}\b", r"\1{type}", marker) if words else marker
