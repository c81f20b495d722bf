import json

import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.server.engine.cluster.launch import launcher_command

HOSTS = [{"ssh": "127.0.0.1", "ips": ["127.0.0.1"]}] * 2


def command_for(folder, content, flag=None):
    (folder / "hosts.json").write_text(json.dumps(content))
    return launcher_command(Settings(hosts=str(folder / "hosts.json"), hosts_backend=flag))


@pytest.mark.parametrize(
    ("own", "flag", "for_launcher", "for_ranks"),
    [
        ("jaccl", None, "jaccl", "jaccl"),
        ("jaccl-ring", None, "jaccl-ring", "jaccl"),
        ("jaccl-ring", "jaccl", "jaccl-ring", "jaccl"),
        ("jaccl", "ring", "ring", "ring"),
        ("", None, "ring", "ring"),
        (None, None, "ring", "ring"),
        (None, "jaccl-ring", "jaccl-ring", "jaccl"),
    ],
)
def test_hostfile_keeps_its_backend_unless_the_flag_names_another(
    tmp_path, own, flag, for_launcher, for_ranks
):
    command = command_for(tmp_path, HOSTS if own is None else {"backend": own, "hosts": HOSTS}, flag)
    assert (command[command.index("--backend") + 1], command[-1]) == (for_launcher, for_ranks)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"backend": "mpi", "hosts": HOSTS}, "the backend 'mpi'"),
        ({}, "not an MLX hostfile"),
        (3, "not an MLX"),
    ],
)
def test_hostfile_that_cannot_be_used_gets_one_line(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        command_for(tmp_path, content)


@pytest.mark.parametrize("backend", ["jaccl", "jaccl-ring"])
def test_jaccl_needs_a_hostfile(backend):
    with pytest.raises(UserError, match="RDMA"):
        launcher_command(Settings(hosts="127.0.0.1,127.0.0.1", hosts_backend=backend))
