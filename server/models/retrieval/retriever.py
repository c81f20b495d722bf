"""A loaded embedding or rerank model. Its calls block, and may come from several threads at once."""

import textwrap
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_json
from mlx_fill.server.engine.encoders.readouts import Classified, Judged, Readout
from mlx_fill.server.engine.encoders.runner import EncoderRunner
from mlx_fill.server.models.kinds import Kind, is_classifier, kind_of, label_count
from mlx_fill.server.models.retrieval import framing
from mlx_fill.server.models.retrieval.recipe import Recipe, read_max_tokens, read_recipe
from mlx_fill.server.values.conversation import RequestError
from mlx_fill.server.values.retrieval import EmbeddingTask, EncoderOutput, RerankTask

_CAUSE_CHARACTERS = 200  # A list of missing weights can run to pages.


def require_extra(name: str) -> None:
    if find_spec("mlx_vlm") is None:
        raise UserError(
            f"{name} is an embedding or rerank model, which needs mlx-vlm. Install mlx-fill with its extra, "
            "'mlx-fill[vision]'; in a clone, run `uv sync --extra vision`."
        )


def load_retriever(name: str, folder: Path) -> "Retriever":
    """Raises `UserError`."""
    require_extra(name)
    try:
        return Retriever(name, folder)
    except UserError:
        raise
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        cause = textwrap.shorten(str(error), _CAUSE_CHARACTERS).rstrip(".")
        reason = f"its files lack {cause}" if isinstance(error, KeyError) else cause
        raise UserError(f"Cannot load {name} from {folder}: {reason}.") from error


class Retriever:
    def __init__(self, name: str, folder: Path) -> None:
        config = read_json(folder / "config.json")
        tokenizer = _load_tokenizer(folder)
        self.name = name
        self.max_tokens = read_max_tokens(folder, config, tokenizer.model_max_length)
        self._recipe: Recipe | None = None
        readout: Readout
        if kind_of(folder) is not Kind.RERANK:
            self._recipe = read_recipe(folder, config)
            readout, self._frame = self._recipe.readout, framing.tokenizer_frame(tokenizer, pair=False)
        elif is_classifier(config):
            if (labels := label_count(config)) != 1:
                raise ValueError(f"it is a classifier with {labels} labels, and a reranker has one")
            readout, self._frame = Classified(), framing.tokenizer_frame(tokenizer, pair=True)
        else:
            readout, self._frame = _verdict_tokens(folder, tokenizer), framing.judge_frame(tokenizer)
        self._judges = isinstance(readout, Judged)
        self._tokenizer = tokenizer.backend_tokenizer
        # A document must not be able to close its own frame. A text to embed has no frame worth forging,
        # and gets the tokens that sentence-transformers gives it, so that existing indexes stay valid.
        self._tokenizer.encode_special_tokens = self._recipe is None
        self._runner = EncoderRunner(folder, readout)
        self.weight_bytes = self._runner.weight_bytes

    def embed(self, task: EmbeddingTask, cancelled: threading.Event) -> EncoderOutput:
        """Raises `RequestError`, or `CancelledError` once cancelled or closed."""
        if (recipe := self._recipe) is None:
            raise RequestError(f"{self.name} is a rerank model, and gives no vectors.", "model")
        if task.dimensions and task.dimensions > self._runner.width:
            raise RequestError(f"dimensions: {self.name} has only {self._runner.width}.", "dimensions")
        limit = min(task.max_tokens or self.max_tokens, self.max_tokens)
        room = max(limit - self._frame.tokens, 1)
        prompt = self._prompt(recipe, task.prompt_name)
        texts = [(prompt + text).lower() if recipe.lower_case else prompt + text for text in task.texts]
        framed, truncated = [], 0
        for index, ids in enumerate(framing.tokenize(self._tokenizer, texts, cancelled)):
            if len(ids) > room and not task.truncate:
                raise framing.too_long(f"input[{index}]", len(ids) + self._frame.tokens, limit)
            if not ids and not self._frame.tokens:
                raise RequestError(f"input[{index}]: must not be empty", f"input[{index}]")
            truncated += len(ids) > room
            framed.append(self._frame.around(ids[:room]))
        vectors = self._runner.run(framed, cancelled)[:, : task.dimensions]
        if recipe.normalises:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return EncoderOutput(vectors, sum(len(text.ids) for text in framed), truncated)

    def rerank(self, task: RerankTask, cancelled: threading.Event) -> EncoderOutput:
        """Raises `RequestError`, or `CancelledError` once cancelled or closed."""
        if self._recipe is not None:
            raise RequestError(f"{self.name} is an embedding model, and cannot rerank.", "model")
        if task.instruction and not self._judges:
            raise RequestError(f"instruction: {self.name} takes none.", "instruction")
        query_text, documents = framing.judge_texts(task) if self._judges else (task.query, task.documents)
        (query,) = framing.tokenize(self._tokenizer, [query_text], cancelled)
        room = self.max_tokens - self._frame.tokens
        framed, truncated = [], 0
        for index, whole in enumerate(framing.tokenize(self._tokenizer, documents, cancelled)):
            document = whole[: task.max_document_tokens]
            if (length := len(query) + len(document)) > room and not task.truncate:
                param = "query" if len(query) >= room else f"documents[{index}]"
                raise framing.too_long(param, length + self._frame.tokens, self.max_tokens)
            truncated += length > room
            of_query, of_document = framing.share_room(len(query), len(document), room)
            framed.append(self._frame.around(query[:of_query], document[:of_document]))
        return EncoderOutput(
            self._runner.run(framed, cancelled), sum(len(pair.ids) for pair in framed), truncated
        )

    def close(self) -> None:
        """Returns once the model's memory is given back."""
        self._runner.close()

    def _prompt(self, recipe: Recipe, name: str | None) -> str:
        if name is None:
            return recipe.default_prompt
        if name not in recipe.prompts:
            known = ", ".join(recipe.prompts) or "none"
            raise RequestError(f"prompt_name: the prompts of {self.name} are: {known}.", "prompt_name")
        return recipe.prompts[name]


def _load_tokenizer(folder: Path) -> Any:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Without its files, transformers makes a tokenizer to which every word is unknown.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ValueError("it has no tokenizer.json or other vocabulary")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _verdict_tokens(folder: Path, tokenizer: Any) -> Judged:
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    for path in folder.glob("*_LogitScore/config.json"):
        stated = read_json(path)
        if (stated.get("true_token_id"), stated.get("false_token_id")) != (yes, no):
            raise ValueError("it does not answer yes or no, as Qwen3's rerankers do")
    return Judged(yes, no)
