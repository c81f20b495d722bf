"""An agent's next turn prefills only what is new, whatever the template does to its history."""

import json
import threading
from os.path import commonprefix

import pytest

from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.next_turns import NextTurns
from mlx_fill.server.values.conversation import Message
from tests.support.cards import own_template, shared_text
from tests.support.serving import backend_for, generate
from tests.support.talk import ask, tool
from tests.support.tiny import Steered, tiny, tiny_card

QWEN = ("qwen3_5", "<think> </think> <tool_call> </tool_call>", "")
GEMMA = (
    "gemma4_text",
    '<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> <|"|> <|think|>',
    "<turn|> <|tool_response>",
)
HARMONY = ("gpt_oss", "<|start|> <|end|> <|channel|> <|message|>", "<|return|> <|call|>")
LOOPS = {  # Template: architecture, control tokens, EOS tokens.
    "qwen-3.5": QWEN,
    "gemma-4": GEMMA,
    "openai-gpt-oss": HARMONY,
    "qwen_xml": QWEN,
    "gemma4": GEMMA,
    "harmony": HARMONY,
}
# Like Qwen's own, it keeps only the reasoning since the user last spoke.
FORGETFUL = own_template("qwen_xml").replace(
    "{%- if message.reasoning_content %}",
    "{%- if message.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}",
)
TOOLS = [tool("read", path="string")]


def card_for(name):
    if name == "forgetful":
        source = FORGETFUL
    else:
        source = shared_text(f"templates/{name}.jinja") if "-" in name else own_template(name)
    _, control, eos = LOOPS.get(name, QWEN)
    return tiny_card(source, tuple(control.split()), tuple(eos.split()))


class Agent:
    """Some calls and then an answer, over and over."""

    def __init__(self, card, sends_reasoning_back=True, calls=4):
        self._calls = calls
        self.replies = {}  # By prompt.
        self.messages = [Message("user", "Begin.")]
        self._oracle = card.template.oracle(card.template.thinking.on)
        self._sends_reasoning_back = sends_reasoning_back
        self._computed = []

    def turn(self, backend, number):
        """Gives the reply's tally, and how many of its prompt's tokens the last turn had computed."""
        conversation = ask(*self.messages, tools=TOOLS, effort="high")
        text, ids = backend.render(conversation)
        calls = [ToolCall("", "read", {"path": f"file{number}.txt"})] * (
            number % (self._calls + 1) < self._calls
        )
        reasoning = f"Step {number} calls for some thought about the pattern. " * 3
        reply = self._oracle.reply(calls, "" if calls else "The string has flags. " * 12, reasoning)
        opened = "<|channel>thought\n"
        self.replies.clear()
        self.replies[text] = reply.partition(opened)[2] if text.endswith(opened) else reply
        generation = generate(backend, conversation)
        unchanged, message = len(commonprefix([self._computed, ids])), generation.message
        assert [json.loads(call.arguments) for call in message.calls] == [call.arguments for call in calls]
        self._computed = ids + generation.ids
        self.messages += [
            Message(
                "assistant", message.content, message.reasoning * self._sends_reasoning_back, tuple(calls)
            ),
            Message("tool", "A line of the file. " * 3) if calls else Message("user", "Go on."),
        ]
        return generation.tally, unchanged


@pytest.mark.parametrize("sends_reasoning_back", [True, False])
@pytest.mark.parametrize("name", LOOPS)
def test_each_turn_of_a_long_loop_prefills_only_from_its_first_changed_token(name, sends_reasoning_back):
    card = card_for(name)
    agent = Agent(card, sends_reasoning_back)
    with backend_for(lambda: Steered(tiny(LOOPS[name][0]), card, agent.replies), card) as backend:
        for number in range(20 if "-" in name else 11):
            tally, unchanged = agent.turn(backend, number)
            assert tally.cached_tokens >= unchanged - 64, f"turn {number}"


@pytest.mark.parametrize("sends_reasoning_back", [True, False])
@pytest.mark.parametrize("name", ["gemma-4", "gemma4"])
def test_with_room_for_one_checkpoint_it_is_the_one_that_the_next_turn_needs(name, sends_reasoning_back):
    """Gemma 4 31B has five windows of 1,024 tokens to each full layer, and each token of a window takes twice
    what a token of a full layer does. A 32 GB Mac leaves its caches 3.3 GB, and a checkpoint takes 0.84 GB.
    """
    shape = {"num_hidden_layers": 6, "num_kv_shared_layers": 0, "sliding_window_pattern": 6}
    shape |= {"sliding_window": 1024, "head_dim": 32, "global_head_dim": 16}
    checkpoint_bytes = 5 * 1024 * 2 * 32 * 4
    card = card_for(name)
    # One checkpoint cannot serve both the next call and a user who speaks again and so drops all reasoning.
    agent = Agent(card, sends_reasoning_back, calls=20 if sends_reasoning_back else 4)
    agent.messages.insert(0, Message("system", "Work through the files with care. " * 70))

    def module():
        return Steered(tiny("gemma4_text", **shape), card, agent.replies)

    memory_gb = checkpoint_bytes * 3.3 / 0.84 / 1e9
    assert Model(module()).footprint.bytes_for(2000) + 3 * checkpoint_bytes > memory_gb * 1e9
    with backend_for(module, card, memory_gb=memory_gb) as backend:
        first, _ = agent.turn(backend, 0)
        # Only the second turn shows how much of a reply this client sends back.
        assert agent.turn(backend, 1)[0].cached_tokens >= first.prompt_tokens - 64
        for number in range(2, 20 if "-" in name else 7):
            tally, unchanged = agent.turn(backend, number)
            assert tally.cached_tokens >= unchanged - 64, f"turn {number}"
        assert tally.prompt_tokens > 1500


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
@pytest.mark.parametrize("name", ["qwen-3.5", "forgetful"])
def test_after_a_pause_the_next_turn_has_already_been_read(name, architecture, monkeypatch):
    read, note = threading.Event(), NextTurns.note

    def noted(turns, request, entry):
        if request.background and request.reply.finish and len(agent.messages) > 10:
            read.set()
        note(turns, request, entry)

    monkeypatch.setattr(NextTurns, "note", noted)
    card = card_for(name)
    agent = Agent(card)
    with backend_for(lambda: Steered(tiny(architecture), card, agent.replies), card) as backend:
        for number in range(5):
            agent.turn(backend, number)
        assert read.wait(30)
        tally, unchanged = agent.turn(backend, 5)
    assert tally.prompt_tokens - unchanged > 300
    assert tally.prompt_tokens - tally.cached_tokens <= 64
