"""`--hosts`: starts one rank on each machine, through `mlx.launch`."""

import json
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_text
from mlx_fill.configs.lineup import lineup
from mlx_fill.configs.settings import HostsBackend, Settings

STOP = "stop"
_LAUNCHER = "from mlx._distributed_utils.launch import main; main()"  # What the `mlx.launch` script runs.


def launch(settings: Settings) -> None:
    """Returns after a signal. Raises `UserError` if the ranks end by themselves."""
    first, *others = lineup(settings, "")
    if others:
        raise UserError("--hosts serves one model. Start another server for the others.")
    for name in ("cache_dir", "adapter_path", "idle_seconds", "total_memory_gb"):
        if getattr(first.settings, name):
            raise UserError(f"--{name.replace('_', '-')} cannot be used with --hosts.")
    command = launcher_command(settings)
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


@dataclass(frozen=True, slots=True)
class _Machines:
    arguments: list[str]  # The launcher's.
    leader: str  # The address of rank 0.
    backend: str


def launcher_command(settings: Settings) -> list[str]:
    hosts, backend = settings.hosts or "", settings.hosts_backend
    machines = _from_hostfile(hosts, backend) if hosts.endswith(".json") else _from_names(hosts, backend)
    launcher = [sys.executable, "-c", _LAUNCHER, "--backend", machines.backend, *machines.arguments]
    # Only the launcher knows jaccl-ring. To a rank it is jaccl, with a variable that the launcher sets.
    rank = [
        sys.executable,
        "-m",
        "mlx_fill.server.cli.rank",
        machines.leader,
        machines.backend.removesuffix("-ring"),
    ]
    return [*launcher, "--", *rank]


def _from_hostfile(path: str, chosen: HostsBackend | None) -> _Machines:
    try:
        content = json.loads(read_text(Path(path)))
        hostfile = content if isinstance(content, dict) else {"hosts": content}
        leader = hostfile["hosts"][0]["ips"][0]
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is not an MLX hostfile whose first host has an IP: {error!r}") from None
    own = hostfile.get("backend")
    # Machines that are cabled as a ring cannot run JACCL in any other way.
    backend = "jaccl-ring" if (chosen, own) == ("jaccl", "jaccl-ring") else chosen or own or "ring"
    if backend not in (known := get_args(HostsBackend)):
        raise UserError(f"{path} has the backend {backend!r}. Choose with --hosts-backend {'|'.join(known)}.")
    return _Machines(["--hostfile", path], leader, backend)


def _from_names(hosts: str, chosen: HostsBackend | None) -> _Machines:
    if chosen not in (None, "ring"):
        raise UserError("JACCL needs RDMA devices: give --hosts a hostfile from mlx.distributed_config.")
    names = [name.strip() for name in hosts.split(",") if name.strip()]
    if len(names) < 2:
        raise UserError("--hosts needs at least two machines, as in H1,H2.")
    try:
        addresses = [socket.gethostbyname(name) for name in names]
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot resolve every name in --hosts {hosts}: {error}") from None
    return _Machines(["--hosts", ",".join(addresses)], addresses[0], "ring")
