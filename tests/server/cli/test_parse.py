import argparse
import io
import json
import subprocess
import sys

import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.server.cli import parse
from tests.parsers.support import TEMPLATES, written

TOOLS = [
    {
        "type": "function",
        "function": {"name": "save", "parameters": {"properties": {"text": {"type": "string"}}}},
    }
]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(output, *flags, tools=TOOLS):
        path = tmp_path / "tools.json"
        path.write_text(json.dumps(tools, indent=1), encoding="utf-8-sig", newline="\r\n")
        data = output if isinstance(output, bytes) else output.encode("utf-8-sig")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        parser = argparse.ArgumentParser()
        parse.add_arguments(parser)
        parse.run(parser.parse_args(["--tools", str(path), *flags]))
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    "flags",
    [
        ("--format", "glm"),
        ("--format", "glm", "--chunk", "1"),
        ("--chat-template", str(TEMPLATES / "glm.jinja")),
    ],
)
def test_the_message_is_printed_as_json(run, flags):
    message = run(written("glm", ("save", {"text": "é\r\n"}), reasoning="Hm."), *flags)
    assert (message["content"], message["reasoning_content"], message["citations"]) == (None, "Hm.", [])
    assert [call["function"] for call in message["tool_calls"]] == [
        {"name": "save", "arguments": '{"text": "é\\r\\n"}'}
    ]


def test_the_flags_say_how_the_output_began_and_ended(run):
    message = run("a</think><tool_call>save", "--format", "glm", "--in-reasoning", "--truncated")
    assert (message["reasoning_content"], message["tool_calls"]) == ("a", [])


def test_reasoning_that_the_templates_prompt_opens_needs_no_flag(run, tmp_path):
    path = tmp_path / "thinker.jinja"
    path.write_text(
        (TEMPLATES / "glm.jinja").read_text().replace("assistant\n{% endif", "assistant\n<think>{% endif")
    )
    assert run("a</think>b", "--chat-template", str(path))["reasoning_content"] == "a"


def test_citations_and_search_queries_are_printed(run):
    [citation] = run("a <co>b</co: 0:[1]>", "--format", "cohere_cmd3")["citations"]
    assert (citation["start"], citation["sources"]) == (2, [{"call": 0, "result": 1}])
    assert run("Search: a", "--format", "cohere_legacy")["search_queries"] == [{"index": 0, "text": "a"}]


@pytest.mark.parametrize(
    ("output", "flags", "tools", "complaint"),
    [
        ("", ("--format", "glm", "--chunk", "0"), [], "--chunk"),
        ("", ("--format", "glm"), {}, "not a JSON list"),
        ("", ("--format", "glm"), [{"function": {}}], r"\[0\].function.name"),
        ("", ("--chat-template", "absent.jinja"), [], "No such file"),
        (b"\xff", ("--format", "glm"), [], "standard input: not UTF-8"),
    ],
)
def test_a_mistake_is_named(run, output, flags, tools, complaint):
    with pytest.raises(UserError, match=complaint):
        run(output, *flags, tools=tools)


def test_the_command_imports_nothing_heavy():
    code = "import sys, mlx_fill.server.cli.parse; print({'transformers', 'mlx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_format_file_without_calls_is_named_when_there_are_tools(run, tmp_path):
    (tmp_path / "empty.toml").touch()
    with pytest.raises(UserError, match=r"'empty' has no \[\[calls"):
        run("", "--format", str(tmp_path / "empty.toml"), tools=[{"function": {"name": "tide"}}])
