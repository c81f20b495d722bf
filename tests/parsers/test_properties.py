import random
import sys
from contextlib import contextmanager

import pytest

from tests.parsers.properties import check, fragments
from tests.parsers.support import FORMATS, written


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_any_text_gives_one_message_at_any_split_and_only_valid_json(format):
    chance, pieces = random.Random(format.name), fragments(format)
    for seed in range(120):
        check(format, "".join(chance.choices(pieces, k=chance.randint(1, 8))), seed)


HEADER = "<|im_start|>assistant\n"
ENVELOPE = '{"name": "tide", "arguments": {"port": "Cork"}}'
PROSE = [
    "Here it is:\n```json\n" + ENVELOPE + "\n```\nDone.",
    f"```json\n{ENVELOPE}\n```",
    f"Use `{ENVELOPE}`",
]


@contextmanager
def step_bound(steps):
    """Fails after so many Python calls, which a loop that never ends soon makes."""

    def count(*_):
        nonlocal steps
        steps -= 1
        if steps < 0:
            pytest.fail("too many steps")

    before = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(before)


def edited(text, chance, pieces):
    for _ in range(chance.randint(0, 2)):
        start = chance.randint(0, len(text))
        stop = start + chance.choice([0, 1, 8])
        text = text[:start] + chance.choice(["", '"', chance.choice(pieces)]) + text[stop:]
    return text[: chance.choice([len(text), chance.randint(0, len(text))])]


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_reply_can_go_on_from_anywhere_in_edited_text(format, rounds=25):
    chance, pieces = random.Random(format.name), fragments(format)
    calls = ("tide", {"port": "Cork", "days": 2}), ("save", {"text": 'say "hi"\n'})
    turns = [written(format.name, *calls, content=prose, reasoning="Hm.") for prose in ("", "```\n")]
    turns += [written(format.name, *calls), *PROSE]
    for seed in range(rounds):
        text = edited(chance.choice(turns), chance, pieces)
        cut = chance.choice([chance.randint(0, len(text)), text.find("{") % (len(text) + 1)])
        # The allowance is for compiling the format's markers.
        with step_bound(500_000 + 1000 * len(text)):
            check(format, text[cut:], seed, HEADER + text[:cut])
