"""When a grammar applies to a reply, and when the reply is free."""

import numpy as np
import pytest

from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.tools import Tool
from mlx_fill.server.reply.matcher import Lexicon, MatcherError
from mlx_fill.server.values.conversation import AnswerSchema, Message, RequestError, ToolChoice
from tests.parsers.grammar.support import closed, rig
from tests.parsers.support import FORMATS, calls_of, written

END = "<|im_end|>"
PORT = closed(port={"type": "string"})
TOOLS = (Tool("tide", parameters=PORT, strict=True), Tool("clock", strict=True))
LOOSE = (Tool("tide", parameters=PORT), Tool("clock"))
TIDE, CLOCK = ("tide", {"port": "Brest"}), ("clock", {})
GOOD, BAD = written("hermes", TIDE), written("hermes", ("tide", {"port": {"type": "string"}}))
ANSWER, JSON = AnswerSchema(PORT), '{"port": "Brest"}'
REQUIRED = ToolChoice("required")
either_spelling = pytest.mark.parametrize("control", [True, False], ids=["tokens", "text"])


def accepts(text, name="hermes", control=True, **fields):
    return rig(name, control).start(**fields).accepts(text)


def force(run):
    while forced := list(run.constraint.forced()):
        assert np.flatnonzero(run.constraint.overrule(0)).tolist() == forced[:1]
        run.write(forced[0])


def test_a_request_that_asks_for_nothing_has_no_constraint():
    assert rig("llama3").start(tools=LOOSE).constraint is None


@either_spelling
@pytest.mark.parametrize(
    "before", ["", "Let me look.\n", "<think>Hm.</think>\n", GOOD + "\n", GOOD + " And: "]
)
def test_a_call_is_held_to_its_schema_wherever_it_opens(before, control):
    assert accepts(f"{before}{GOOD}\nDone.{END}", control=control, tools=TOOLS)
    assert not accepts(before + BAD, control=control, tools=TOOLS)


@pytest.mark.parametrize("name", FORMATS)
def test_a_later_call_is_held_as_the_first_is(name):
    text = written(name, CLOCK, ("tide", {"harbour": "Brest"})).replace("<|call|>", "<|end|>")
    assert not accepts(text, name, tools=TOOLS)


@either_spelling
@pytest.mark.parametrize(
    "quoting", ["Write `{}` for it.", "```\n{}\n```\nSo.", 'It is "{}", so.', "<think>{}</think>No."]
)
def test_an_opener_that_is_only_quoted_forces_nothing(quoting, control):
    for quoted in ("<tool_call>", BAD.replace("\n", "")):
        assert accepts(quoting.format(quoted) + END, control=control, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name":"tide","arguments":{"port":"Brest"}}</tool_call>'),
        (
            "hermes",
            "<tool_call>{\n  'name': 'tide',\n  'parameters': {\n    'port': 'Brest',\n  }\n}</tool_call>",
        ),
        ("llama3", '{"type": "function", "name": "tide", "parameters": {"port": "Brest"}}'),
        ("qwen_xml", "<function=tide><parameter=port>Brest</parameter></function>"),
        ("mistral", '[TOOL_CALLS] [{"name": "tide", "arguments": {"port": "Brest"}, "id": "a1"}]'),
        (
            "harmony",
            '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port":"Brest"}<|call|>',
        ),
        ("pythonic", '[tide(port="""Brest""")]'),
        ("minicpm", "<function name='tide'><param name='port'><![CDATA[Brest]]></param></function>"),
    ],
)
def test_other_spellings_that_the_parser_reads_stay_legal(name, text):
    run = rig(name).start(tools=TOOLS)
    assert run.accepts(text + END)
    assert (calls_of(run.message), run.bound) == ([TIDE], True)


@pytest.mark.parametrize("space", [" ", "\n", "\t", " \n"])
def test_whitespace_cannot_go_on(space):
    assert not accepts('<tool_call>{"name":' + space * 8, tools=TOOLS)
    assert not accepts(space * 8, answer=ANSWER)


def test_a_marker_that_is_a_control_token_cannot_be_spelled_out():
    run = rig("hermes").start(tools=TOOLS, tool_choice=REQUIRED)
    assert not run.accepts("<")
    assert "<tool_call>" in run.next_pieces()


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_the_allowed_tools_can_be_called(mode):
    fields = {"tools": TOOLS, "tool_choice": ToolChoice(mode, ("clock",))}
    assert accepts(written("hermes", CLOCK) + END, **fields)
    run = rig("hermes").start(**fields)
    assert run.accepts(GOOD + END) == (mode == "auto")
    assert not run.message.calls
    assert accepts("No." + END, **fields) == (mode == "auto")


@pytest.mark.parametrize("name", ["hermes", "gemma4", "mistral", "deepseek", "kimi_k3", "cohere_cmd3"])
def test_with_no_calls_allowed_the_opener_is_never_written(name):
    fields = {"tools": TOOLS, "tool_choice": ToolChoice("none")}
    assert accepts(written(name, content="High at noon.", reasoning="Hm.") + END, name, **fields)
    run = rig(name).start(**fields)
    text = written(name, TIDE)
    assert not run.accepts(text)
    assert len(run.text) < text.index("tide")
    mask = run.constraint.overrule(run.refused)
    assert not mask[run.vocabulary.encode(text)[len(run.written)]]
    assert mask[ord("A")]


def test_with_tools_and_a_schema_a_call_or_an_answer_is_legal():
    for name in ("hermes", "llama3", "qwen_xml"):
        texts = (written(name, TIDE), JSON, "High at noon.", '{"port": 1}', written(name, ("tide", {})))
        verdicts = [accepts(text + END, name, tools=TOOLS, answer=ANSWER) for text in texts]
        assert verdicts == [True, True, False, False, False]


def test_an_answer_that_reads_as_a_call_is_held_to_the_tool():
    bare = BAD.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
    assert not accepts(bare, tools=TOOLS, answer=AnswerSchema({"type": "object"}))


@pytest.mark.parametrize("name", FORMATS)
def test_the_templates_own_reasoning_comes_freely_before_a_forced_call_or_an_answer(name):
    thought = {"reasoning": "Is it {a} or [b]?"}
    assert accepts(written(name, TIDE, **thought) + END, name, tools=TOOLS, tool_choice=REQUIRED)
    assert accepts(written(name, content=JSON, **thought) + END, name, answer=ANSWER)
    assert not accepts(written(name, content="High.", **thought), name, answer=ANSWER)


@either_spelling
def test_the_grammar_starts_where_reasoning_that_the_prompt_opened_ends(control):
    fields = {"control": control, "tail": "<think>\n", "answer": ANSWER}
    assert accepts(f"Hm.\n</think>\n\n{JSON}{END}", **fields)
    assert not accepts("Hm.\n</think>\n\nHigh", **fields)
    assert not accepts("Hm.\n</think><", **fields)


@pytest.mark.parametrize(
    "fields", [{"effort": "none"}, {"tail": "<think>\n\n</think>\n\n"}, {"name": "llama3"}]
)
def test_where_the_model_cannot_reason_the_grammar_starts_at_once(fields):
    assert not accepts("<think>", answer=ANSWER, **fields)


@either_spelling
def test_a_model_that_ends_its_turn_while_reasoning_is_taken_to_its_call(control):
    run = rig("hermes", control).start("<think>", tools=TOOLS, tool_choice=REQUIRED)
    assert not run.accepts("Nothing to do." + END)
    run.constraint.overrule(run.refused)
    force(run)
    assert not run.accepts(END)
    assert run.accepts(GOOD + END)
    assert (run.message.reasoning, calls_of(run.message)) == ("Nothing to do.", [TIDE])


def test_a_marker_that_ends_the_turn_cannot_stand_in_reasoning_before_an_answer():
    run = rig("poolside").start("<think>", answer=ANSWER)
    assert not run.accepts("Done.</assistant>")


def test_a_draft_of_a_strict_call_cannot_end_the_turn():
    assert accepts(f"<think>{BAD}{END}", tools=LOOSE)
    assert not accepts(f"<think>{BAD}{END}", tools=TOOLS)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "llama3"])
def test_a_model_that_ends_its_turn_while_reasoning_has_its_reasoning_closed_once(name):
    opening = rig(name).format.reasoning.open[0]
    run = rig(name).start(opening)
    assert not run.accepts("It is high." + END)
    run.constraint.overrule(run.refused)
    force(run)
    assert run.accepts(f"{opening}Or low?{END}")


@pytest.mark.parametrize(("thought", "kept"), [("abcdef", "abcd"), ("abc潮d", "abc潮"), ("ab</think>", "ab")])
def test_a_budget_closes_reasoning_cleanly(thought, kept):
    run = rig("hermes", False).start("<think>", thinking_budget=4)
    run.accepts(thought)
    force(run)
    assert run.accepts("High." + END)
    assert (run.message.reasoning, run.message.content) == (kept, "High.")


@pytest.mark.parametrize("name", FORMATS)
def test_a_budget_closes_the_reasoning_of_every_format(name):
    run = rig(name).start(rig(name).format.reasoning.open[0], thinking_budget=2)
    assert not run.accepts("abc")
    force(run)
    assert run.accepts("High." + END)
    assert (run.message.reasoning, run.message.content) == ("ab", "High.")


def test_a_continued_answer_goes_on_from_its_own_start():
    def continuing(content):
        messages = (Message("user", "Go."), Message("assistant", content))
        return rig("hermes").start(content, messages=messages, continue_final=True, answer=ANSWER)

    assert continuing('{\n  "port":').accepts(' "Brest"\n}' + END)
    assert not continuing('{\n  "port":').accepts(" 1")
    with pytest.raises(RequestError, match="not the start of an answer"):
        continuing("Well,")


@pytest.mark.parametrize("name", ["hermes", "llama3"])
def test_a_forced_call_follows_continued_content(name):
    messages = (Message("user", "Go."), Message("assistant", "Well,"))
    run = rig(name).start("Well,", messages=messages, continue_final=True, tools=TOOLS, tool_choice=REQUIRED)
    force(run)
    assert not run.accepts(END)
    assert run.accepts(("\n" + written(name, TIDE)).removeprefix(run.text) + END)
    assert calls_of(run.message) == [TIDE]


def test_a_call_that_the_prompt_began_is_held_too():
    fields = {"tail": '<tool_call>\n{"name": "tide", "arguments": {', "tools": TOOLS}
    assert accepts('"port": "Brest"}}</tool_call>' + END, **fields)
    assert not accepts("}", **fields)


def test_forced_tokens_stop_short_of_one_that_could_merge():
    run = rig("hermes").start(answer=AnswerSchema(closed(name={"type": "string"})))
    assert run.accepts('{"')
    assert [run.vocabulary.pieces[token] for token in run.constraint.forced()] == [b"name", b'":']
    run = rig("hermes").start(answer=AnswerSchema(closed(a=closed(b={"type": "integer"}, c={"const": 1}))))
    assert run.accepts('{"a": {"b": 1,')
    assert run.vocabulary.decode(run.constraint.expected()) == ' "c": 1}}'
    run = rig("hermes").start(answer=AnswerSchema(closed(a={"type": "object"})))
    assert run.accepts('{"')
    force(run)
    assert run.text == '{"a": '  # The brace may be part of `{"`.


def test_a_token_outside_the_grammar_is_an_error_and_not_a_stop():
    run = rig("hermes").start(answer=ANSWER)
    with pytest.raises(MatcherError):
        run.write(ord("x"))


def test_a_grammar_is_compiled_once(monkeypatch):
    assert accepts(GOOD, tools=TOOLS)
    monkeypatch.setattr(rig("hermes", True).constraints._lexicon, "compile", pytest.fail)
    assert accepts(GOOD, tools=(Tool("tide", "", dict(PORT), strict=True), Tool("clock", strict=True)))


def test_large_grammars_push_each_other_out_of_the_cache(monkeypatch):
    monkeypatch.setattr("mlx_fill.server.reply.terms._GRAMMAR_CHARACTERS", 1000)
    fresh, compiled = rig.__wrapped__("hermes"), []
    compile = fresh.constraints._lexicon.compile
    monkeypatch.setattr(
        fresh.constraints._lexicon, "compile", lambda text: compiled.append(text) or compile(text)
    )
    counts = []
    for name in "abacb":
        compiled.clear()
        fresh.start(tools=(Tool(name, parameters=PORT, strict=True),))
        counts.append(bool(compiled))
    assert counts == [True, True, False, True, True]


def test_forced_text_that_the_vocabulary_cannot_spell_gives_no_token_outside_it():
    pieces = [b"a", b"b", b"<eos>"]
    encode = lambda text: [pieces.index(c.encode()) for c in text if c in "ab"]  # noqa: E731
    matcher = Lexicon(Vocabulary(pieces, encode, {"<eos>": 2}, [2]), {}).compile('start: "abcab"')
    assert matcher.forced() == [0, 1]
