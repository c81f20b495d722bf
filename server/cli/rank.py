"""What `mlx.launch` runs on each machine. Its arguments are the address of rank 0 and MLX's backend."""

import json
import os
import signal
import sys
import threading
import traceback

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.lineup import lineup
from mlx_fill.configs.settings import Settings
from mlx_fill.server.cli.serve import serve_here
from mlx_fill.server.engine.cluster.launch import STOP
from mlx_fill.server.engine.model.blas import load_openblas


def run(address: str, backend: str) -> None:
    settings = Settings.model_validate(dict(map(json.loads, iter(lambda: sys.stdin.readline().strip(), ""))))
    load_openblas()
    import mlx.core as mx

    from mlx_fill.server.engine.cluster import ranks
    from mlx_fill.server.engine.model import loading
    from mlx_fill.server.models.hub import locate
    from mlx_fill.server.models.startup import default_model

    if mx.distributed.init(strict=True, backend=backend).rank() == 0:
        threading.Thread(target=_relay_stops, daemon=True).start()
        serve_here(settings, leader := ranks.Leader(address))
        leader.say_goodbye()
        return
    [offer] = lineup(settings, default_model())
    settings = offer.settings
    follower, code = ranks.Follower(address), settings.trust_remote_code
    folder = locate(offer.source, weights=True, code=code)
    model = ranks.ShardedModel(loading.load_module(folder, code, sharded=True), settings.kv_bits)
    loading.claim_memory(settings)
    follower.follow(model)


def _relay_stops() -> None:
    for line in sys.stdin:
        if line.strip() == STOP:
            os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    status = 1
    try:
        run(sys.argv[1], sys.argv[2])
        status = 0
    except UserError as error:
        print(f"mlx-fill: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    # A clean exit would wait for MLX's threads, which may be in a collective with a dead rank.
    os._exit(status)


if __name__ == "__main__":
    main()
