import pytest
from tokenizers import processors

from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.prompt.builder import PromptBuilder
from mlx_fill.server.values.conversation import Message, RequestError
from tests.support.cards import CHATML, make_card, markers_in, own_template, shared_templates, shared_text
from tests.support.talk import ask, tool
from tests.support.tiny import tiny_card, tiny_tokenizer


def builder_for(card, context=100_000):
    vocabulary = card.vocabulary()
    return PromptBuilder(card.template, vocabulary, context), vocabulary


def everywhere(text, documents):
    return ask(
        Message("system", text),
        text,
        Message("assistant", text, text, (ToolCall("a", "look", {"term": text, "deep": [{"inner": text}]}),)),
        Message("tool", text, call_id="a"),
        tools=[tool("look", description=text, term={"type": "string", "description": text, "enum": [text]})],
        documents=({"title": text, "text": text},) * documents,
    )


def check_text_stays_text(source):
    card = tiny_card(source, markers_in(source))
    builder, vocabulary = builder_for(card)
    typed = " ".join(vocabulary.control)
    documents = "documents" in source
    plain, hostile = (builder.build(everywhere(text, documents)) for text in ("words", typed))
    controls = [
        [token for token in prompt.ids if token in vocabulary.control_ids] for prompt in (plain, hostile)
    ]
    assert controls[0] == controls[1]
    assert vocabulary.decode(hostile.ids) == hostile.text
    assert typed in hostile.text


@pytest.mark.parametrize("name", shared_templates())
def test_control_tokens_typed_anywhere_stay_text_under_a_real_template(name):
    check_text_stays_text(shared_text(f"templates/{name}.jinja"))


@pytest.mark.parametrize("source", [CHATML, own_template("gemma4")])
def test_control_tokens_typed_anywhere_stay_text(source):
    check_text_stays_text(source)


def test_the_ids_are_the_tokenizers_own():
    builder, vocabulary = builder_for(make_card())
    prompt = builder.build(everywhere("Crème brûlée,  twice.\n\n", False))
    assert prompt.ids == vocabulary.encode(prompt.text)
    assert prompt.tail == "<|im_start|>assistant\n"


@pytest.mark.parametrize("opening", ["", "<s>"])
def test_a_bos_from_the_template_and_one_from_the_tokenizer_count_once(opening):
    tokenizer = tiny_tokenizer(("<s>", "<with bos>"))
    tokenizer.bos_token = "<s>"
    bos = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    builder, _ = builder_for(make_card(opening + CHATML, tokenizer=tokenizer))
    ids = builder.build(ask("Hi.")).ids
    assert ids[0] == tokenizer.bos_token_id and ids.count(ids[0]) == 1


def test_a_reply_keeps_its_generated_ids_when_it_comes_back_as_history():
    builder, vocabulary = builder_for(make_card())
    first = builder.build(ask("Hi.")).ids
    spelled_out = [token for letter in "Hello" for token in vocabulary.encode(letter)]
    builder.encoder.remember(first + spelled_out)
    again = builder.build(ask("Hi.", Message("assistant", "Hello"), "More.")).ids
    assert again[: len(first) + 5] == first + spelled_out


@pytest.mark.parametrize(
    ("message", "ending"),
    [
        (Message("assistant", "The answer is "), "assistant\nThe answer is "),
        (Message("assistant", reasoning="First, "), "assistant\n<think>\nFirst, "),
        (Message("assistant"), "<|im_start|>assistant\n"),
    ],
)
def test_a_final_assistant_message_is_continued(message, ending):
    builder, _ = builder_for(make_card(own_template("qwen_xml")))
    prompt = builder.build(ask("Hi.", message, continue_final=True))
    assert prompt.text.endswith(ending) and prompt.text.count("assistant") == 1
    assert prompt.tail.startswith("<|im_start|>assistant")


def test_a_huge_prompt_is_refused_without_tokenising_all_of_it():
    builder, vocabulary = builder_for(make_card(), context=1000)
    seen, encode = [], vocabulary.encode
    vocabulary.encode = lambda text: seen.append(len(text)) or encode(text)
    with pytest.raises(RequestError, match="maximum context length is 1000") as refusal:
        builder.build(ask("word " * 1_000_000))
    assert refusal.value.code == "context_length_exceeded"
    assert sum(seen) < 200_000


def test_template_options_cannot_replace_the_conversation():
    with pytest.raises(RequestError, match="messages") as refusal:
        builder_for(make_card())[0].build(ask("Hi.", template_options={"messages": []}))
    assert refusal.value.param == "chat_template_kwargs"


def test_reply_of_tokens_that_spell_nothing_changes_no_later_prompt():
    card = tiny_card()
    padding = len(card.tokenizer)
    builder = PromptBuilder(card.template, card.vocabulary(padding + 1), 1000)
    first = builder.build(ask("Hello.")).ids
    builder.encoder.remember([*first, padding])
    assert builder.build(ask("Hello.")).ids == first
