"""Runs real agents on a read-then-edit task against a scripted model, with only loopback to talk to.

    npm install --prefix DIR @openai/codex opencode-ai @anthropic-ai/claude-code @continuedev/cli
    npm install --prefix DIR ai @ai-sdk/openai @ai-sdk/openai-compatible zod
    uv run python -m benchmarks.agent_clis DIR [--only AGENT ...]

Needs Linux, for `unshare` and `ip`. The agents get their settings from `mlx-fill connect`.
"""

import argparse
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import httpx

from benchmarks.agents import AFTER, AGENTS, BEFORE, TASK, Place, Step
from tests.support.cards import make_card, small_tokenizer
from tests.support.serving import OPENER, scripted_server

ANSWER = "The colour is now blue."
CONTEXT_TOKENS = 131_072
QUIET = {
    "DO_NOT_TRACK": "1",
    "DISABLE_AUTOUPDATER": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_SHARE": "1",
    "npm_config_offline": "true",
}


def picture() -> bytes:
    """A grey PNG of 64 by 64 pixels."""
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", 64, 64, 8, 0, 0, 0, 0),
        b"IDAT" + zlib.compress((b"\0" + b"\x80" * 64) * 64),
        b"IEND",
    )
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


class Script:
    """Takes the steps in order, and then answers. It keeps each turn's prompt."""

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self._replies = [*(step.reply for step in steps), ANSWER]
        self.prompts: dict[int, str] = {}

    def __call__(self, prompt: str) -> str:
        if "<tools>" not in prompt:
            return "A title"
        turn = prompt.partition(TASK)[2].count(OPENER) - 1
        self.prompts[turn] = prompt
        return self._replies[min(turn, len(self._replies) - 1)]

    def result_of(self, turn: int) -> str:
        """What the agent added to the prompt after that turn's call."""
        return (
            self.prompts.get(turn + 1, "")
            .removesuffix(OPENER)
            .rpartition(OPENER)[2]
            .partition("<|im_end|>")[2]
        )


def check(name: str, modules: Path) -> bool:
    agent = AGENTS[name]
    script = Script(agent.steps)
    with (
        tempfile.TemporaryDirectory() as folder,
        scripted_server(script, make_card(context=CONTEXT_TOKENS)) as served,
    ):
        notes = Path(folder, "project/notes.txt")
        notes.parent.mkdir()
        notes.write_text(BEFORE)
        notes.with_name("picture.png").write_bytes(picture())
        run = subprocess.run(
            agent.command(Place(modules, Path(folder), served.url)),
            cwd=notes.parent,
            env={"PATH": os.environ["PATH"], "HOME": folder, **QUIET},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )
        edited = notes.read_text() == AFTER
        requests = httpx.get(served.url.removesuffix("v1") + "status", trust_env=False).json()["recent"][::-1]
    faults = [] if run.returncode == 0 and edited and ANSWER in run.stdout else ["The task is not done."]
    # A request for a title may come first.
    first, *later = requests[-len(script.prompts) :] or [{"prompt_tokens": 0}]
    figures = [f"first prompt {first['prompt_tokens']} tokens"]
    for turn, (step, request) in enumerate(zip(agent.steps, later, strict=False)):
        share, result = request["cached_share"] or 0, script.result_of(turn)
        figures.append(f"after {step.name} {request['prompt_tokens']} ({share:.1%} cached)")
        if share < step.least_cached:
            faults.append(f"After {step.name}, under {step.least_cached:.0%} is cached.")
        if step.shows not in result:
            faults.append(f"After {step.name}, {step.shows!r} is not in {result!r}.")
    if len(later) != len(agent.steps):
        faults.append(f"{len(later)} requests followed the first, for {len(agent.steps)} steps.")
    version = json.loads((modules / agent.package / "package.json").read_text())["version"]
    print(f"{'FAILED' if faults else 'passed'}  {name} {version}: {', '.join(figures)}", flush=True)
    if faults:
        print(*faults, run.stdout, run.stderr, sep="\n")
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="where npm installed the agents")
    parser.add_argument("--only", nargs="+", choices=AGENTS, default=AGENTS, help="the agents to run")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        small_tokenizer()  # Its download needs the network.
        command = ["unshare", "--map-root-user", "--net", *sys.orig_argv, "--isolated"]
        os.execvpe("unshare", command, os.environ | {"HF_HUB_OFFLINE": "1"})
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The network namespace has more than loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    results = [check(name, args.folder.resolve() / "node_modules") for name in args.only]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
