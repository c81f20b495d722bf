"""Times the commands that load no weights, on small and large inputs, each from the start of its process."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from tests.server.api.support import CITY, call
from tests.support.cards import SMALL_MODEL, TESTS
from tests.support.process import run


def seconds(*arguments: object, text: str = "") -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        run(*arguments, input=text, check=True)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> None:
    small, large = call("t0", city="Cork"), call("t0", city="word " * 200_000)
    with tempfile.TemporaryDirectory() as folder:
        one, many = (Path(folder, f"{count}.json") for count in (1, 200))
        for path in (one, many):
            tools = [{"function": {"name": f"t{n}", "parameters": CITY}} for n in range(int(path.stem))]
            path.write_text(json.dumps(tools))
        hermes = ("parse", "--format", "hermes", "--tools")
        template = ("parse", "--chat-template", TESTS / "parsers/templates/hermes.jinja", "--tools")
        rows = {
            "--help": seconds("--help"),
            "serve --help": seconds("serve", "--help"),
            "connect codex": seconds("connect", "codex", "--context-tokens", "32768"),
            "parse --format": seconds(*hermes, one, text=small),
            "parse --format, 200 tools and a 1 MB argument": seconds(*hermes, many, text=large),
            "the same, with --chunk 4": seconds(*hermes, many, "--chunk", 4, text=large),
            "parse --chat-template": seconds(*template, one, text=small),
            "inspect": seconds("inspect", SMALL_MODEL, "--tools", one),
            "inspect, 200 tools": seconds("inspect", SMALL_MODEL, "--tools", many),
        }
    for name, taken in rows.items():
        print(f"{name}: {taken:.2f} s")


if __name__ == "__main__":
    main()
