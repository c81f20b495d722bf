"""Draws requests at random, so that a server has seen none of them before."""

import ast
import sysconfig
import textwrap
from collections.abc import Callable
from functools import cache
from pathlib import Path
from random import Random

from mlx_fill.configs.errors import UserError
from mlx_fill.server.cli.timing.client import Json

SYSTEM = {"role": "system", "content": "You are a helpful assistant."}

_CITIES = (
    "Lisbon, Nairobi, Oslo, Hanoi, Quito, Perth, Dublin, Seville, Kyoto, Tunis, Denver, San Diego, Cape Town"
)
_NOUNS = "invoice parser router session billing upload search report ledger schedule account metrics gateway"
_FOLDERS = "src lib app tests docs config"
_TOPICS = (
    "tides, glaciers, sourdough, railways, honeybees, lighthouses, volcanoes, libraries, comets, windmills"
)
_ANGLES = (
    "a short essay about",
    "a letter to a friend about",
    "an explanation for a child of",
    "a brief history of",
)
_MODULES = "argparse calendar configparser difflib gettext ipaddress pprint shlex shutil tarfile zipfile"
_NEW_NAMES = ("source", "target", "subject", "given", "entry", "thing")


class Deck:
    """Draws at random, but nothing twice. The same seed gives the same draws."""

    def __init__(self, seed: int) -> None:
        self.chance = Random(seed)
        self._drawn: set[str] = set()

    def fresh(self, draw: Callable[[Random], str]) -> str:
        for _ in range(1000):
            if (text := draw(self.chance)) not in self._drawn:
                self._drawn.add(text)
                return text
        raise UserError("The benchmark has run out of new requests: use fewer rounds.")


def function(name: str, description: str, **types: str) -> Json:
    """An OpenAI tool with an open schema, as most frameworks send them."""
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = (
    function("get_weather", "Get the current weather in a city.", city="string"),
    function("read_file", "Read a file from disk.", path="string"),
    function("search_code", "Search the code base for a pattern.", pattern="string"),
    function("set_timer", "Start a countdown timer.", minutes="integer"),
)


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def errand(chance: Random) -> str:
    """Something that one of `TOOLS` does, in words that even a small model answers with a call."""
    city, (noun, other) = chance.choice(_CITIES.split(", ")), chance.sample(_NOUNS.split(), 2)
    path = f"{chance.choice(_FOLDERS.split())}/{noun}.{chance.choice(['py', 'md', 'json'])}"
    minutes = chance.randrange(2, 90)
    return chance.choice(
        [
            f"Get the current weather in {city}.",
            f"Get the weather for {city}.",
            f"Read the file {path}.",
            f"Read {path} from disk.",
            f"Search the code for {noun}_{other}.",
            f'Search the code base for "{noun} {other}".',
            f"Set a timer for {minutes} minutes.",
            f"Start a {minutes} minute timer, please.",
        ]
    )


def call(deck: Deck) -> Json:
    return {"messages": [SYSTEM, user(deck.fresh(errand))], "tools": TOOLS, "max_tokens": 80}


def edit(deck: Deck) -> Json:
    """Rename a parameter of a function from Python's own library."""
    source = deck.fresh(lambda chance: chance.choice(list(_functions())))
    old, new = _functions()[source], deck.chance.choice(_NEW_NAMES)
    task = f"Rename the parameter `{old}` to `{new}` in this function."
    text = f"{task} Reply with only the full function.\n\n```python\n{source}\n```"
    return {"messages": [SYSTEM, user(text)], "max_tokens": len(source) // 2}


def prose(deck: Deck) -> Json:
    subject = deck.fresh(lambda chance: " in ".join(chance.choice(s.split(", ")) for s in (_TOPICS, _CITIES)))
    return {"messages": [SYSTEM, user(f"Write {deck.chance.choice(_ANGLES)} {subject}.")], "max_tokens": 96}


def typed_answer(deck: Deck) -> Json:
    number = deck.fresh(lambda chance: str(chance.randrange(100, 1000)))
    city, noun = deck.chance.choice(_CITIES.split(", ")), deck.chance.choice(_NOUNS.split())
    text = f"Ticket {number}: the {noun} service in {city} is down. It is urgent."
    fields = {"ticket_number": "integer", "service_name": "string", "city": "string", "is_urgent": "boolean"}
    schema = function("", "", **fields)["function"]["parameters"] | {"additionalProperties": False}
    answer = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": schema, "strict": True}}
    return {"messages": [SYSTEM, user(text)], "response_format": answer, "max_tokens": 80}


@cache
def _functions() -> dict[str, str]:
    """Each one's source, and its first parameter."""
    found = {}
    for module in _MODULES.split():
        for path in Path(sysconfig.get_path("stdlib")).glob(f"{module}.py"):
            text = path.read_text(encoding="utf-8")
            lines = text.splitlines()
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.FunctionDef):
                    source = textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno]))
                    parameters = [arg.arg for arg in node.args.args if arg.arg not in ("self", "cls")]
                    if parameters and 500 <= len(source) <= 900:
                        found[source] = parameters[0]
    return found
