"""Runs real agents on a read-then-edit task against a scripted model, with only loopback to talk to.

    npm install --prefix DIR @openai/codex opencode-ai @anthropic-ai/claude-code
    npm install --prefix DIR ai @ai-sdk/openai-compatible zod
    uv run python -m benchmarks.agent_clis DIR

Needs Linux, for `unshare` and `ip`. The agents get their settings from `mlx-fill connect`.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from tests.server.api.support import call
from tests.support.cards import make_card, small_tokenizer
from tests.support.serving import scripted_server

TASK = "Read notes.txt, then change its colour to blue."
BEFORE, AFTER = "colour = vermilion\n", "colour = blue\n"
CONTEXT_TOKENS = 131_072
QUIET_CODEX = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
"""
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


def connect(client: str, url: str) -> str:
    command = [Path(sys.executable).with_name("mlx-fill"), "connect", client, "--url", url]
    return subprocess.check_output([*command, "--context-tokens", str(CONTEXT_TOKENS)], text=True)


class Codex:
    package = "@openai/codex"
    read = call("exec_command", cmd="cat notes.txt")
    edit = call("exec_command", cmd="sed -i s/vermilion/blue/ notes.txt")

    def command(self, modules: Path, home: Path, url: str) -> list[str | Path]:
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(QUIET_CODEX + connect("codex", url))
        return [modules / ".bin/codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK]


class OpenCode:
    package = "opencode-ai"
    read = call("read", filePath="notes.txt")
    edit = call("edit", filePath="notes.txt", oldString="vermilion", newString="blue")

    def command(self, modules: Path, home: Path, url: str) -> list[str | Path]:
        (home / "project/opencode.json").write_text(connect("opencode", url))
        return [modules / ".bin/opencode", "run", TASK]


class ClaudeCode:
    package = "@anthropic-ai/claude-code"
    read = call("Read", file_path="notes.txt")
    edit = call("Edit", file_path="notes.txt", old_string="vermilion", new_string="blue")

    def command(self, modules: Path, home: Path, url: str) -> list[str | Path]:
        shell = ["sh", "-c", connect("claude-code", url) + 'exec "$@"', "sh"]
        return [*shell, modules / ".bin/claude", "--print", TASK, "--permission-mode", "acceptEdits"]


class AiSdk:
    package = "@ai-sdk/openai-compatible"
    read = call("read", path="notes.txt")
    edit = call("edit", path="notes.txt", old="vermilion", replacement="blue")

    def command(self, modules: Path, home: Path, url: str) -> list[str | Path]:
        (home / "node_modules").symlink_to(modules)
        return ["node", shutil.copy(Path(__file__).with_name("ai_sdk_agent.mjs"), home), url, TASK]


def check(agent: Codex | OpenCode | ClaudeCode | AiSdk, modules: Path) -> bool:
    def script(prompt: str) -> str:
        if "<tools>" not in prompt:
            return "A title"
        if "<tool_response>" not in prompt.partition(TASK)[2]:
            return agent.read
        has_only_read = prompt.partition(TASK)[2].count("<tool_response>") == 1
        return agent.edit if has_only_read and BEFORE.strip() in prompt else "The colour is now blue."

    with (
        tempfile.TemporaryDirectory() as folder,
        scripted_server(script, make_card(context=CONTEXT_TOKENS)) as served,
    ):
        home = Path(folder)
        notes = home / "project/notes.txt"
        notes.parent.mkdir()
        notes.write_text(BEFORE)
        run = subprocess.run(
            agent.command(modules, home, served.url),
            cwd=notes.parent,
            env={"PATH": os.environ["PATH"], "HOME": folder, **QUIET},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )
        edited = notes.read_text() == AFTER
        requests = httpx.get(served.url.removesuffix("v1") + "status", trust_env=False).json()["recent"][::-1]
    shares = [request["cached_share"] or 0 for request in requests]
    # The last two turns follow the read and the edit.
    reused = len(shares) >= 3 and min(shares[-2:]) > 0.5
    passed = run.returncode == 0 and edited and reused and "The colour is now blue." in run.stdout
    version = json.loads((modules / agent.package / "package.json").read_text())["version"]
    turns = ", ".join(
        f"{r['prompt_tokens']} ({share:.0%})" for r, share in zip(requests, shares, strict=True)
    )
    print(f"{'passed' if passed else 'FAILED'}  {agent.package} {version}; prompt tokens (cached): {turns}")
    if not passed:
        print(run.stdout, run.stderr, sep="\n")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="where npm installed the agents")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        small_tokenizer()  # Its download needs the network.
        command = ["unshare", "--map-root-user", "--net", *sys.orig_argv, "--isolated"]
        os.execvpe("unshare", command, os.environ | {"HF_HUB_OFFLINE": "1"})
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The network namespace has more than loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    results = [
        check(agent, args.folder.resolve() / "node_modules")
        for agent in (Codex(), OpenCode(), ClaudeCode(), AiSdk())
    ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
