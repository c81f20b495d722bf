"""The real command, in a process of its own."""

import re
import subprocess
import sys
from contextlib import contextmanager

COMMAND = [sys.executable, "-c", "from mlx_fill.server.cli import main; main()"]


def run(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )


@contextmanager
def served(*arguments):
    """Gives the process and its base URL."""
    with subprocess.Popen(
        [*COMMAND, "serve", "--port", "0", *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.terminate()
