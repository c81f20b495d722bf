"""Images under real chat templates."""

import pytest

from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.prompt.builder import PromptBuilder
from mlx_fill.server.prompt.template.chat_template import ChatTemplate
from mlx_fill.server.values.attachment import Attachment
from mlx_fill.server.values.conversation import Conversation, Message
from mlx_fill.server.values.input import Image, Layout
from tests.support.cards import CHATML, markers_in, shared_text
from tests.support.tiny import tiny_card

QWEN = "<|vision_start|><|image_pad|><|vision_end|>"
ONLY_PARTS = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part['type'] == 'image' %}<image>{% else %}{{ part['text'] }}{% endif %}{% endfor %}\n{% endfor %}"
)


class Counting:
    """Reads an image's source as its number of slots."""

    blind = False

    def __init__(self, markup, slot_token):
        self.markup, self.slot_token = markup, slot_token

    def read(self, attachment):
        return Image(attachment.source.encode(), Layout(self.markup, (int(attachment.source),)), None)


def showing(role, slots, **fields):
    attachment = Attachment.of("image", source=str(slots))
    return Message(role, f"Number {slots}:\n{attachment.mark}", attachments=(attachment,), **fields)


@pytest.mark.parametrize(
    ("source", "markup", "slot_token"),
    [
        ("qwen-3.5", QWEN, "<|image_pad|>"),
        ("gemma-4", "<|image|>", "<|image|>"),
        ("mistral-ministral-3", "[IMG]", "[IMG]"),
        ("mistral-small-3.2", "[IMG]", "[IMG]"),
        (ONLY_PARTS, "<image>", "<image>"),
        (CHATML, "<image>", "<image>"),
    ],
    ids=["qwen", "gemma", "ministral", "mistral", "only-parts", "no-parts"],
)
def test_each_image_fills_its_own_slots_when_results_come_out_of_order(source, markup, slot_token):
    source = source if "{" in source else shared_text(f"templates/{source}.jinja")
    card = tiny_card(source, tuple({*markers_in(source), slot_token}))
    vocabulary = card.vocabulary()
    calls = Message("assistant", calls=(ToolCall("a", "look", {}), ToolCall("b", "look", {})))
    messages = (showing("user", 3), calls, showing("tool", 7, call_id="b"), showing("tool", 5, call_id="a"))
    builder = PromptBuilder(card.template, vocabulary, 10_000, Counting(markup, slot_token))
    prompt = builder.build(Conversation(messages))
    assert [(tile.image.key, len(tile.slots)) for tile in prompt.tiles] == [(b"3", 3), (b"5", 5), (b"7", 7)]
    assert {prompt.ids[at] for tile in prompt.tiles for at in tile.slots} == {vocabulary.control[slot_token]}
    assert prompt.text.index("Number 5") < prompt.text.index("Number 7")
    assert "'type'" not in prompt.text


def test_template_places_the_image_itself():
    template = ChatTemplate(shared_text("templates/qwen-3.5.jinja")).seeing(QWEN)
    message = Message("user", f"See:\n{template.images.label(b'a')}")
    assert f"See:Picture 1: {QWEN}" in template.render([message], options={"add_vision_id": True})
