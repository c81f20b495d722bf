import json
import re

import pytest

from mlx_fill.server.cli import main
from mlx_fill.server.cli.timing.workloads import WORKLOADS
from tests.support.cards import SMALL_MODEL, own_template, small_tokenizer

CALL = '<tool_call>\n{"name": "read_file", "arguments": {"path": "a.py"}}\n</tool_call>'


def script(prompt):
    return (
        CALL
        if "<tools>" in prompt
        else '{"ticket_number": 1, "service_name": "a", "city": "b", "is_urgent": true}'
    )


def test_every_workload_is_timed_side_by_side(serve, capsys):
    fast, slow = serve(script).url, serve(script, fill="off").url
    main(
        [
            "bench",
            f"fast={fast}",
            slow,
            "--workloads",
            ",".join(WORKLOADS),
            "--rounds",
            "1",
            "--estimate",
            "m4-pro",
        ]
    )
    printed = capsys.readouterr().out
    for name in WORKLOADS:
        assert re.search(rf"\| {name} .* \d+\.\d\dx .*\| (\d+)/\1 ", printed)
    assert re.search(r"Client on .+, \d+ cores", printed)
    assert re.search(r"skeleton \d+/\d+", printed) and "not a measurement" in printed


def test_the_replay_saves_time_under_both_curves_and_says_what_it_is(capsys):
    main(["bench", "--replay", SMALL_MODEL])
    printed = capsys.readouterr().out
    assert "scripted model" in printed and "not a measurement" in printed
    assert "10 came back as written" in printed
    assert [float(ratio) > 1 for ratio in re.findall(r"(\d\.\d\d)x", printed)] == [True] * 4


def test_recorded_runs_are_replayed_on_a_folder_without_weights(tmp_path, capsys):
    small_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(own_template("qwen_xml"))
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 1000}')
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "count", "parameters": schema}}]

    def line(arguments, name="count", question="Count."):
        call = {"id": "a", "type": "function", "function": {"name": name, "arguments": arguments}}
        messages = [{"role": "user", "content": question}, {"role": "assistant", "tool_calls": [call]}]
        return json.dumps({"tools": tools, "messages": messages})

    lines = [
        line('{"n": 3}'),
        line('{"n": "3"}'),
        line("{}", "undeclared"),
        line("{"),
        line("{}", question="a " * 999),
    ]
    (tmp_path / "runs").write_text("\n".join(lines))
    main(["bench", "--replay", str(tmp_path), "--runs", str(tmp_path / "runs")])
    printed, progress = capsys.readouterr()
    assert "- 1 came back as written" in printed
    outcomes = re.findall(r"- 1 (.*)\n  - line (\d)", printed)
    assert outcomes == [
        ("came back with values in their schema's type", "2"),
        ("came back changed", "3"),
        ("got an error", "5"),
        ("cannot be written in this template", "4"),
    ]
    assert re.search(r"\| decoded +\| [\d.]+% +\| [\d.]+% ", printed) and "/5 " in progress


def test_a_server_that_answers_with_an_error_is_reported_in_one_line(serve):
    with pytest.raises(SystemExit, match="answered 401"):
        main(["bench", serve("Hi.", api_key="secret").url])
