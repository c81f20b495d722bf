"""Templates that no format matches."""

import pytest

from mlx_fill.parsers.detect import detect_format
from mlx_fill.parsers.sentinels import OTHER_VALUE, VALUE
from mlx_fill.parsers.tools import Tool
from mlx_fill.server.prompt.template.chat_template import ChatTemplate
from tests.parsers.support import FORMATS, TEMPLATES, calls_of, read, schema_of, tool_calls

FRAME = """
{%- if tools %}<|system|>{{ tools | tojson }}<|stop|>{% endif %}
{%- for m in messages %}<|{{ m.role }}|>
{%- if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}{{ m.content or "" }}
{%- for call in m.tool_calls or [] %}{% set name, args = call.function.name, call.function.arguments %}CALL
{%- endfor %}<|stop|>{% endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"""
EACH = "{% for k, v in args.items() %}"
RAW = "{{ v if v is string else v | tojson }}"
ARGUMENTS = {"text": " 0071 <b>'é'</t></b> \"x\"\n", "days": 3, "more": {"all": True, "ports": ["Cork"]}}


def detect(source):
    oracle = ChatTemplate(source).oracle()
    return oracle, detect_format(oracle, list(FORMATS.values()))


@pytest.mark.parametrize(
    "call",
    [
        '<do>{{ {"input": args, "id": call.id, "tool": name} | tojson }}</do>',
        '<do>{{ {"id": call.id, "function": {"name": name, "arguments": args | tojson} } | tojson }}</do>',
        "<|call|>function<|sep|>{{ name }}\n```json\n{{ args | tojson(indent=2) }}\n```<|done|>",
        "<function={{ name }}>{{ args | tojson }}</function>",
        "{{ '<|calls|>' if loop.first }}<|call|>{{ call.id }}<|to|>{{ name }}<|with|>{{ args | tojson }}",
        "<do><to>{{ name }}</to>{% if args %}<with>{{ args | tojson }}</with>{% endif %}</do>",
        '<c n="{{ name }}">' + EACH + '<a t="{{ v is string }}" k="{{ k }}">' + RAW + "</a>{% endfor %}</c>",
        "{{ '\\n' }}Action: {{ name }}\nAction Input: {{ args }}",
        "[CALL]{{ name }}("
        + EACH
        + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})[/CALL]",
        "<use>\n<tool>{{ name }}</tool>"
        + EACH
        + "\n  <{{ k }}>"
        + RAW
        + "</{{ k }}>{% endfor %}{{ '\\n' }}</use>",
        "<{{ name }}>" + EACH + '<arg key="{{ k }}">{{ v | tojson }}</arg>{% endfor %}</{{ name }}>',
        "<x:call><function={{ name }}>"
        + EACH
        + "<parameter={{ k }}>"
        + RAW
        + "</parameter>{% endfor %}</x:call>",
        "<call n={{ loop.index }} to={{ name }}>"
        + EACH
        + "<k>{{ k }}</k><v>"
        + RAW
        + "</v>{% endfor %}</call>",
    ],
)
def test_markers_are_derived_from_the_probes(call):
    oracle, detection = detect(FRAME.replace("CALL", call))
    assert detection.reads_calls and detection.derived
    calls = [("save", ARGUMENTS), ("clock", {})]
    tools = [Tool(name, parameters=schema_of(arguments)) for name, arguments in calls]
    message = read(detection.format, oracle.reply(tool_calls(calls), "Saving.", "Why not."), tools)
    assert (message.reasoning, message.content, calls_of(message)) == ("Why not.", "Saving.", calls)


def test_a_named_format_takes_the_templates_own_reasoning_markers():
    _, detection = detect((TEMPLATES / "hermes.jinja").read_text().replace("think>", "muse>"))
    assert (detection.format.name, detection.derived) == ("hermes", False)
    assert read(detection.format, "<muse>a</muse>b").reasoning == "a"


def test_reasoning_that_only_the_prompt_shows_is_found():
    source = FRAME.replace("m.reasoning_content %}", "false %}").replace("CALL", "")
    oracle, detection = detect(source.replace("<|assistant|>", "<|assistant|><reasoning>\n"))
    assert read(detection.format, "a</reasoning>b", prompt_tail=oracle.prompt).reasoning == "a"


def test_calls_that_cannot_be_read_back_are_reported_and_prose_still_works():
    _, detection = detect(FRAME.replace("CALL", "{{ name }} with {{ args.values() | join(' and ') }}"))
    assert not detection.reads_calls and f"{VALUE} and {OTHER_VALUE}" in detection.reason
    assert read(detection.format, "<muse>a</muse>b<|stop|>").content == "b"
