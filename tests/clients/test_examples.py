import runpy
from pathlib import Path

import pytest

from tests.server.api.support import call
from tests.support.serving import scripted_server

EXAMPLES = sorted((Path(__file__).parents[2] / "docs/examples").glob("*.py"))


def script(prompt):
    if "Sunny, 21 degrees." in prompt and "final answer as JSON" not in prompt:
        return "It is sunny."
    if "get_weather" in prompt and "Sunny, 21 degrees." not in prompt:
        return call(city="Lisbon")
    if "final_result" in prompt:  # pydantic-ai asks for a typed answer through a tool.
        return call("final_result", name="Lisbon", country="Portugal")
    return '{"name": "Lisbon", "country": "Portugal"}'


@pytest.fixture(scope="module")
def served():
    with scripted_server(script) as served:
        yield served


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_finishes_a_streamed_tool_loop_and_a_typed_answer(served, example, monkeypatch, capsys):
    monkeypatch.setenv("MLX_FILL_URL", served.url)
    runpy.run_path(str(example))
    assert capsys.readouterr().out.splitlines() == [
        "[get_weather: Lisbon]",
        "It is sunny.",
        "City(name='Lisbon', country='Portugal')",
    ]
