"""What parsing costs for each token, and how that grows with an argument's length.

From the project's root: python -m benchmarks.parsing
"""

import platform
import time

from mlx_fill.parsers import Parser
from tests.parsers.support import FORMATS, TOOLS, written

TOKEN_CHARACTERS = 4
CODE = 'def depth(port):\n    return tables["tide"][port] if 0 < len(port) else None  # in metres\n'
PROSE = "The ebb begins at noon, so we should leave well before it.\n"


def seconds(name: str, text: str) -> float:
    """CPU time to feed a text by tokens and read the position after each, as the engine does."""
    tokens = [text[start : start + TOKEN_CHARACTERS] for start in range(0, len(text), TOKEN_CHARACTERS)]
    began = time.process_time()
    parser = Parser(FORMATS[name], TOOLS)
    for token in tokens:
        parser.feed(token)
        _ = parser.position
    parser.finish()
    elapsed = time.process_time() - began
    assert parser.position.calls == 1
    return elapsed


def microseconds_a_token(name: str, text: str) -> float:
    return min(seconds(name, text) for _ in range(9)) / len(text) * TOKEN_CHARACTERS * 1e6


def main() -> None:
    print(f"{platform.platform()}, Python {platform.python_version()}, {TOKEN_CHARACTERS} characters a token")
    print(f"{'µs a token':24}{'short call':>12}{'agent turn':>12}")
    edit = ("save", {"path": "depth.py", "text": CODE * 20})
    for name in FORMATS:
        short = written(name, ("tide", {"port": "Cork", "days": 2}))
        turn = written(name, edit, reasoning=PROSE * 10, content=PROSE * 2)
        print(f"{name:24}{microseconds_a_token(name, short):12.1f}{microseconds_a_token(name, turn):12.1f}")
    print(f"\n{'seconds':24}{'1 MB':>12}{'10 MB':>12}{'ratio':>12}")
    for name in ("hermes", "qwen_xml", "gemma4"):
        texts = (written(name, ("save", {"text": CODE * (size // len(CODE))})) for size in (10**6, 10**7))
        small, large = (seconds(name, text) for text in texts)
        print(f"{name:24}{small:12.2f}{large:12.2f}{large / small:12.1f}")


if __name__ == "__main__":
    main()
