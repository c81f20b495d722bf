"""Fill works from the parser's position, so it works for every format and every template."""

import json
import random
import threading

import openai
import pytest

from mlx_fill.configs.format import known_formats
from mlx_fill.fill.filler import Fill, Plan
from mlx_fill.fill.guess import Appetite, Context
from mlx_fill.fill.strict.prober import Prober
from mlx_fill.parsers import Parser
from mlx_fill.parsers.sentinels import (
    KEY,
    OTHER_KEY,
    OTHER_VALUE,
    VALUE,
)
from mlx_fill.parsers.tools import ToolCall
from tests.support.cards import format_card, make_card, markers_in, shared_templates, shared_text
from tests.support.serving import generate, scripted_backend
from tests.support.talk import ask, tool

SAVE = tool("save_note", closed=True, note="string", priority="integer")
OTHER = tool("read_clock", closed=True)
ARGUMENTS = {"note": "Buy rope and oars for the boat", "priority": 2}
QUESTION = 'Save the note "Buy rope and oars for the boat" with priority 2.'


@pytest.mark.parametrize("name", [format.name for format in known_formats()])
def test_each_format_streams_to_the_openai_sdk_with_fill_saving_passes(serve, name):
    card = format_card(name)
    reply = card.template.oracle().reply([ToolCall("", "save_note", ARGUMENTS)])
    client = openai.OpenAI(base_url=serve(reply, card).url, api_key="none")
    tools = [
        {"type": "function", "function": {"name": t.name, "parameters": t.parameters}} for t in (SAVE, OTHER)
    ]
    request = {"model": "m", "messages": [{"role": "user", "content": QUESTION}], "tools": tools}
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        deltas = [
            event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"
        ]
        final = stream.get_final_completion()
    [choice] = final.choices
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert choice.message.tool_calls[0].function.name == "save_note"
    assert json.loads("".join(deltas)) == ARGUMENTS
    assert len(deltas) > 1
    assert final.usage.fill["accepted"]
    # These formats' openers run right up to the name, and all their other markup depends on the tool.
    assert bool(final.usage.fill["asserted"]) == (name not in ("gemma4", "mistral", "pythonic"))
    assert final.usage.fill["forward_passes"] < 0.7 * final.usage.completion_tokens


@pytest.mark.parametrize("name", shared_templates())
def test_fill_changes_no_token_under_a_real_template(name):
    source = shared_text(f"templates/{name}.jinja")
    card = make_card(source, markers_in(source), eos=("<|END_OF_TURN_TOKEN|>",))
    for options in (card.template.thinking.on, card.template.thinking.off):
        plan = Plan(card.template.oracle(options), card.vocabulary(), [SAVE, OTHER])
        # Command R+ writes a paragraph of instructions after each call, and rule 10 applies.
        assert name == "cohere-command-r-plus" or plan.rows.opening.legal.rows(), plan.missing
    conversation, replies, runs = ask(QUESTION, tools=[SAVE, OTHER]), {}, []
    oracle, format = card.template.oracle(), card.detection.format
    reply = oracle.reply([ToolCall("", "save_note", ARGUMENTS)]).partition("<|START_OF_TURN_TOKEN|>")[0]
    in_reasoning = format.reasoning.open and oracle.prompt.rstrip().endswith(format.reasoning.open[0].strip())
    if in_reasoning and format.reasoning.close[0].strip() not in reply:  # The template drops past reasoning.
        reply = format.reasoning.close[0] + reply
    for fill in ("off", "all"):
        with scripted_backend(replies, card, fill=fill) as backend:
            replies[backend.render(conversation)[0]] = reply
            runs.append(generate(backend, conversation))
    assert [json.loads(call.arguments) for call in runs[1].message.calls] == [ARGUMENTS]
    assert runs[1].ids == runs[0].ids
    assert runs[1].passes < 0.8 * runs[0].passes


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma4", "minimax_m3", "kimi_k2"])
def test_fill_never_raises_on_calls_that_are_cut_and_spliced(name):
    card, chance = format_card(name), random.Random(0)
    vocabulary, oracle, tools = (
        card.vocabulary(),
        card.template.oracle(),
        [tool("save_note", note="string"), OTHER],
    )
    fill, guessed = Fill(vocabulary, "all"), 0
    plan = fill.plan("key", card.template.oracle, tools)
    arguments = [
        ARGUMENTS,
        {KEY: 1, "": "é🌊", VALUE: [{"a": None}]},
        {"note": "9" * 20, OTHER_KEY: OTHER_VALUE},
    ]
    ids = vocabulary.encode("".join(oracle.reply([ToolCall("", "save_note", each)]) for each in arguments))
    for _ in range(60):
        parser, filler = (
            Parser(card.detection.format, tools),
            fill.filler(plan, Context([QUESTION], QUESTION)),
        )
        cut, resume, written = chance.randrange(len(ids)), chance.randrange(len(ids)), []
        for token in ids[:cut] + ids[resume:]:
            if token not in vocabulary.eos:
                written.append(token)
                filler.advance(token, parser.feed(vocabulary.decode([token])), parser.position)
                filler.ahead(written, parser.position)
                guessed += len(filler.propose(parser.position, Appetite(0, 63)).tokens)
        filler.finish(parser.finish())
    assert guessed


def test_the_markup_after_a_value_is_rendered_off_the_engines_thread(monkeypatch):
    card, render, threads = format_card("qwen_xml"), Prober._render, []
    keys = [f"key_{letter}" for letter in "abcdefgh"]
    reply = card.template.oracle().reply([ToolCall("", "form", dict.fromkeys(keys, "some words " * 20))])

    def noted(*args):
        threads.append(threading.current_thread().name)
        return render(*args)

    monkeypatch.setattr(Prober, "_render", noted)
    with scripted_backend(reply, card, fill="strict") as backend:
        generate(backend, ask("Go.", tools=[tool("form", closed=True, **dict.fromkeys(keys, "string"))]))
    assert threads.count("engine") < len(threads) / 3
