"""Replays recorded conversations through the real server on a scripted model. Imports MLX."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from tqdm import tqdm

from mlx_fill.configs.curves import MAC_CURVES
from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.api.background import serving
from mlx_fill.server.cli.timing import report
from mlx_fill.server.cli.timing.client import Answer, Client, Server
from mlx_fill.server.cli.timing.runs import Outcome, Run, Turn, compare
from mlx_fill.server.engine.assembly import Weights
from mlx_fill.server.engine.model.scripted import ScriptedModel, by_prompt
from mlx_fill.server.engine.thread import Engine
from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.models.hub import locate
from mlx_fill.server.models.served import ModelBackend
from mlx_fill.server.models.startup import default_model

_SPARE_TOKENS = 64  # A reply that has left its script still ends.


Equip = Callable[[ScriptedModel], Weights]


def replay(model: str, runs: Sequence[Run], curves: Sequence[str], equip: Equip = Weights) -> str:
    """`equip` may give the scripted model a drafter."""
    model = model or default_model()
    card = ModelCard.read(model, locate(model, weights=False, code=False), Settings())
    with ExitStack() as stack:
        player = _Player(card, curves, equip, stack)
        turns = (turn for run in runs for turn in run.turns())
        progress = stack.enter_context(
            tqdm(turns, "Replaying", sum(map(len, runs)), unit="turn", leave=False, mininterval=1)
        )
        outcomes = [(turn.place, *player.play(turn)) for turn in progress]
    if not any(player.answers.values()):
        raise UserError(f"No turn could be replayed.\n\n{report.outcomes(outcomes)}")
    played = {name: (player.answers[name], MAC_CURVES[name]) for name in curves}
    sections = [
        f"A replay on a scripted model, with the tokenizer and template of {model}.",
        report.outcomes(outcomes),
        report.shares(player.answers),
        report.estimates(played, "Against plain decoding"),
    ]
    return "\n\n".join(sections)


class _Player:
    """Has a server for each curve, since the planner's choices depend on it."""

    def __init__(self, card: ModelCard, curves: Sequence[str], equip: Equip, stack: ExitStack) -> None:
        self._card = card
        self._vocabulary = card.vocabulary()
        self._replies: dict[str, str] = {}

        def load() -> Weights:
            return equip(ScriptedModel(self._vocabulary, by_prompt(self._replies)))

        self._clients = {curve: stack.enter_context(_served(card, load, curve)) for curve in curves}
        self.answers: dict[str, list[Answer]] = {curve: [] for curve in curves}

    def play(self, turn: Turn) -> tuple[Outcome, str]:
        """The worst outcome under any curve."""
        reply = spell(self._card, turn)
        if reply is None:
            return Outcome.UNWRITABLE, ""
        thought = "\n\n".join(filter(None, (turn.reasoning, turn.content)))
        as_thought = replace(turn, content="", reasoning=thought)
        if turn.calls and turn.content.strip() and spell(self._card, as_thought) == reply:
            turn = as_thought  # Some templates write the text beside a call as reasoning.
        try:
            prompt = next(iter(self._clients.values())).render(turn.request)
            self._replies.clear()
            # The model sees tokens, and they can spell more than the prompt's text: a BOS, for one.
            self._replies[self._vocabulary.decode(prompt["tokens"])] = reply
            room = prompt["max_model_len"] - prompt["count"]
            request = turn.request | {"max_tokens": min(len(reply.encode()) + _SPARE_TOKENS, room)}
            answers = {curve: client.ask(request) for curve, client in self._clients.items()}
        except UserError as error:
            return Outcome.FAILED, str(error)
        for curve, answer in answers.items():
            self.answers[curve].append(answer)
        outcomes = [compare(turn, answer) for answer in answers.values()]
        return max(outcomes, key=lambda outcome: list(Outcome).index(outcome[0]))


@contextmanager
def _served(card: ModelCard, load: Callable[[], Weights], curve: str) -> Iterator[Client]:
    settings = Settings.model_validate({"port": 0, "cost_curve": curve})
    engine = Engine(load, settings)
    with (
        closing(ModelBackend(card, engine, settings.fill)) as backend,
        serving(backend, settings) as (url, _),
    ):
        yield Client(Server("replay", url, card.name))


def spell(card: ModelCard, turn: Turn) -> str | None:
    """The recorded reply as this template's model would write it, if the template can."""
    calls = [
        ToolCall(f"call{number:05}", name, arguments)
        for number, (name, arguments) in enumerate(turn.calls)
        if arguments is not None
    ]
    oracle = card.template.oracle(card.template.thinking.options(turn.request["reasoning_effort"]))
    text = oracle.reply(calls, turn.content, turn.reasoning) if len(calls) == len(turn.calls) else None
    if turn.content.strip() and text == oracle.reply(calls, "", turn.reasoning):
        return None  # The template has no place for text beside these calls.
    if text is None or turn.reasoning.strip() in text:
        return text
    # Many templates leave out the reasoning of a past turn, though their models write it.
    markers = card.detection.format.reasoning
    if not (markers.open and markers.close):
        return None
    opened = oracle.prompt.rstrip().endswith(markers.open[0])
    answer = text.rpartition(markers.close[0])[2].lstrip()
    return f"{'' if opened else markers.open[0]}\n{turn.reasoning}\n{markers.close[0]}\n\n{answer}"
