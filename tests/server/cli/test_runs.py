import json

import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.server.cli.timing.client import Answer
from mlx_fill.server.cli.timing.runs import Outcome, Turn, compare, read_runs

TALK = {"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "a\u2028b"}]}
LINE = json.dumps(TALK, ensure_ascii=False)


def test_a_file_may_have_a_bom_crlf_and_blank_lines(tmp_path):
    (tmp_path / "runs").write_bytes(f"\ufeff{LINE}\r\n\r\n{LINE}\r\n".encode())
    turns = [turn for run in read_runs(tmp_path / "runs") for turn in run.turns()]
    assert [(turn.place, turn.content) for turn in turns] == [
        ("line 1, message 2", "a\u2028b"),
        ("line 3, message 2", "a\u2028b"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "must be an object"),
        ("{}", "messages: must be given"),
        ('{"messages": [{"role": "robot"}]}', r"messages\[0\].role"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', r"tool_calls\[0\].function"),
        ('{"messages": [], "tools": 3}', "tools"),
    ],
    ids=range(7),
)
def test_a_bad_line_gets_a_message_with_its_number(tmp_path, line, message):
    (tmp_path / "runs").write_text(f"{LINE}\n\n{line}\n")
    with pytest.raises(UserError, match=f"line 3: .*{message}"):
        read_runs(tmp_path / "runs")


def test_a_file_with_no_reply_is_refused(tmp_path):
    (tmp_path / "runs").write_text('{"messages": [{"role": "user", "content": "Hi."}]}')
    with pytest.raises(UserError, match="no assistant's reply"):
        read_runs(tmp_path / "runs")


@pytest.mark.parametrize(
    ("recorded", "given", "outcome"),
    [
        ({"a": 1, "b": "x"}, {"b": "x", "a": 1}, Outcome.SAME),
        ({"a": "250"}, {"a": 250}, Outcome.TYPED),
        ({"a": [True]}, {"a": ["True"]}, Outcome.TYPED),
        ({"a": "[1,2]"}, {"a": [1, 2]}, Outcome.TYPED),
        ({"a": "250"}, {"a": 25}, Outcome.CHANGED),
        ({"a": 1}, {"a": True}, Outcome.CHANGED),
        ({"a": "x\n"}, {"a": "x"}, Outcome.CHANGED),
        ({"a": None}, {}, Outcome.CHANGED),
    ],
)
def test_a_value_that_only_changed_type_is_told_from_one_that_changed(recorded, given, outcome):
    answer = Answer(calls=[{"function": {"name": "f", "arguments": json.dumps(given)}}])
    assert compare(Turn("", {}, "", "", [("f", recorded)]), answer)[0] is outcome


@pytest.mark.parametrize("answer", [Answer(content="Yes."), Answer(content="No.", reasoning="Hm.")])
def test_lost_reasoning_and_other_content_are_changes(answer):
    assert compare(Turn("", {}, "Yes.", "Hm.", []), answer)[0] is Outcome.CHANGED
