"""Whatever the model writes, every guess source ends its step, and one that fails costs only its guesses."""

import random
import re
import sys
from contextlib import contextmanager

import pytest

from mlx_fill.fill.guess import Appetite, Context
from mlx_fill.fill.sources.calls import CallSource
from mlx_fill.fill.sources.counts import Counts
from mlx_fill.fill.sources.echo import EditedCopy, Rewrite
from mlx_fill.fill.sources.guessers import Guessers
from mlx_fill.fill.sources.habits import Habits
from mlx_fill.fill.sources.library import Library
from mlx_fill.fill.sources.skeleton import Skeletons
from mlx_fill.fill.strict.prober import Prober
from mlx_fill.parsers import Parser
from mlx_fill.parsers.tools import ToolCall
from tests.support.cards import TESTS, format_card, make_card
from tests.support.serving import generate, scripted_backend
from tests.support.talk import ask, tool

PLAN = "The first step of the plan is to {} the parser for the release. The second step of the plan is to {}"
TEXTS = [
    PLAN.format("update", "update the manual for the release."),
    "\n".join(
        f"- [ ] pending: check the café's 🌊 item_{number}, then mark it pending" for number in range(6)
    ),
    *((TESTS.parent / name).read_text() for name in ("LICENSE", "server/cli/timing/transcript.toml")),
]
MOST_CALLS = 20_000  # Of functions, in one step.


@contextmanager
def step_bound():
    """Counts work instead of time. The guesser would drop a source that raised, so this is no `Exception`."""
    made = 0

    def count(frame, event, _):
        nonlocal made
        made += event in ("call", "c_call")
        if made > MOST_CALLS:
            pytest.fail("A step did not end.")

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)


def edited(text, chance):
    """A word is renamed, mostly; and here and there, most of all after that word, other text comes."""
    words = re.split(r"(\w+)", text)
    old = chance.choice([word for word in words[1::2] if words.count(word) > 1] or words[1::2])
    new = chance.choice(["create", old[:-1] or "x", old + "s", "é", "n" * 60])
    for at, word in enumerate(words):
        if word == old and chance.random() < 0.9:
            words[at] = new + chance.choice(["", "", "", ",", " at last", "\n", "\\n"])
        elif chance.random() < 0.03:
            words[at] = chance.choice(["", word * 2, word[:1], '"', "```", "\0", chance.choice(words)])
    return "".join(words)


def split(vocabulary, text, chance):
    """Tokens as no tokenizer would choose them."""
    cuts = sorted(chance.randrange(len(text) + 1) for _ in range(chance.choice([0, 8])))
    parts = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    return [token for part in parts for token in vocabulary.encode(part) if token not in vocabulary.eos]


@pytest.mark.parametrize("kind", ["prompt", "code block", "prediction", "itself", "hermes", "qwen_xml"])
def test_every_step_ends_on_edited_copies_of_real_text(kind, caplog):
    calls, chance = kind in ("hermes", "qwen_xml"), random.Random(kind)
    card = format_card(kind) if calls else make_card()
    vocabulary, oracle = card.vocabulary(), card.template.oracle()
    tools = {"write": tool("write", path="string", text="string")} if calls else {}
    skeletons = Skeletons(Prober(oracle, vocabulary), tools) if calls else None
    guessers, habits, right = Guessers(vocabulary), Habits(tools), 0
    for text in TEXTS * 4:
        start = chance.randrange(max(len(text) - 400, 1))
        text = text[start : start + 400]
        reply, context = edited(text, chance), Context([text], text)
        if kind == "code block":
            reply, context = f"```\n{reply}\n```", Context([block := f"```\n{text}\n```"], block)
        elif kind == "prediction":
            context = Context(prediction=text)
        elif kind == "itself":
            reply, context = text + reply, Context()
        elif calls:
            reply = oracle.reply([ToolCall("", "write", {"path": text[:9], "text": reply})])
        guesser = guessers.start(context, skeletons, habits)
        parser = Parser(card.detection.format, list(tools.values()))
        for token in split(vocabulary, reply, chance):
            position, guessed = parser.position, ()
            events = parser.feed(vocabulary.decode([token]))
            with step_bound():
                if chance.random() < 0.6:  # A wide pass writes many tokens with no question between them.
                    guess = guesser.propose(position, None, Appetite(0, 31))
                    guessed = guess.tokens
                    assert len(guessed) == len(guess.chances) == len(guess.sources) <= 31
                    assert all(0 <= each <= 1 for each in guess.chances)
                    assert all(0 <= each < len(vocabulary) for each in guessed)
                guesser.advance(token, events)
            right += token in guessed[:1]
        guesser.finish(parser.finish())
    assert right > 400
    assert not caplog.records


def test_a_renamed_word_may_come_again_before_other_text():
    reply = PLAN.format("create", "create, at last, a manual.")
    with scripted_backend(reply) as backend:
        assert generate(backend, ask(f"Reword this: {TEXTS[0]}")).message.content == reply


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (Library, "read"),
        (Library, "remember"),
        (Counts, "lookup"),
        (Counts, "advance"),
        (EditedCopy, "suggest"),
        (Rewrite, "__init__"),
        (Rewrite, "suggest"),
        (CallSource, "__init__"),
        (CallSource, "suggest"),
        (CallSource, "close_value"),
        (Habits, "learn_keys"),
    ],
)
def test_a_source_that_raises_is_dropped_for_that_reply(owner, method, failing_backend, monkeypatch, caplog):
    def fail(*_, **__):
        raise RuntimeError("broken")

    monkeypatch.setattr(owner, method, fail)
    generation = generate(
        failing_backend, ask(TEXTS[0], tools=[tool("save", text="string")], prediction="Hm.")
    )
    assert [call.name for call in generation.message.calls] == ["save"]
    assert TEXTS[0] in generation.message.calls[0].arguments
    assert generation.tally.accepted
    assert ["goes on without them" in record.message for record in caplog.records] == [True]


@pytest.fixture(scope="module")
def failing_backend():
    reply = make_card().template.oracle().reply([ToolCall("", "save", {"text": TEXTS[0]})])
    with scripted_backend(reply) as backend:
        yield backend
