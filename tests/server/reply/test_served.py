"""Constraints on the real engine: under a model with random weights, and under a scripted one."""

from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm.models import llama
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlx_fill.parsers.tools import Tool
from mlx_fill.server.values.conversation import (
    AnswerGrammar,
    AnswerSchema,
    Conversation,
    Message,
    RequestError,
    ToolChoice,
)
from mlx_fill.server.values.generation import Limits, Sampling
from tests.parsers.grammar.support import SCHEMAS, assert_valid, closed, control_tokens
from tests.parsers.support import FORMATS, calls_of
from tests.support.cards import make_card, own_template
from tests.support.serving import Generation, backend_for, generate, scripted_backend

ASK = Conversation((Message("user", "Go."),), limits=Limits(max_tokens=2000))


def byte_tokenizer(control):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", *control])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>")


def random_llama(width):
    mx.random.seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return llama.Model(llama.ModelArgs("llama", **sizes, rms_norm_eps=1e-5, vocab_size=width))


@pytest.mark.parametrize("name", FORMATS)
def test_a_random_model_gives_valid_calls_and_answers(name):
    tokenizer, place = byte_tokenizer(control_tokens(FORMATS[name])), list(FORMATS).index(name)
    schemas = [SCHEMAS[(place + step) % len(SCHEMAS)] for step in (0, 3, 6)]
    ask = replace(ASK, thinking_budget=5, sampling=Sampling(temperature=1.0, seed=place))
    one_call = ToolChoice("required", parallel=False)
    asks = [
        replace(ask, tools=(Tool("act", parameters=schema, strict=True),), tool_choice=one_call)
        for schema in schemas[:2]
    ]
    asks.append(replace(ask, answer=AnswerSchema(schemas[2])))
    with backend_for(
        lambda: random_llama(len(tokenizer)), make_card(own_template(name), tokenizer=tokenizer)
    ) as backend:
        replies = [reply.wait() for reply in [Generation(backend, ask) for ask in asks]]
    assert [reply.error or reply.finish.reason for reply in replies] == ["tool_calls", "tool_calls", "stop"]
    texts = [
        *(call.arguments for reply in replies for call in reply.message.calls),
        replies[2].message.content,
    ]
    for text, schema in zip(texts, schemas, strict=True):
        assert_valid(text, schema, text)


def test_fill_asserts_an_answers_structure_and_changes_no_token():
    schema = closed(
        harbour_name={"type": "string"}, height_in_metres={"type": "integer"}, is_rising={"type": "boolean"}
    )
    script, replies = '{"harbour_name": "Brest", "height_in_metres": 6, "is_rising": true}', []
    for fill in ("off", "strict", "all"):
        with scripted_backend(script, fill=fill) as backend:
            replies.append(generate(backend, replace(ASK, answer=AnswerSchema(schema, strict=True))))
    assert [reply.ids for reply in replies] == [backend.encode(script)] * 3
    assert replies[0].tally.asserted == 0
    assert replies[1].passes * 2 < replies[0].passes


@pytest.mark.parametrize("fill", ["off", "all"])
def test_a_model_that_writes_the_schema_for_a_value_is_made_to_write_a_value(fill):
    script = '<tool_call>\n{"name": "read", "arguments": {"path": {"type": "string"}}}\n</tool_call>'
    tool = Tool("read", parameters=closed(path={"enum": ["a.txt"]}), strict=True)
    with scripted_backend(script, fill=fill) as backend:
        reply = generate(backend, replace(ASK, tools=(tool,)))
    assert (calls_of(reply.message), reply.finish.reason) == ([("read", {"path": "a.txt"})], "tool_calls")


@pytest.mark.parametrize("fill", ["off", "all"])
def test_a_budget_ends_reasoning_and_the_answer_follows(fill):
    card = make_card(own_template("hermes"), control=("<think>", "</think>"))
    ask = replace(ASK, thinking_budget=3, answer=AnswerSchema(closed(done={"const": True})))
    with scripted_backend("<think>one two three four five", card, fill=fill) as backend:
        message = generate(backend, ask).message
    assert (message.reasoning, message.content) == ("one two three", '{"done": true}')


@pytest.mark.parametrize(
    ("syntax", "texts", "answer"),
    [
        ("choice", ('high / "dry"',), 'high / "dry"'),
        ("regex", (r"a/b\.{2}",), "a/b.."),
        ("grammar", ('root ::= "low" tail\ntail ::= "!"',), "low!"),
        ("grammar", ('start: "low" END\nEND: "?"',), "low?"),
    ],
)
def test_an_answer_follows_a_clients_own_grammar_after_free_reasoning(syntax, texts, answer):
    card = make_card(own_template("hermes"), control=("<think>", "</think>"))
    with scripted_backend("<think>Hm.</think>\n\nNo idea.", card) as backend:
        message = generate(backend, replace(ASK, grammar=AnswerGrammar(syntax, texts, "guided"))).message
        assert (message.reasoning, message.content) == ("Hm.", answer)
        with pytest.raises(RequestError, match="guided cannot be enforced"):
            generate(backend, replace(ASK, grammar=AnswerGrammar("grammar", ("root ::= (",), "guided")))
