"""Searches for text on which a parser raises, hangs, writes bad JSON or depends on the split.

From the project's root:
uv run --with atheris python -m benchmarks.fuzz_parsers -max_total_time=90 -timeout=10
"""

import sys

import atheris

with atheris.instrument_imports(include=["mlx_fill.parsers"]):
    from tests.parsers.properties import check, fragments
    from tests.parsers.support import FORMATS

CASES = [(format, fragments(format)) for format in FORMATS.values()]


def try_input(data: bytes) -> None:
    """Two bytes pick the format and the options. Each further one is a character or a piece of markup."""
    if len(data) > 2:
        format, pieces = CASES[data[0] % len(CASES)]
        text = "".join(chr(byte) if byte < 128 else pieces[(byte - 128) % len(pieces)] for byte in data[2:])
        check(format, text, seed=data[1])


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-max_len=48"], try_input)
    atheris.Fuzz()
