"""`mlx-fill train-head`: give a draft head to a model that has none."""

import argparse
import math
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from random import Random
from threading import Event
from typing import TYPE_CHECKING

from pydantic import ValidationError
from tqdm import tqdm

from mlx_fill.configs.complaints import complaint
from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_json
from mlx_fill.configs.settings import EngineSettings, ModelSettings
from mlx_fill.configs.sources import add_flags, gather
from mlx_fill.server.api.chat.request import ChatRequest
from mlx_fill.server.cli.timing.runs import Run, Turn, read_runs
from mlx_fill.server.engine.model.blas import load_openblas
from mlx_fill.server.engine.training.questions import BuiltInPrompts
from mlx_fill.server.prompt.builder import PromptBuilder
from mlx_fill.server.values.conversation import RequestError

if TYPE_CHECKING:
    from mlx_fill.fill.vocabulary import Vocabulary
    from mlx_fill.server.engine.training.session import PromptSource, TrainingProgress

_MEMORY_BYTES = 8 * 10**9  # Beside the weights, at most.
_HELD_OUT_SHARE = 0.1
_WORD = re.compile(rb" [A-Za-z][a-z]{4,}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ModelSettings)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the head")
    parser.add_argument(
        "--minutes", type=float, default=30, metavar="N", help="how long to train (default: 30)"
    )
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="recorded conversations, one chat request a line (default: built-in prompts)",
    )


def run(args: argparse.Namespace) -> None:
    settings = gather(ModelSettings, args)
    if not settings.model:
        raise UserError("Name the model to train a head for: a Hugging Face id or a folder.")
    if not 0 < args.minutes < math.inf:
        raise UserError("--minutes: give a number above 0.")
    runs = read_runs(args.prompts) if args.prompts else ()
    load_openblas()
    from mlx_fill.server.engine.model.loading import claim_memory, load_module
    from mlx_fill.server.engine.training.session import Session, Task
    from mlx_fill.server.models.card import ModelCard
    from mlx_fill.server.models.hub import locate

    out = args.out.expanduser()
    _prepare(out)
    folder = locate(settings.model, weights=True, code=settings.trust_remote_code)
    card = ModelCard.read(settings.model, folder, settings)
    vocabulary = card.vocabulary()
    # Long prompts are shortened afterwards, so none is too long.
    builder = PromptBuilder(card.template, vocabulary, sys.maxsize)
    prompts, held_out = _recorded(args.prompts, runs, builder) if runs else _built_in(vocabulary, builder)
    module = load_module(folder, settings.trust_remote_code)
    memory = min(claim_memory(EngineSettings()).budget_bytes, _MEMORY_BYTES)
    task = Task(settings.model, vocabulary.eos, prompts, held_out, out, 60 * args.minutes, memory)
    layout = "{percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
    interval = 0.5 if sys.stderr.isatty() else 30
    with (
        tqdm(total=task.seconds, bar_format=layout, mininterval=interval, miniters=0) as bar,
        _stop() as stop,
    ):

        def report(progress: "TrainingProgress") -> bool:
            doing = "learning" if progress.learning else "writing"
            bar.set_postfix_str(f"{doing}; {progress.tokens:,} tokens; {_rates(progress)}", refresh=False)
            bar.update(min(progress.seconds, task.seconds) - bar.n)
            return not stop.is_set()

        result = Session(module, task, report).run()
    print(f"Saved a head in {out}, from {result.tokens:,} tokens of replies; {_rates(result)}.")


def _rates(progress: "TrainingProgress") -> str:
    rates = ", ".join(f"{share:.0%}" for share in progress.acceptance)
    return f"held-out acceptance by depth: {rates or 'not measured'}"


def _prepare(out: Path) -> None:
    """A head's files have the names of a model's, so only an earlier head may be replaced."""
    from mlx_fill.server.engine.heads.distilled import MODEL_TYPE

    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {out}: {error.strerror}.") from None
    config = out / "config.json"
    if (
        read_json(config).get("model_type") != MODEL_TYPE
        if config.exists()
        else any(out.glob("*.safetensors"))
    ):
        raise UserError(
            f"--out: {out} holds a model or other files that a head would replace. Name a new folder."
        )
    if not os.access(out, os.W_OK):
        raise UserError(f"Cannot write in the folder {out}.")


@contextmanager
def _stop() -> Iterator[Event]:
    """The first Ctrl-C sets the event, so that the head is saved whole. A second one ends the process."""
    stop = Event()

    def ask(*_: object) -> None:
        stop.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    before = signal.signal(signal.SIGINT, ask)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, before)


def _built_in(vocabulary: "Vocabulary", builder: PromptBuilder) -> tuple["PromptSource", "PromptSource"]:
    """For training, and held out. One source serves both, since it asks nothing twice."""
    words = [piece[1:].decode() for piece in vocabulary.pieces if _WORD.fullmatch(piece)]
    source = BuiltInPrompts(words, Random(0))

    def draw(count: int) -> list[list[int]]:
        return [builder.build(conversation).ids for conversation in source.draw(count)]

    return draw, draw


def _recorded(
    path: Path, runs: Sequence[Run], builder: PromptBuilder
) -> tuple["PromptSource", "PromptSource"]:
    """For training, and held out: whole conversations if there are several, and else turns."""
    chance = Random(0)

    def prompt(turn: Turn) -> list[int]:
        try:
            return builder.build(ChatRequest.model_validate(turn.request).conversation()).ids
        except ValidationError as error:
            field, rule = complaint(error)
            raise UserError(f"{path}, {turn.place}: {field}: {rule}") from None
        except RequestError as error:
            raise UserError(f"{path}, {turn.place}: {error}") from None

    def drawing(groups: Sequence[Sequence[Turn]]) -> "PromptSource":
        turns = [turn for group in groups for turn in group]
        return lambda count: [prompt(turn) for turn in chance.sample(turns, min(count, len(turns)))]

    groups = [list(run.turns()) for run in runs if len(run)]
    for group in groups:  # The last turn has all of a conversation's messages: a fault shows now, not later.
        prompt(group[-1])
    if len(groups) == 1:
        groups = [[turn] for turn in groups[0]]
    if len(groups) == 1:
        raise UserError(f"{path} has one reply. Training needs more, since some are held out.")
    chance.shuffle(groups)
    held = math.ceil(_HELD_OUT_SHARE * len(groups))
    return drawing(groups[held:]), drawing(groups[:held])
