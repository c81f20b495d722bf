"""`mlx-fill parse`: a model's raw output in, the assistant's message out."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.format import Format, known_formats, load_format
from mlx_fill.parsers import Parser
from mlx_fill.parsers.detect import Detection, detect_format
from mlx_fill.parsers.message import ParsedMessage, collect
from mlx_fill.parsers.read.markers import opener
from mlx_fill.server.cli.tools_file import read_tools
from mlx_fill.server.models.template_file import read_template


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--format", metavar="NAME", help="a format's name, or a TOML file")
    source.add_argument(
        "--chat-template", metavar="FILE", type=Path, help="detect the format from a template"
    )
    parser.add_argument("--tools", metavar="FILE", type=Path, help="a JSON list of OpenAI tools")
    parser.add_argument("--in-reasoning", action="store_true", help="the prompt has opened reasoning")
    parser.add_argument("--truncated", action="store_true", help="a token limit ended the output")
    parser.add_argument("--chunk", metavar="N", type=int, help="feed N characters at a time")


def run(args: argparse.Namespace) -> None:
    if args.chunk is not None and args.chunk < 1:
        raise UserError("--chunk must be at least 1")
    tools = read_tools(args.tools) if args.tools else ()
    detection, prompt = _detect(args.chat_template, args.format)
    if tools and not detection.reads_calls:
        raise UserError(f"Tool calls cannot be read: {detection.reason}.")
    format = detection.format
    text = _read_output()
    parser = Parser(format, tools, prompt_tail=_opened(prompt, format, text), in_reasoning=args.in_reasoning)
    size = args.chunk or len(text) or 1
    events = [
        event for start in range(0, len(text), size) for event in parser.feed(text[start : start + size])
    ]
    print(json.dumps(_as_json(collect(events + parser.finish(args.truncated))), indent=2))


def _read_output() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"standard input: not UTF-8 text (byte {error.start})") from error


def _detect(template: Path | None, format_name: str) -> tuple[Detection, str]:
    """The format, and a prompt if there is a template."""
    if not template:
        return Detection.given(load_format(format_name)), ""
    # Imported only here, since transformers takes a second.
    from mlx_fill.server.prompt.template.chat_template import ChatTemplate

    oracle = ChatTemplate(read_template(template)).oracle()
    return detect_format(oracle, known_formats()), oracle.prompt


def _opened(prompt: str, format: Format, output: str) -> str:
    """The marker that the prompt ends with. Reasoning may be switched off, unless the output closes it."""
    markers = [opener(marker) for calls in format.calls for marker in calls.open]
    if any(close in output for close in format.reasoning.close):
        markers += format.reasoning.open
    return next((marker for marker in markers if marker and prompt.rstrip().endswith(marker.strip())), "")


def _as_json(message: ParsedMessage) -> dict[str, Any]:
    reply = {
        "role": "assistant",
        "content": message.content or None,
        "reasoning_content": message.reasoning or None,
        "tool_calls": [
            {"id": f"call_{number}", "type": "function", "function": asdict(call)}
            for number, call in enumerate(message.calls)
        ],
        "citations": [asdict(citation) for citation in message.citations],
    }
    queries = [{"index": index, "text": text} for index, text in enumerate(message.search_queries)]
    return reply | {"search_queries": queries} if queries else reply
