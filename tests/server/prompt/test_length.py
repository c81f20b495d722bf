import time

import pytest

from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.prompt.builder import PromptBuilder
from mlx_fill.server.prompt.template.chat_template import ChatTemplate
from mlx_fill.server.values.conversation import Message, RequestError
from tests.support.cards import CHATML, markers_in, own_template, shared_templates, shared_text
from tests.support.talk import ask, tool
from tests.support.tiny import tiny_card

LOOKS_BACK = "{% for m in messages %}{% for earlier in messages %}{% endfor %}{% endfor %}" + CHATML
KEEPS_THE_LATEST = "{% set messages = messages[-9:] %}" + CHATML
DROPS_OLD_REASONING = """
{%- set asked = namespace(at=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}{% endfor %}
{%- for m in messages %}<{{ m.role }}>{{ m.reasoning_content if loop.index > asked.at }}{{ m.content }}
{%- for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}
{%- endfor %}"""
NUMBERS_CALLS = """
{%- set calls = namespace(made=0) %}
{%- for m in messages %}<{{ m.role }}>{{ m.content }}
{%- for c in m.tool_calls or [] %}#{{ calls.made }}:{{ c.function.name }}{{ c.function.arguments | tojson }}
{%- set calls.made = calls.made + 1 %}{% endfor %}
{%- if m.role == 'tool' %}#{{ calls.made - 1 }}:{% endif %}
{%- endfor %}{{ tools | tojson }}"""
NUMBERS_FROM_ONE = NUMBERS_CALLS.replace("made=0", "made=1")
NUMBERS_EACH_TURN = NUMBERS_CALLS.replace(
    "{{ m.content }}", "{{ m.content }}{% if m.role == 'user' %}{% set calls.made = 0 %}{% endif %}"
)
THOUGHT = "Let me think. " * 20


def chat(turns):
    for n in range(turns):
        yield from (Message("user", f"Question {n}?"), Message("assistant", f"Answer {n}.", THOUGHT))


def calls(turns):
    for n in range(turns):
        yield Message("assistant", "", THOUGHT, (ToolCall(f"c{n}", "look", {"term": f"word {n}"}),))
        yield Message("tool", f"Result {n}.", call_id=f"c{n}")


def build(source, context, messages):
    """Gives a function, so that what it takes to load the template is not timed."""
    card = tiny_card(source, markers_in(source))
    builder = PromptBuilder(card.template, card.vocabulary(), context)
    return lambda: builder.build(ask(*messages, tools=[tool("look", term="string")]))


def check_what_just_fits_is_served(source):
    messages = [*chat(30), "Go.", *calls(70), Message("assistant", "Done."), "Again.", *calls(70)]
    ids = build(source, 10**7, messages)().ids
    assert build(source, len(ids) + 1, messages)().ids == ids


def check_refused_quickly(source):
    for messages in ([*chat(2500), "Go."], ["Go.", *calls(2500)]):
        overlong, start = build(source, 16_000, messages), time.process_time()
        with pytest.raises(RequestError) as refusal:
            overlong()
        assert refusal.value.code == "context_length_exceeded"
        assert time.process_time() - start < 1


@pytest.mark.parametrize("source", [CHATML, DROPS_OLD_REASONING, NUMBERS_CALLS])
@pytest.mark.parametrize("messages", [[*chat(150), "Go."], ["Go.", *calls(150)]])
def test_a_history_that_is_one_token_too_long_is_never_rendered_whole(source, messages, monkeypatch):
    overlong = build(source, len(build(source, 10**7, messages)().ids), messages)
    monkeypatch.setattr(ChatTemplate, "render", lambda *_, **__: pytest.fail("It was rendered whole."))
    with pytest.raises(RequestError, match="maximum context length"):
        overlong()


@pytest.mark.parametrize(
    "source",
    [
        *(CHATML, DROPS_OLD_REASONING, KEEPS_THE_LATEST, own_template("harmony")),
        *(NUMBERS_CALLS, NUMBERS_FROM_ONE, NUMBERS_EACH_TURN),
    ],
)
def test_a_long_history_that_just_fits_is_served(source):
    check_what_just_fits_is_served(source)


def test_an_overlong_history_is_refused_quickly_under_a_quadratic_template():
    check_refused_quickly(LOOKS_BACK)


@pytest.mark.parametrize("name", shared_templates())
def test_a_long_history_that_just_fits_is_served_under_a_real_template(name):
    check_what_just_fits_is_served(shared_text(f"templates/{name}.jinja"))


@pytest.mark.parametrize("name", ["gemma-4", "deepseek-v3.2", "cohere-command-r7b", "cohere-2moe"])
def test_an_overlong_history_is_refused_quickly_under_a_real_quadratic_template(name):
    check_refused_quickly(shared_text(f"templates/{name}.jinja"))
