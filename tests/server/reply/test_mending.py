"""Where a schema is enforced, a slip never becomes another value."""

import json

import numpy as np
import pytest

from mlx_fill.parsers.tools import Tool
from mlx_fill.server.values.conversation import AnswerSchema, ToolChoice
from tests.parsers.grammar.support import closed, rig
from tests.parsers.support import FORMATS, calls_of, written

END = "<|im_end|>"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
FILE = closed(path=STRING, text=STRING)
QUOTED = [name for name in FORMATS if '\\"' in written(name, ("act", {"text": 'a"b'}))]
TAGGED = [name for name, format in FORMATS.items() if format.calls[0].arguments.reader == "tags"]
every_format = pytest.mark.parametrize("name", FORMATS)


def insist(run, text):
    """A model that goes on with its text whatever is written for it. It takes markup before letters."""
    pieces, wishes = run.vocabulary.pieces, run.vocabulary.encode(text)
    while not run.ended:
        assert len(run.written) < 600, run.text
        token = wishes[0] if wishes else run.vocabulary.control[END]
        if not run.constraint.allows(token):
            allowed = np.flatnonzero(run.constraint.overrule(token)).tolist()
            token = min(
                allowed,
                key=lambda token: (
                    pieces[token].isspace(),
                    pieces[token] not in b"\"',<>/}])",
                    pieces[token] == b",",
                ),
            )
            token = run.vocabulary.control[END] if run.vocabulary.control[END] in allowed else token
            # Once it has been turned, it takes up its text again where that next fits.
            wishes = wishes[1:] if len(allowed) == 1 else []
        else:
            wishes = wishes[1:]
        run.write(token)
    return run


def called(name, schema, text, strict=True, control=True):
    choice = ToolChoice("auto" if strict else "required")
    tools = (Tool("act", parameters=schema, strict=strict),)
    run = insist(rig(name, control).start(tools=tools, tool_choice=choice, effort="none"), text)
    [call] = run.message.calls
    return json.loads(call.arguments, object_pairs_hook=without_repeats)


def answered(schema, text):
    run = insist(rig("hermes").start(answer=AnswerSchema(schema), effort="none"), text)
    return json.loads(run.message.content, object_pairs_hook=without_repeats)


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)


UNESCAPED = [
    'print("ready")\nrun()\n',
    'rm -r build/"old copy"',
    'print("a", "b")',
    'x = d["k"] + 1',
    'line.split(",")',
    '", ".join(parts)',
    'a 5" disk',
    'post({"k": "v"}) twice',
    'He said "no", and left.',
    '<a href="x">y</a>',
]


@pytest.mark.parametrize("strict", [True, False], ids=["strict", "forced"])
@pytest.mark.parametrize("name", QUOTED)
def test_an_unescaped_quote_does_not_end_a_string(name, strict):
    for text in UNESCAPED:
        for arguments in ({"path": "a", "text": text}, {"text": text, "path": "a"}):
            output = written(name, ("act", arguments)).replace('\\"', '"')
            assert called(name, FILE, output, strict) == arguments


@pytest.mark.parametrize("text", UNESCAPED)
def test_an_unescaped_quote_does_not_end_a_string_of_an_answer(text):
    for schema, answer in (
        (FILE, {"path": "a", "text": text}),
        (closed(text=STRING, path=STRING), {"text": text, "path": "a"}),
    ):
        assert answered(schema, json.dumps(answer).replace('\\"', '"')) == answer


NEAREST = [
    (INTEGER | {"minimum": 1, "maximum": 100}, 250, 100),
    (INTEGER | {"minimum": 10, "maximum": 19}, 25, 19),
    (INTEGER | {"minimum": 10}, 5, 10),
    (INTEGER | {"minimum": 0}, -3, 0),
    (INTEGER | {"exclusiveMaximum": 100}, 1000, 99),
    (INTEGER | {"multipleOf": 5, "minimum": 0, "maximum": 52}, 777, 50),
    (INTEGER, 2.75, 3),
    ({"type": "number", "minimum": 0, "maximum": 1.5}, 12.25, 1.5),
    ({"enum": [10, 20, 50]}, 24, 20),
    ({"type": "array", "items": INTEGER | {"maximum": 9}}, [1, 70, 2], [1, 9, 2]),
]


@every_format
def test_a_number_past_a_bound_is_read_as_the_bound(name):
    for schema, wanted, got in NEAREST:
        output = written(name, ("act", {"n": wanted, "path": "a"}))
        assert called(name, closed(n=schema, path=STRING), output) == {"n": got, "path": "a"}


@pytest.mark.parametrize(("schema", "wanted", "got"), NEAREST)
def test_a_number_past_a_bound_is_read_as_the_bound_in_an_answer(schema, wanted, got):
    assert answered(closed(n=schema), json.dumps({"n": wanted})) == {"n": got}
    assert answered(schema, json.dumps(wanted)) == got


@every_format
def test_a_forced_call_keeps_values_of_the_right_type(name):
    schema = closed(
        ["limit"],
        limit=INTEGER | {"maximum": 100},
        note=STRING | {"maxLength": 3, "pattern": "^a"},
        start=STRING | {"format": "date-time"},
        state={"enum": ["open"]},
        tags={"type": "array", "items": STRING, "maxItems": 1},
    )
    given = {
        "limit": 250,
        "note": "Drop all",
        "start": "2027-03-04T09:30",
        "state": "shut",
        "tags": ["a", "b"],
    }
    assert called(name, schema, written(name, ("act", given)), strict=False) == given


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma4", "pythonic"])
def test_a_forced_call_has_no_value_invented_for_an_optional_null(name):
    given = {"path": "a", "page": None}
    schema = closed(["path"], path=STRING, page=INTEGER)
    assert called(name, schema, written(name, ("act", given)), strict=False) == given


@every_format
def test_a_string_in_a_union_may_begin_like_another_type(name):
    others = [INTEGER | {"minimum": 0}, {"type": "array", "items": STRING}, closed(a=INTEGER)]
    schema = closed(ref={"anyOf": [STRING, *others]})
    for value in ("3f2a9c", "2027-01-02", "-rf", "3 apples", "[WIP] Fix", "{name} is", 12, ["a"], {"a": 1}):
        assert called(name, schema, written(name, ("act", {"ref": value}))) == {"ref": value}
    dated = closed(ref={"anyOf": [STRING | {"format": "date"}, INTEGER]})
    for value in ("2027-01-02", 2027):
        assert called(name, dated, written(name, ("act", {"ref": value}))) == {"ref": value}


@pytest.mark.parametrize("control", [True, False], ids=["tokens", "text"])
@every_format
def test_a_key_too_many_or_too_few_puts_no_markup_into_a_value(name, control):
    given = {"path": "a.txt", "text": "hello"}
    extra = written(name, ("act", given | {"mode": "append"}))
    assert called(name, FILE, extra, control=control) == given
    optional = closed(["path", "text"], path=STRING, text=STRING, encoding=STRING)
    assert called(name, optional, extra, control=control) == given
    short = written(name, ("act", {"path": "a.txt"}))
    assert called(name, closed(path=STRING, wet={"const": True}), short, control=control)["path"] == "a.txt"


@pytest.mark.parametrize("name", [name for name in TAGGED if name != "minimax_m3"])
def test_a_forgotten_closing_tag_is_put_in(name):
    given, close = {"path": "a.txt", "text": "hello"}, FORMATS[name].calls[0].arguments.close[0]
    before, _, after = written(name, ("act", given)).rpartition(close)
    assert called(name, FILE, before + after) == given


@pytest.mark.parametrize("name", QUOTED)
def test_a_forgotten_closing_quote_is_put_in(name):
    given = {"path": "a.txt", "text": "f() {}"}
    assert called(name, FILE, written(name, ("act", given)).replace('{}"', "{}")) == given


@every_format
def test_other_names_for_the_required_keys_do_not_go_on_without_end(name):
    schema = {"properties": {"filePath": {"const": "a"}}, "required": ["filePath"]}
    output = written(name, ("act", {"file_path": "a", "old_string": "x"}))
    assert "filePath" in called(name, schema, output)


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "glm", "pythonic", "mistral"])
def test_no_undeclared_key_repeats(name):
    output = written(name, ("act", {"path": "a", "mode": "x", "edom": "x"})).replace("edom", "mode")
    schema = {"properties": {"path": STRING}, "required": ["path"]}
    assert called(name, schema, output, strict=False) == {"path": "a", "mode": "x"}


def test_no_key_repeats_within_one_object_of_an_answer():
    fine = {"a": {"x": 1, "b": ', "a": '}, "b": [{"x": 1, "a": 2}, {"x": 1, "a": 2}]}
    assert answered({"type": "object"}, json.dumps(fine)) == fine
    assert answered({"type": "object"}, '{"a": 1, "b": 2, "a": 3, "a": 4}') == {"a": 1, "b": 2}


@every_format
def test_beside_a_strict_tool_other_calls_are_the_models_own(name):
    tools = (Tool("delete_note", parameters=closed(title=STRING), strict=True), Tool("act", parameters=FILE))
    own = ("act", {"file": "a", "mode": 2})
    for calls, kept in (([own], [own]), ([("delete_notes", {"title": "Taxes"})], [])):
        run = rig(name).start(tools=tools)
        assert run.accepts(written(name, *calls) + END), run.text
        assert calls_of(run.message) == kept
    both = written(name, own, ("delete_note", {"name": "Taxes"})).replace("<|call|>", "<|end|>")
    assert not rig(name).start(tools=tools).accepts(both + END)


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma4", "pythonic", "cohere_cmd5_strict"])
@pytest.mark.parametrize(
    ("format", "good", "bad"),
    [
        ("duration", ["P1DT12H", "PT30M", "P2W"], ["P", "1D"]),
        ("ipv6", ["::1", "2001:db8::8a2e:370:7334", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
        ("uri", ["https://example.org/a?b=c&d=%20#e", "mailto:a@example.org"], ["a b", "/path"]),
    ],
)
def test_strict_strings_take_these_formats(name, format, good, bad):
    tools = (Tool("act", parameters=closed(v=STRING | {"format": format}), strict=True),)
    texts = [written(name, ("act", {"v": value})) + END for value in good + bad]
    assert [rig(name).start(tools=tools).accepts(text) for text in texts] == [v in good for v in good + bad]
