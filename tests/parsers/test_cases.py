"""Outputs after public bug reports, from ../shared."""

import json

from mlx_fill.parsers.tools import Tool
from tests.parsers.support import SHARED, calls_of, needs_shared, read


@needs_shared
def test_reported_outputs_parse_to_their_labels():
    cases = [json.loads(line) for line in (SHARED / "cases/outputs.jsonl").read_text().splitlines()]
    got = {}
    for case in cases:
        tools = [Tool(**tool["function"]) for tool in case["tools"]]
        options = {"in_reasoning": case["starts_in_reasoning"], "truncated": case["truncated"]}
        message = read(case["format"], case["output"], tools, **options)
        got[case["id"]] = {
            "reasoning": message.reasoning.strip() or None,
            "content": message.content.strip() or None,
            "tool_calls": [{"name": name, "arguments": arguments} for name, arguments in calls_of(message)],
        }
    assert got == {case["id"]: case["expect"] for case in cases}
