import json
import shutil
import sys
from contextlib import closing
from threading import Event

import mlx.core as mx
import numpy as np
import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.server.models.retrieval import load_retriever
from mlx_fill.server.values.retrieval import EmbeddingTask, RerankTask
from tests.support.encoders import QUERY, TEXTS, recorded, write_encoder, write_json


def embed(folder, texts=TEXTS, **options):
    with closing(load_retriever("tiny", folder)) as model:
        return model.embed(EmbeddingTask(texts, truncate=True, **options), Event())


def change_config(folder, **changes):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes)


def drop_subfolders(folder):
    for path in folder.glob("[0-9]_*"):
        shutil.rmtree(path)


@pytest.mark.parametrize(
    ("name", "renamed", "mode"),
    [
        ("bert", "e5-mlx", "mean"),
        ("xlm-roberta", "bge-m3-mlx", "cls"),
        ("qwen3", "Qwen3-Embedding", "lasttoken"),
    ],
)
def test_a_conversion_without_its_pooling_file_works_and_says_so(tmp_path, caplog, name, renamed, mode):
    folder = write_encoder(tmp_path, name).rename(tmp_path / renamed)
    drop_subfolders(folder)
    (folder / "modules.json").unlink()
    np.testing.assert_allclose(embed(folder).values, recorded(name)["outputs"], atol=2e-5)
    assert f"{mode!r} pooling is assumed" in caplog.text


def test_a_quantised_gemma_with_its_dense_layers_in_one_file_equals_its_weights_expanded(tmp_path):
    original, converted = write_encoder(tmp_path, "gemma"), write_encoder(tmp_path / "mlx", "gemma")
    packed = {}
    for part, prefix in {"": "model.", "2_Dense": "dense.0.", "3_Dense": "dense.1."}.items():
        path = str(original / part / "model.safetensors")
        expanded = mx.load(path)
        for key, array in expanded.items():
            stem = prefix + key.removeprefix("linear.").removesuffix("weight")
            packed[f"{stem}weight"] = array
            if array.ndim == 2:
                weight, scales, biases = mx.quantize(array.astype(mx.float16), 32, 4)
                packed |= {f"{stem}weight": weight, f"{stem}scales": scales, f"{stem}biases": biases}
                expanded[key] = mx.dequantize(
                    weight, scales.astype(mx.float32), biases.astype(mx.float32), 32, 4
                )
        mx.eval(expanded)
        mx.save_safetensors(path, expanded)
    mx.save_safetensors(str(converted / "model.safetensors"), packed)
    change_config(converted, quantization={"group_size": 32, "bits": 4})
    drop_subfolders(converted)
    np.testing.assert_allclose(embed(converted).values, embed(original).values, atol=1e-4)


def test_a_named_prompt_replaces_the_default_one(tmp_path):
    folder = write_encoder(tmp_path, "qwen3")
    prompted = embed(folder, ["cat"], prompt_name="query").values
    (folder / "config_sentence_transformers.json").unlink()
    np.testing.assert_array_equal(prompted, embed(folder, ["query: cat"]).values)


def test_the_length_and_the_case_follow_the_models_file(tmp_path):
    folder = write_encoder(tmp_path, "bert")
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 4, "do_lower_case": True})
    encoded = embed(folder, ["THE CAT sat", "the cat"])
    assert (encoded.tokens, encoded.truncated) == (8, 1)
    np.testing.assert_allclose(*encoded.values, atol=1e-6)


@pytest.mark.parametrize(("name", "marker"), [("qwen3-reranker", "<|im_end|>"), ("bert-reranker", "[SEP]")])
def test_a_marker_in_a_document_stays_text(tmp_path, name, marker):
    with closing(load_retriever(name, write_encoder(tmp_path, name))) as model:
        # Each is three words that the tiny vocabulary lacks.
        scores = model.rerank(RerankTask(QUERY, [marker, "( x )"]), Event()).values
    np.testing.assert_allclose(*scores, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("bert", lambda folder: change_config(folder, model_type="mpnet"), "'mpnet', and the types served"),
        ("bert", lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        ("bert", lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Cannot load"),
        ("bert", lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (
            "bert",
            lambda folder: write_json(folder / "modules.json", [{"type": "Splade", "path": ""}]),
            "Splade",
        ),
        ("bert-dense", drop_subfolders, "2_Dense"),
        ("gemma", drop_subfolders, "dense.0.weight"),
        ("bert-reranker", lambda folder: change_config(folder, id2label={0: "a", 1: "b"}), "2 labels"),
        ("qwen3-reranker", lambda folder: write_json(folder / "1_LogitScore/config.json", {}), "yes or no"),
    ],
)
def test_a_model_that_would_answer_wrongly_is_refused_with_the_cause(tmp_path, name, spoil, message):
    spoil(folder := write_encoder(tmp_path, name))
    with pytest.raises(UserError, match=message):
        load_retriever(name, folder)


def test_without_the_extra_a_line_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    with pytest.raises(UserError, match=r"mlx-fill\[vision\]"):
        load_retriever("tiny", tmp_path)
