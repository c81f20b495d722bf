"""`--hosts`: starts one rank on each machine, through `mlx.launch`."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_text
from mlx_fill.configs.settings import Settings

STOP = "stop"
_LAUNCHER = "from mlx._distributed_utils.launch import main; main()"  # What the `mlx.launch` script runs.


def launch(settings: Settings) -> None:
    """Returns after a signal. Raises `UserError` if the ranks end by themselves."""
    if settings.cache_dir:
        raise UserError("--cache-dir cannot be used with --hosts.")
    hosts, leader = _machines(settings)
    command = [sys.executable, "-c", _LAUNCHER, "--backend", settings.hosts_backend, *hosts]
    command += ["--", sys.executable, "-m", "mlx_fill.server.rank", leader]
    # In a session of its own, Ctrl-C does not end the launcher before rank 0 has drained.
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as launcher:
        stopping = False

        def tell(line: str) -> None:
            print(line, file=launcher.stdin, flush=True)

        def stop(*_: object) -> None:
            nonlocal stopping
            stopping = True
            tell(STOP)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, stop)
        # The settings go by standard input, since anyone on a machine can read a command line.
        values = settings.model_dump(mode="json", exclude_unset=True)
        if settings.api_key:
            values["api_key"] = settings.api_key.get_secret_value()
        for item in values.items():
            tell(json.dumps(item))
        tell("")
        launcher.wait()
    if not stopping:  # The launcher's own status is 0 whatever became of the ranks.
        raise UserError("A rank has stopped, and the others with it; the log above says why.")


def _machines(settings: Settings) -> tuple[list[str], str]:
    """The launcher's arguments, and the address of rank 0."""
    hosts = settings.hosts or ""
    if hosts.endswith(".json"):
        try:
            listed = json.loads(read_text(Path(hosts)))
            first = (listed["hosts"] if isinstance(listed, dict) else listed)[0]
            return ["--hostfile", hosts], first["ips"][0]
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{hosts} is not an MLX hostfile whose first host has an IP: {error!r}") from None
    if settings.hosts_backend == "jaccl":
        raise UserError("JACCL needs RDMA devices: give --hosts a hostfile from mlx.distributed_config.")
    names = [name.strip() for name in hosts.split(",") if name.strip()]
    if len(names) < 2:
        raise UserError("--hosts needs at least two machines, as in H1,H2.")
    try:
        addresses = [socket.gethostbyname(name) for name in names]
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot resolve every name in --hosts {hosts}: {error}") from None
    return ["--hosts", ",".join(addresses)], addresses[0]
