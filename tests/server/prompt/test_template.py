import copy
import re

import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.parsers.tools import Tool, ToolCall
from mlx_fill.server.prompt.template.chat_template import ChatTemplate
from mlx_fill.server.values.conversation import Message, RequestError
from tests.support.cards import CHATML, own_template, shared_templates, shared_text
from tests.support.talk import tool

AWKWARD = Tool(
    "awkward",
    parameters={
        "properties": {
            "choice": {"enum": [1, 2]},
            "either": {"type": ["string", "null"]},
            "maybe": {"anyOf": [{"type": "null"}, {"type": "integer"}]},
            "tree": {"$ref": "#/$defs/Node"},
            "bag": {"type": "object"},
            "list": {"type": "array"},
            "free": {},
            "yes": True,
        },
        "$defs": {"Node": {"properties": {"kids": {"items": {"$ref": "#/$defs/Node"}}}}},
    },
)
TOOLS = [tool("look_up", term="string"), Tool("bare"), AWKWARD]


def said(role, number, **fields):
    return Message(role, f"text{number}x", **fields)


def calls(*numbers):
    return tuple(ToolCall(f"call_{n}_with_a_long_id", "look_up", {"term": f"text{n}x"}) for n in numbers)


def result(number, call):
    return said("tool", number, call_id=f"call_{call}_with_a_long_id")


CONVERSATIONS = {
    "loop": [
        said("system", 1),
        said("user", 2),
        Message("assistant", calls=calls(3, 4)),
        result(6, 4),
        result(5, 3),
        said("assistant", 7, reasoning="Thinking."),
        said("user", 8),
        said("assistant", 9, calls=calls(10), reasoning="Thinking."),
        result(11, 10),
    ],
    "late system": [
        said("system", 1),
        said("system", 2),
        said("user", 3),
        said("assistant", 4),
        said("system", 5),
    ],
    "no user": [said("system", 1), Message("assistant", calls=calls(2)), result(3, 2)],
    "repeats": [said("user", 1), said("user", 2), Message("assistant"), said("user", 3)],
    "interrupted": [said("user", 1), Message("assistant", calls=calls(2)), result(3, 2), said("user", 4)],
    "orphan result": [said("user", 1), said("assistant", 2), result(3, 9)],
    "only system": [said("system", 1)],
}
STRICT = """
{%- for m in messages %}
{%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Alternate.') }}{% endif %}
{{- '<' + m.role + '>' + m.content }}
{%- endfor %}"""


def check_nothing_is_dropped(source):
    template, before = ChatTemplate(source), copy.deepcopy(AWKWARD)
    for name, messages in CONVERSATIONS.items():
        for tools in (TOOLS, []):
            text = template.render(messages, tools)
            assert set(re.findall(r"text\d+x", text)) == set(re.findall(r"text\d+x", repr(messages))), name
            assert all(declared.name in text for declared in tools), name
    assert before == AWKWARD


@pytest.mark.parametrize("name", shared_templates())
def test_a_real_template_renders_every_shape_of_conversation_and_drops_nothing(name):
    check_nothing_is_dropped(shared_text(f"templates/{name}.jinja"))


@pytest.mark.parametrize("source", [CHATML, STRICT, own_template("qwen_xml"), own_template("llama3")])
def test_a_small_template_renders_every_shape_of_conversation_and_drops_nothing(source):
    check_nothing_is_dropped(source)


@pytest.mark.parametrize("source", [CHATML, own_template("qwen_xml")])
@pytest.mark.parametrize("name", ["loop", "interrupted"])
def test_appending_a_message_only_appends_to_the_prompt(source, name):
    template, messages = ChatTemplate(source), CONVERSATIONS[name]
    longer = [*messages, said("assistant", 20), said("system", 21), said("user", 22)]
    assert template.render(longer, TOOLS).startswith(template.render(messages, TOOLS))


def test_results_come_in_the_order_of_their_calls():
    text = ChatTemplate(CHATML).render(CONVERSATIONS["loop"], TOOLS)
    assert text.index("text5x") < text.index("text6x")


def test_a_template_that_reads_types_gets_one_on_every_node():
    listing = "{% for t in tools or [] %}{{ t.function.name }}"
    listing += "{% for k, p in t.function.parameters.properties.items() %}"
    source = listing + "{{ k + ':' + (p.type | upper) if p is mapping }} {% endfor %}{% endfor %}"
    text = ChatTemplate(source + own_template("hermes").replace("{{ tools | tojson }}", "")).render(
        [said("user", 1)], [AWKWARD]
    )
    assert {"choice:INTEGER", "maybe:INTEGER", "tree:OBJECT", "free:STRING"} <= set(
        text.replace("awkward", "").split()
    )


def test_arguments_are_a_string_where_the_template_needs_one():
    source = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    source += "{{ c.function.name + c.function.arguments }}{% endfor %}{% endfor %}"
    assert 'look_up{"term": "text2x"}' in ChatTemplate(source).render(CONVERSATIONS["no user"], TOOLS)


def test_thinking_and_its_effort_are_found_by_probing():
    guard = "{% if reasoning_effort not in ['low', 'high', undefined] %}{{ raise_exception('?') }}{% endif %}"
    thinking = ChatTemplate(
        guard + "{{ reasoning_effort }}{{ 'off' if thinking is false }}" + CHATML
    ).thinking
    assert thinking.options(None) == {}
    assert thinking.options("none") == {"thinking": False}
    assert thinking.options("minimal") == {"thinking": True, "reasoning_effort": "low"}
    assert thinking.options("xhigh") == {"thinking": True, "reasoning_effort": "high"}
    assert ChatTemplate(CHATML).thinking.options("high") == {}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for %}", "cannot render"),
        ("{% set _ = messages %}<html>Not found</html>", "does not show the user's message"),
    ],
)
def test_a_file_that_is_no_working_template_is_refused_at_once(source, cause):
    with pytest.raises(UserError, match=cause):
        ChatTemplate(source)


def test_a_template_that_raises_on_a_request_fails_that_request():
    template = ChatTemplate(
        "{{ raise_exception('No secrets.') if 'secret' in messages[-1].content }}" + CHATML
    )
    with pytest.raises(RequestError, match="No secrets"):
        template.render([Message("user", "A secret.")])
