import json

import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.server.api.chat.request import ChatRequest
from mlx_fill.server.api.monitor.request_log import check_writable
from mlx_fill.server.cli.timing.runs import read_runs
from tests.server.api.support import CHAT, DIALECTS, WEATHER, asking, call, client_for, order, rendered, whole
from tests.support.serving import http_server


@pytest.fixture
def logged(obedient, tmp_path):
    """`logged.send_logged(path, body)` returns once the request's line is in `logged.file`."""
    file = tmp_path / "requests.jsonl"
    with http_server(obedient, log_requests=file) as served, client_for(served) as http:

        def send(path, body):
            whole(http, path, body)
            served.server._service.request_log.flush()

        http.send_logged, http.file = send, file
        yield http


def turns(file):
    return [turn for run in read_runs(file) for turn in run.turns()]


@pytest.mark.parametrize("path", DIALECTS)
def test_line_has_the_prompt_and_the_reply_in_any_dialect(logged, path):
    body = asking(path, f"Olá\u2028.\n{call(city='Porto')}", tools=[WEATHER[path]])
    logged.send_logged(path, body)
    (turn,) = turns(logged.file)
    assert (turn.content.strip(), turn.calls) == ("Olá\u2028.", [("get_weather", {"city": "Porto"})])
    assert rendered(logged, CHAT, turn.request) == rendered(logged, path, body)
    assert ChatRequest.model_validate(turn.request).conversation().tools  # As train-head reads it.
    assert logged.file.stat().st_mode & 0o777 == 0o600


def test_growing_conversation_is_written_once_and_each_turn_counts_once(logged):
    messages, sent = [{"role": "system", "content": "The opening."}], []
    for number in range(5):
        messages.append({"role": "user", "content": order(f"Reply {number}.")})
        logged.send_logged(CHAT, {"messages": messages, "tools": [WEATHER[CHAT]]})
        sent.append(list(messages))
        messages.append({"role": "assistant", "content": f"Reply {number}, as the client keeps it."})
    text = logged.file.read_text()
    assert text.count("The opening.") == text.count("get_weather") == 1
    (run,) = read_runs(logged.file)
    assert len(run) == 5
    assert [turn.request["messages"] for turn in run.turns()] == sent
    assert [turn.content for turn in run.turns()] == [f"Reply {number}." for number in range(5)]
    assert all(turn.request["tools"] for turn in run.turns())

    logged.file.write_text(text.partition("\n")[2])
    with pytest.raises(UserError, match="line 1: it continues"):
        read_runs(logged.file)
    logged.file.unlink()
    logged.send_logged(CHAT, {"messages": [*messages, messages[1]], "tools": [WEATHER[CHAT]]})
    (turn,) = turns(logged.file)
    assert turn.request["messages"][:-1] == messages


def test_picture_leaves_only_a_note(logged):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}
    logged.send_logged(CHAT, {"messages": [{"role": "user", "content": [picture]}]})
    assert json.loads(logged.file.read_text())["messages"][0]["content"] == "[image]"


def test_existing_file_is_kept_and_made_private_and_a_bad_path_is_named(tmp_path):
    (file := tmp_path / "old.jsonl").write_text("kept\n")
    file.chmod(0o644)
    check_writable(file)
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("kept\n", 0o600)
    for bad in (tmp_path, tmp_path / "no" / "file"):
        with pytest.raises(UserError, match="--log-requests: cannot write"):
            check_writable(bad)
