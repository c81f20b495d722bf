"""Makes each reply's guesser, and holds what they share: indexed text and odds."""

from mlx_fill.fill import echo
from mlx_fill.fill.calls import CallSource
from mlx_fill.fill.corpus import Corpus
from mlx_fill.fill.guess import Context, Source
from mlx_fill.fill.guesser import Guesser
from mlx_fill.fill.habits import Habits
from mlx_fill.fill.odds import Odds
from mlx_fill.fill.skeleton import Skeletons
from mlx_fill.fill.vocabulary import Vocabulary

_PROMPT_BYTES = 8 << 20
_HISTORY_BYTES = 1 << 20


class Guessers:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._prompts = Corpus(_PROMPT_BYTES)
        self._history = Corpus(_HISTORY_BYTES)
        self._odds = Odds()

    def start(self, context: Context, skeletons: Skeletons | None, habits: Habits | None) -> Guesser:
        """`skeletons` and `habits` are those of the request's tools, if it has any."""
        calls = CallSource(skeletons, habits, context) if skeletons and habits else None
        echo.index(self._prompts, context.passages, escapes=bool(skeletons and skeletons.escapes))
        copiers: list[Source] = [
            echo.Echo(self._prompts, "echo"),
            echo.SelfEcho(),
            echo.Echo(self._history, "history"),
        ]
        if context.prediction:
            copiers.insert(0, echo.Rewrite(context.prediction, "prediction", 0.9))
        elif not calls and (block := _code_block(context.focus)):
            copiers.append(echo.Rewrite(block, "echo", 0.4))
        return Guesser(self._vocabulary, Odds(self._odds), copiers, calls, self._history)


def _code_block(text: str) -> str:
    """The first one, with its fences."""
    code, closed, _ = text.partition("```")[2].partition("\n```")
    return f"```{code}{closed}" if closed else ""
