"""Each source saves passes on the kind of reply that it is for."""

import json
import tracemalloc

import pytest

from mlx_fill.fill.filler import Fill
from mlx_fill.fill.guess import Context
from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.values.conversation import Message
from tests.support.cards import make_card
from tests.support.serving import generate, scripted_backend
from tests.support.talk import ask, tool

CODE = '''def total(items, rate):
    """Add up the "gross" prices."""
    subtotal = sum(item.price * item.count for item in items)
    if not items:
        raise ValueError("there are no items to add up")
    shipping = max(item.weight for item in items) * 0.25
    print(f"{len(items)} lines, shipping {shipping:.2f}")
    return round((subtotal + shipping) * (1 + rate), 2), len(items)'''
STORY = "Once upon a time, a small boat left the harbour at dawn and sailed towards some distant islands."


def written(name, **arguments):
    return make_card().template.oracle().reply([ToolCall("", name, arguments)])


def run(reply, conversation, **settings):
    with scripted_backend(reply, **settings) as backend:
        return generate(backend, conversation)


def share_of_passes(generation):
    return generation.passes / generation.tally.completion_tokens


def test_code_from_the_prompt_is_copied_in_wide_runs_across_a_rename():
    reply = f"```python\n{CODE.replace('items', 'lines')}\n```"
    generation = run(reply, ask(f"Rename items to lines.\n```python\n{CODE}\n```"))
    assert generation.message.content == reply
    assert share_of_passes(generation) < 0.15
    assert sum(b"lines" in token.piece and token.origin == "guessed" for token in generation.tokens) >= 4


@pytest.mark.parametrize("numbering", ["{:6}\t{}", "{}: {}", "{:3}→{}"])
def test_a_file_read_with_line_numbers_is_copied_into_a_json_string(numbering):
    listing = "\n".join(numbering.format(number, line) for number, line in enumerate(CODE.splitlines(), 1))
    history = [
        "Copy it.",
        Message("assistant", calls=(ToolCall("a", "read", {}),)),
        Message("tool", listing, call_id="a"),
    ]
    generation = run(
        written("write", text=CODE), ask(*history, tools=[tool("write", text="string"), tool("read")])
    )
    assert json.loads(generation.message.calls[0].arguments) == {"text": CODE}
    assert share_of_passes(generation) < 0.2


def test_a_prediction_is_taken_up_again_after_each_edit():
    lines = CODE.splitlines()
    reply = "\n".join([*lines[:2], "    # In euros.", lines[2], *lines[5:]])
    generation = run(reply, ask("Edit it.", prediction=CODE))
    assert generation.message.content == reply
    assert generation.tally.accepted["prediction"] > 0.7 * generation.tally.completion_tokens


def test_an_earlier_reply_is_guessed_from_history():
    with scripted_backend(STORY) as backend:
        first, second = (generate(backend, ask(question)) for question in ("A story.", "Another."))
    assert second.tally.accepted["history"] > 10
    assert second.passes < first.passes / 2


def test_key_order_and_where_values_stand_are_learned():
    trips = [("Oslo", "Cork", 2), ("Lima", "Rome", 3), ("Bern", "Riga", 4), ("Kyiv", "Doha", 5)]
    replies = {
        f"Fly from {a} to {b}, {n} seats.": written("book", seats=n, to=b, start=a) for a, b, n in trips
    }
    tools = [tool("book", start="string", to="string", seats="integer"), tool("cancel", code="string")]
    with scripted_backend(lambda prompt: next(r for q, r in replies.items() if q in prompt)) as backend:
        passes = [generate(backend, ask(question, tools=tools)).passes for question in replies]
    assert passes[-1] <= 3 < passes[0]


def test_prose_that_copies_nothing_is_decoded_plainly():
    generation = run(
        STORY, ask("Tell a story about a small boat and the harbour master."), cost_curve="m2-pro"
    )
    assert generation.tally.passes[1] == generation.passes - 1  # A guess may ride free on the prompt's pass.


def test_a_long_reply_is_guessed_from_its_own_beginning():
    filling = " ".join(f"{number * 7919 % 10007}" for number in range(500))
    generation = run(f"{CODE}\n{filling}\n{CODE}", ask("Write it twice."))
    assert len(filling) > 2048
    assert sum(token.origin == "guessed" for token in generation.tokens[-100:]) > 90


def test_a_reply_that_has_not_begun_holds_little_memory():
    fill = Fill(make_card().vocabulary(), "all")
    tracemalloc.start()
    fillers = [fill.filler(None, Context()) for _ in range(100)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held / len(fillers) < 50_000
