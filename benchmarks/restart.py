"""A 4,000-token prompt's first token, before and after a restart: `python -m benchmarks.restart`."""

import tempfile
from random import Random

from benchmarks import servers
from mlx_fill.server.cli.timing import prompts, report
from mlx_fill.server.cli.timing.client import Client, Server

if __name__ == "__main__":
    chance = Random(0)
    notes = " ".join(prompts.errand(chance) for _ in range(460))
    body = {"messages": [prompts.user(f"{notes}\n\nWhich city came last?")], "max_tokens": 1}
    print(report.hardware())
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cold", "after a restart"):
            with servers.running(servers.ours("", "--cache-dir", folder)) as url:
                answer = Client(Server(name, url, "any")).ask(body)
            print(f"{name}: {answer.seconds:.2f} s for {answer.usage['prompt_tokens']} tokens")
