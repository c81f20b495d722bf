"""Makes each reply's guesser, and holds what they share: indexed text and odds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from mlx_fill.fill.guess import Context, Source
from mlx_fill.fill.sources.calls import CallSource
from mlx_fill.fill.sources.counts import Counts
from mlx_fill.fill.sources.echo import EditedCopy, Rewrite
from mlx_fill.fill.sources.guesser import DROPPED, Guesser
from mlx_fill.fill.sources.habits import Habits
from mlx_fill.fill.sources.library import Library
from mlx_fill.fill.sources.odds import Odds
from mlx_fill.fill.sources.skeleton import Skeletons
from mlx_fill.fill.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_PREDICTION_CHARS = 500_000


class Guessers:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._library = Library(vocabulary)
        self._odds = Odds()

    def start(self, context: Context, skeletons: Skeletons | None, habits: Habits | None) -> Guesser:
        """`skeletons` and `habits` are those of the request's tools, if it has any."""
        copiers: list[Source] = []
        counts, calls, prediction = None, None, context.prediction[:_PREDICTION_CHARS]
        with _optional("the prompt's text"):
            prompts = self._library.read(context.passages, escapes=bool(skeletons and skeletons.escapes))
            counts = Counts(self._vocabulary, self._library, prompts, prediction)
            copiers += [counts, EditedCopy(counts, self._vocabulary)]
        with _optional("the tools"):
            calls = CallSource(skeletons, habits, context) if skeletons and habits else None
        with _optional("a text to rewrite"):
            if prediction:
                copiers.append(Rewrite(prediction, "prediction", 0.9))
            elif not calls and (block := _code_block(context.focus)):
                copiers.append(Rewrite(block, "echo", 0.4))
        return Guesser(self._vocabulary, self._odds, copiers, calls, counts)


@contextmanager
def _optional(source: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.exception(DROPPED, source)


def _code_block(text: str) -> str:
    """The first one, with its fences."""
    code, closed, _ = text.partition("```")[2].partition("\n```")
    return f"```{code}{closed}" if closed else ""
