"""Templates, tokenizers and model cards for tests."""

import importlib.metadata
import re
from functools import cache, lru_cache
from pathlib import Path

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.models.hub import locate
from mlx_fill.server.prompt.template.chat_template import ChatTemplate

TESTS = Path(__file__).parents[1]
SHARED = TESTS.parents[1] / "shared"
CHATML = (TESTS / "support/chatml.jinja").read_text()  # Knows no tools, so it gets them in Hermes form.
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def shared_text(name):
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is absent")
    return (SHARED / name).read_text()


def shared_templates():
    """Parameters for a sweep: the name of each template in ../shared, or one skipped case."""
    names = sorted(path.stem for path in (SHARED / "templates").glob("*.jinja"))
    return names or [pytest.param("", marks=pytest.mark.skip(reason="../shared/templates is absent"))]


def own_template(format_name):
    return (TESTS / f"parsers/templates/{format_name}.jinja").read_text()


@lru_cache(30)
def small_tokenizer(control=()):
    """SmolLM2's, with some more control tokens."""
    tokenizer = AutoTokenizer.from_pretrained(locate(SMALL_MODEL, weights=False, code=False))
    tokenizer.add_tokens(list(control), special_tokens=True)
    return tokenizer


@lru_cache(30)
def make_card(template=CHATML, control=(), eos=(), context=32_768, format_name=None, tokenizer=None):
    """`eos` names control tokens that end a turn, besides the tokenizer's own."""
    tokenizer = tokenizer or small_tokenizer(control + eos)
    config = {"max_position_embeddings": context, "eos_token_id": tokenizer.convert_tokens_to_ids(list(eos))}
    special = {"eos_token": tokenizer.eos_token}
    return ModelCard.of("scripted", tokenizer, ChatTemplate(template, special), config, {}, format_name)


@cache
def qwen_tokenizer():
    """Qwen's real vocabulary, as its makers ship it."""
    file = importlib.metadata.distribution("qwen-agent").locate_file("qwen_agent/utils/qwen.tiktoken")
    pattern = TikTokenConverter().pattern.replace(r"\p{N}{1,3}", r"\p{N}")  # Qwen splits digits singly.
    converter = TikTokenConverter(str(file), pattern, extra_special_tokens=["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=converter.converted(), eos_token="<|im_end|>")
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"])
    return tokenizer


def markers_in(template):
    """What a real tokenizer for this template would have as control tokens."""
    return tuple(sorted(set(re.findall(r"<[|｜][^<>\s]{1,30}>|<\w+\|>|\[/?[A-Z_]{4,}\]", template))))


def format_card(name):
    """A card for the project's own template of a format."""
    template = own_template(name)
    return make_card(template, markers_in(template), eos=("<|call|>",))
