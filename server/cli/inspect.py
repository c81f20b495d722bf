"""`mlx-fill inspect`: what the server makes of a model's template. It loads no weights."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.format import Format
from mlx_fill.configs.settings import ModelSettings
from mlx_fill.configs.sources import add_flags, gather
from mlx_fill.fill.filler import Plan
from mlx_fill.fill.strict.rows import Place
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers import Parser
from mlx_fill.parsers.events import Position, Section
from mlx_fill.parsers.schema import argument_keys
from mlx_fill.parsers.tools import Tool
from mlx_fill.server.cli.tools_file import read_tools

_SAMPLE = Tool(
    "get_weather",
    parameters={
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ModelSettings)
    parser.add_argument(
        "--tools", type=Path, metavar="FILE", help="a JSON list of OpenAI tools (default: a sample)"
    )


def run(args: argparse.Namespace) -> None:
    settings = gather(ModelSettings, args)
    if not settings.model:
        raise UserError("Name the model to inspect: a Hugging Face id or a folder.")
    tools = read_tools(args.tools) if args.tools else (_SAMPLE,)
    from mlx_fill.server.models.card import ModelCard
    from mlx_fill.server.models.hub import locate

    folder = locate(settings.model, weights=False, code=settings.trust_remote_code)
    card = ModelCard.read(settings.model, folder, settings)
    template, detection = card.template, card.detection
    origin = " (derived from the template)" if detection.derived else ""
    print(f"format:   {detection.format.name}{origin}")
    print("tools:   ", "listed by the template" if template.quirks.lists_tools else "in the system message")
    thinking = template.thinking
    print("thinking:", f"on {thinking.on}, off {thinking.off}" if thinking.on else "no switch")
    print(f"efforts:  {', '.join(template.thinking.efforts) or 'none'}\n")
    vocabulary = card.vocabulary()
    plan = Plan(template.oracle(), vocabulary, tools)
    if reason := detection.reason or plan.missing:
        print(f"no rows: {reason}")
    else:
        print("\n".join(describe(plan, detection.format, vocabulary, tools)))


def describe(plan: Plan, format: Format, vocabulary: Vocabulary, tools: Sequence[Tool]) -> Iterator[str]:
    """The rows met when each tool's keys are written in their declared order, and why others are missing."""
    assert plan.rows is not None
    opening = plan.rows.opening

    def position(trigger: Sequence[int]) -> Position:
        parser = Parser(format, tools)
        parser.feed(vocabulary.decode(trigger))
        return parser.position

    def listed(place: Place, proves: Callable[[Sequence[int]], bool] = lambda _: True) -> list[str]:
        lines = []
        for row in place.legal.rows(proves):
            markup = place.ahead(row.trigger).markup
            texts = (row.trigger, row.emit[:markup], row.emit[markup:])
            trigger, asserted, verified = map(vocabulary.decode, texts)
            parts = [
                f"{how} {text!r}" for how, text in (("asserts", asserted), ("verifies", verified)) if text
            ]
            lines.append(f"  {row.kind:<8}  {trigger!r} {', '.join(parts)} ({len(row.emit)} tokens)")
        return lines

    places = {
        "from the opener": listed(
            opening, lambda ids: (at := position(ids)).section is Section.CALL and at.proven
        ),
        "after an answer": listed(plan.rows.turn_end),
    }
    for tool in tools:
        keys = argument_keys(tool.parameters).declared
        places[f"{tool.name}()"] = listed(
            plan.rows.within(tool.name, ()),
            lambda ids: position(ids).tool is not None and not opening.legal.emit(ids),
        )
        for count in range(1, len(keys) + 1):
            places[f"{tool.name}({', '.join(keys[:count])})"] = listed(
                plan.rows.within(tool.name, keys[:count])
            )
    for place, lines in places.items():
        if lines:
            yield f"{place}:"
        yield from lines
    for tool in tools:
        schema = argument_keys(tool.parameters)
        if not schema.closed:
            yield f"{tool.name}: no key rows, since its schema allows additional properties"
        elif len(schema.declared) > 1 or set(schema.declared) != schema.required:
            yield f"{tool.name}: no first key, since more than one key, or none, is legal there"
