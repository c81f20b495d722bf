"""Runs `mlx-fill bench` on servers that it starts. Other options go to `bench`.

python -m benchmarks.compare                          # against mlx_lm.server
python -m benchmarks.compare --serve='--fill strict' --serve=peer
"""

import argparse
import shlex
from contextlib import ExitStack

from benchmarks import bfcl, servers
from mlx_fill.server.cli import main as mlx_fill


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--weights", metavar="MODEL", help="default: the one that `mlx-fill serve` picks")
    parser.add_argument(
        "--serve", action="append", metavar="FLAGS", help="a server: `peer`, or flags for mlx-fill"
    )
    parser.add_argument("--bfcl", action="store_true", help="run benchmarks.bfcl in place of `bench`")
    args, rest = parser.parse_known_args()
    with ExitStack() as stack:
        folder = stack.enter_context(servers.shared_weights(args.weights))
        urls = []
        for flags in args.serve or ["", "peer"]:
            command = servers.peer(folder) if flags == "peer" else servers.ours(folder, *shlex.split(flags))
            name = "mlx_lm.server" if flags == "peer" else f"mlx-fill {flags}".strip()
            urls.append(f"{name}={stack.enter_context(servers.running(command))}")
        if args.bfcl:
            bfcl.main([*urls, *rest])
        else:
            mlx_fill(["bench", *urls, *rest])


if __name__ == "__main__":
    main()
