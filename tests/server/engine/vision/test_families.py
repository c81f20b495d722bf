"""Each family against transformers, from the picture's file to the log probabilities."""

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.vision.families import qwen
from mlx_fill.server.values.attachment import Attachment
from tests.server.engine.vision.cases import CASES, TURNS, picture
from tests.server.engine.vision.support import as_url, best, oracle, save_case, seeing, talk
from tests.support.serving import Generation, generate

LOOK_AHEAD = ("gemma3", "gemma4", "gemma4_unified")


def check(generation, name, turns):
    expected = oracle()[f"{name}.{turns}.logprobs"]
    assert generation.ids == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose(best(generation), -np.sort(-expected)[:, :20], atol=2e-4)


@pytest.mark.parametrize("name", CASES)
def test_logits_are_those_of_transformers_in_chunks_in_a_batch_and_after_a_hit(name, tmp_path, monkeypatch):
    steps, forward = [], Model.forward

    def watched(model, segments):
        steps.append([(s.cache.length, s.cache.length + s.tokens.size, s.tiles) for s in segments])
        return forward(model, segments)

    monkeypatch.setattr(Model, "forward", watched)
    words = talk(("user", "Say something."), tokens=40)
    with seeing(save_case(tmp_path, name), prefill_chunk=23) as backend:
        for turns in (1, 3):
            assert backend.render(talk(*TURNS[:turns]))[1] == oracle()[f"{name}.{turns}.prompt"].tolist()
        beside = Generation(backend, words)
        first = generate(backend, talk(*TURNS[:1]))
        check(first, name, 1)
        later = generate(backend, talk(*TURNS))
        check(later, name, 3)
        assert later.tally.cached_tokens > first.tally.prompt_tokens - 20
        assert beside.wait().ids == generate(backend, words).ids

    assert any(len(step) == 2 and any(tiles for *_, tiles in step) for step in steps)
    splits = any(tile.start < end < tile.end for step in steps for _, end, tiles in step for tile in tiles)
    assert splits == (name not in LOOK_AHEAD)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "smolvlm"])
def test_logits_are_the_same_with_several_images_in_one_pass(name, tmp_path):
    with seeing(save_case(tmp_path, name)) as backend:
        check(generate(backend, talk(*TURNS)), name, 3)


def test_gemma3_sees_the_same_under_the_names_that_transformers_5_saves(tmp_path):
    file = save_case(tmp_path, "gemma3") / "model.safetensors"
    save_file({name.replace("vision_model.", ""): array for name, array in load_file(file).items()}, file)
    with seeing(tmp_path) as backend:
        check(generate(backend, talk(*TURNS)), "gemma3", 3)


def test_qwens_tower_never_holds_the_scores_of_all_pairs_of_patches(tmp_path, monkeypatch):
    monkeypatch.setattr(qwen, "_QUERIES_AT_ONCE", 50)
    large = Attachment.of("image", source=as_url(picture(0, (384, 384))))
    all_scores_bytes = 2 * (384 // 8) ** 4 * 4
    with seeing(save_case(tmp_path, "qwen3_5")) as backend:
        check(generate(backend, talk(*TURNS)), "qwen3_5", 3)
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        generate(backend, talk(("user", large)))
        assert mx.get_peak_memory() - before < all_scores_bytes / 2
