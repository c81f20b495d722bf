"""Built-in prompts: forms from `questions.toml`, filled in at random."""

import re
import tomllib
from collections.abc import Sequence
from importlib.resources import files
from random import Random

from mlx_fill.server.values.conversation import DEFAULT_EFFORT, Conversation, Message


class BuiltInPrompts:
    def __init__(self, words: Sequence[str], chance: Random) -> None:
        """`words` come from the model's vocabulary, and lead it to subjects that no list would cover."""
        source = tomllib.loads(files(__package__).joinpath("questions.toml").read_text(encoding="utf-8"))
        self._chance = chance
        self._systems: list[str] = source["systems"]
        self._forms: list[str] = [form for forms in source["forms"].values() for form in forms]
        self._lists: dict[str, Sequence[str]] = {
            name: re.split(r",\s+", items) for name, items in source["lists"].items()
        }
        self._lists["word"] = words or self._lists["topic"]
        self._lists["number"] = [str(number) for number in range(2, 100)]
        self._asked: set[str] = set()

    def draw(self, count: int) -> list[Conversation]:
        """They share their opening, which the model then reads only once. No question is asked twice."""
        system, effort = self._chance.choice(self._systems), self._chance.choice(["none", DEFAULT_EFFORT])
        opening = (Message("system", system),) if system else ()
        return [
            Conversation((*opening, Message("user", self._question())), effort=effort) for _ in range(count)
        ]

    def _question(self) -> str:
        choice = self._chance.choice
        while True:
            question = re.sub(r"\{(\w+)\}", lambda field: choice(self._lists[field[1]]), choice(self._forms))
            if question not in self._asked:
                self._asked.add(question)
                return question
