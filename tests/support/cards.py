"""Templates, tokenizers and model cards for tests."""

from functools import cache
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from mlx_fill.server.prompt.card import ModelCard, locate
from mlx_fill.server.prompt.template import ChatTemplate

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


@cache
def small_tokenizer(control=()):
    """SmolLM2's, with some more control tokens."""
    tokenizer = AutoTokenizer.from_pretrained(locate(SMALL_MODEL, weights=False, code=False))
    tokenizer.add_tokens(list(control), special_tokens=True)
    return tokenizer


@cache
def make_card(template=CHATML, control=(), eos=(), context=32_768, format_name=None, tokenizer=None):
    """`eos` names control tokens that end a turn, besides the tokenizer's own."""
    tokenizer = tokenizer or small_tokenizer(control + eos)
    config = {"max_position_embeddings": context, "eos_token_id": tokenizer.convert_tokens_to_ids(list(eos))}
    special = {"eos_token": tokenizer.eos_token}
    return ModelCard("scripted", tokenizer, ChatTemplate(template, special), config, {}, format_name)
