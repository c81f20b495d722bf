"""Guesses change no token, on every kind of cache."""

import random
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_fill.fill.guess import Guess
from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.engine.draft.making import DraftWeights
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.stock.states import trims
from mlx_fill.server.reply.reply import Reply
from mlx_fill.server.values.generation import Sampling
from tests.support.serving import backend_for, generate
from tests.support.talk import ask
from tests.support.tiny import WIDTH, WINDOW, tiny, tiny_card

TOKENS = 5 * WINDOW
NO_EOS = dict.fromkeys(tiny_card().vocabulary().eos, -100.0)
SAMPLINGS = {
    "greedy": Sampling(temperature=0, logit_bias=NO_EOS),
    "seeded": Sampling(temperature=1, seed=7, logit_bias=NO_EOS),
    "filtered": Sampling(1, 0.9, 40, 0.01, 1.2, 0.5, 0.5, NO_EOS, seed=7),
}


def question(sampling):
    return ask(
        "Say something long enough to pass the window.", max_tokens=TOKENS, sampling=SAMPLINGS[sampling]
    )


def plain(architecture, sampling):
    with backend_for(lambda: tiny(architecture), tiny_card(), fill="off") as backend:
        return generate(backend, question(sampling))


def guess_from(monkeypatch, truth):
    """Every step guesses the true tokens, but with a wrong one planted in most guesses."""
    chance = random.Random(0)

    def propose(reply, appetite):
        tokens = truth[len(reply.written) :][: min(reply.room - 1, chance.choice([0, 1, 6, 20]))]
        if tokens and chance.random() < 0.8:
            at = chance.randrange(len(tokens))
            tokens[at] = (tokens[at] + 1) % WIDTH
        return Guess(tokens, [0.99] * len(tokens), ["planted"] * len(tokens))

    monkeypatch.setattr(Reply, "propose", propose)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_guesses_change_no_token(architecture, sampling, monkeypatch):
    expected = plain(architecture, sampling)
    guess_from(monkeypatch, expected.ids)
    with backend_for(lambda: tiny(architecture), tiny_card()) as backend:
        guessed = generate(backend, question(sampling))
    assert guessed.ids == expected.ids
    assert 0 < guessed.tally.accepted["planted"] < guessed.tally.guessed["planted"]
    assert guessed.passes < expected.passes


@pytest.mark.parametrize("sampling", ["greedy", "seeded"])
def test_without_undo_guesses_do_change_tokens(architecture, sampling, monkeypatch):
    """Where a model has window or recurrent layers, only their undo is disabled."""

    def rewind(cache, position):
        for leaf in filter(trims, cache.layers if cache.stateful else ()):
            leaf.trim(cache.length - position)
        cache.length = position

    expected = plain(architecture, sampling)
    guess_from(monkeypatch, expected.ids)
    with backend_for(lambda: tiny(architecture), tiny_card()) as backend:
        monkeypatch.setattr(Cache, "rewind", rewind)
        assert generate(backend, question(sampling)).ids != expected.ids


def test_plain_decoding_equals_the_stock_model_on_its_stock_caches(architecture):
    with backend_for(lambda: tiny(architecture), tiny_card(), fill="off") as backend:
        _, run = backend.render(question("greedy"))
        ours = generate(backend, question("greedy")).ids
    module, stock = tiny(architecture), []
    cache = make_prompt_cache(module)
    for _ in range(TOKENS):
        logits = module(mx.array([run]), cache=cache)[0, -1]
        run = [mx.argmax(logits.at[mx.array(list(NO_EOS))].add(-100)).item()]
        stock += run
    assert ours == stock


def test_every_architecture_packs_and_undoes(architecture):
    model = Model(tiny(architecture))
    assert (model.packs, model.undoes) == (True, True)


def test_an_architecture_that_cannot_be_packed_runs_its_sequences_alone():
    config = {
        "n_ctx": 512,
        "n_embd": 32,
        "n_head": 2,
        "n_layer": 2,
        "n_positions": 512,
        "layer_norm_epsilon": 1e-5,
    }
    assert not Model(tiny("gpt2", **config)).packs
    with backend_for(lambda: tiny("gpt2", **config), tiny_card()) as backend:
        alone = generate(backend, question("greedy"))
        together = generate(
            backend,
            ask(*question("greedy").messages, max_tokens=TOKENS, sampling=SAMPLINGS["greedy"], choices=3),
        )
    assert together.ids == alone.ids


@pytest.mark.parametrize("sampling", ["greedy", "seeded"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5", "gpt_oss"])
def test_a_draft_model_changes_no_token(architecture, sampling):
    expected = plain(architecture, sampling)

    def near_twin():
        module = tiny(architecture)
        head = getattr(module, "language_model", module).lm_head
        head.weight += 0.05 * mx.random.normal(head.weight.shape, key=mx.random.key(1))
        return DraftWeights(module, "twin")

    with backend_for(lambda: tiny(architecture), tiny_card(), near_twin) as backend:
        drafted = generate(backend, question(sampling))
    assert drafted.ids == expected.ids
    assert 5 < drafted.tally.accepted["draft"] < drafted.tally.guessed["draft"]


def test_a_drafter_that_is_always_wrong_is_dropped_and_the_log_says_so(caplog):
    caplog.set_level("INFO")
    stranger = lambda: DraftWeights(tiny("llama", seed=1), "stranger")  # noqa: E731
    with backend_for(lambda: tiny("llama"), tiny_card(), stranger) as backend:
        generations = [
            generate(
                backend,
                ask("Go.", max_tokens=70, sampling=replace(SAMPLINGS["seeded"], temperature=0.1, seed=n)),
            )
            for n in range(3)
        ]
    assert generations[0].tally.guessed["draft"] > 5
    assert generations[-1].tally.guessed["draft"] <= 3
    assert caplog.text.count("Drafting does not pay here") == 1
