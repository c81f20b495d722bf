"""Templates with habits that detection must see through, served by the real engine."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.parsers.detect.spelling import spell_calls
from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.models.hub import locate
from mlx_fill.server.models.template_file import read_template
from mlx_fill.server.prompt.template.chat_template import ChatTemplate
from mlx_fill.server.values.conversation import Message, ToolChoice
from tests.parsers.support import FORMATS, calls_of, read
from tests.support.cards import CHATML, SMALL_MODEL, make_card, markers_in, shared_text
from tests.support.serving import generate, scripted_backend
from tests.support.talk import ask, tool

KINDS = Path(__file__).with_name("kinds")
OWN = sorted(path.stem for path in KINDS.glob("*.jinja"))
PUBLIC = ["solar-open", "inkling", "lfm-2.5-instruct", "kimi-k2-instruct", "apriel-1.6", "tencent-hy3"]
PYTHONIC = ("<|tool_call_start|>", "<|tool_call_end|>")
TOOLS = [tool("save", closed=True, text="string", tags="array"), tool("clock", closed=True)]
CALLS = [("save", {"text": 'It\'s "0071"\n', "tags": [1, {"a": None}]}), ("clock", {})]


def tool_calls():
    return tuple(ToolCall(f"call{number}", *call) for number, call in enumerate(CALLS))


def source_of(name):
    return (
        (KINDS / f"{name}.jinja").read_text() if name in OWN else shared_text(f"more-templates/{name}.jinja")
    )


@cache
def control_tokens(*names):
    control = set(PYTHONIC)
    for source in map(source_of, names):
        oracle = ChatTemplate(source).oracle()
        shown = oracle.prompt + oracle.reply(tool_calls(), reasoning="Hm.")
        control |= {*markers_in(source + shown), *re.findall(r"</?\w+:\w+>", shown)}
    return tuple(sorted(marker for marker in control if "{" not in marker))


def card_of(name):
    """Templates share a tokenizer, since one takes long to load."""
    return make_card(source_of(name), control_tokens(*(OWN if name in OWN else PUBLIC)))


@pytest.mark.parametrize("name", OWN + PUBLIC)
def test_what_the_template_writes_comes_back_through_the_engine(name):
    card, replies = card_of(name), {}
    oracle = card.template.oracle(card.template.thinking.on)
    question = ask("Save it.", tools=TOOLS, template_options=card.template.thinking.on)
    strict = replace(question, tools=tuple(replace(each, strict=True) for each in TOOLS))
    forced = replace(question, tool_choice=ToolChoice("required"))
    with scripted_backend(replies, card) as backend:
        for conversation, calls in ((question, ()), (question, CALLS), (strict, CALLS), (forced, CALLS)):
            content = "" if calls else "It is saved."
            reply = oracle.reply(tool_calls() if calls else (), content, "Let me see.")
            replies[backend.render(conversation)[0]] = reply
            generation = generate(backend, conversation)
            message = generation.message
            assert message.reasoning == ("Let me see." if "Let me see." in reply else "")
            assert (message.content, calls_of(message)) == (content, list(calls))
            assert generation.finish.reason == ("tool_calls" if calls else "stop")
            assert reply.startswith(backend.decode(generation.ids))


@pytest.mark.parametrize("name", OWN + PUBLIC)
def test_past_calls_are_shown_once_encoded_and_in_the_models_own_markup(name):
    card, calls = card_of(name), tool_calls()
    results = [Message("tool", f"result{call.id}", call_id=call.id) for call in calls]
    prompt = card.template.render(
        [Message("user", "Go."), Message("assistant", calls=calls), *results], TOOLS
    )
    history = prompt.partition("Go.")[2]
    endless = card.detection.format.model_copy(update={"end": ()})
    assert calls_of(read(endless, history, TOOLS)) == CALLS
    assert "resultcall1" in history and '\\"text' not in history and "<tool_call>" not in history
    assert calls[0].arguments["tags"]


def test_the_token_that_closes_each_message_does_not_end_the_turn_though_a_config_says_so():
    source = source_of("messages")
    vocabulary = make_card(source, markers_in(source), eos=("<|over|>",)).vocabulary()
    assert vocabulary.control["<|over|>"] not in vocabulary.eos


@pytest.mark.parametrize(
    "name", ["pythonic", "gemma4", "mistral", "kimi_k2", "cohere_cmd3", "glm", "kimi_k3"]
)
def test_calls_that_are_spelled_from_a_format_read_back(name):
    assert calls_of(read(name, spell_calls(FORMATS[name].calls[0], tool_calls()), TOOLS)) == CALLS


def test_a_card_says_why_the_template_does_not_write_the_calls():
    raising = "{{ raise_exception('No calls here') if messages | selectattr('tool_calls') | list }}" + CHATML
    assert re.search("raises .*No calls here.* Hermes", make_card(raising).fallback)
    assert re.search("does not write .* Hermes", make_card().fallback)
    assert re.search("pythonic.* vocabulary", card_of("no_calls").fallback)
    assert not card_of("mutates").fallback


def test_a_template_that_may_change_lists_is_still_in_the_sandbox():
    with pytest.raises(UserError, match="unsafe"):
        ChatTemplate("{{ [].append(1) }}{{ messages.__class__.__name__ }}" + CHATML)


def test_a_template_that_is_only_in_chat_template_json_is_found(tmp_path):
    small = locate(SMALL_MODEL, weights=False, code=False)
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(small / name, tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert ModelCard.read("m", tmp_path, Settings()).template.source == CHATML


def test_a_given_file_may_hold_the_template_in_json(tmp_path):
    path = tmp_path / "given.json"
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": CHATML}]
    for text in (
        CHATML,
        json.dumps({"chat_template": CHATML}),
        json.dumps({"chat_template": named}, indent=2),
    ):
        path.write_text(text)
        assert read_template(path) == CHATML
    path.write_text('{"bos_token": "<s>"}')
    with pytest.raises(UserError, match="is JSON, but has no"):
        read_template(path)
