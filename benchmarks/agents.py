"""The agents of `agent_clis.py`: how each is started, and what the scripted model has it do."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.server.api.support import call

TASK = "Read notes.txt, then change its colour to blue."
BEFORE, AFTER = "colour = vermilion\n", "colour = blue\n"
QUIET_CODEX = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
"""

Command = list[str | Path]


@dataclass(frozen=True)
class Place:
    modules: Path
    home: Path  # The agent runs in its folder `project`.
    url: str

    def settings(self, client: str) -> str:
        command = [Path(sys.executable).with_name("mlx-fill"), "connect", client, "--url", self.url]
        return subprocess.check_output(command, text=True)


@dataclass(frozen=True)
class Step:
    """One turn of the model's, and what must hold of the prompt that follows it."""

    name: str
    reply: str
    shows: str = ""  # Text that the prompt must have gained.
    least_cached: float = 0.5


@dataclass(frozen=True)
class Agent:
    package: str
    command: Callable[[Place], Command]
    steps: tuple[Step, ...]


def codex(place: Place) -> Command:
    (place.home / ".codex").mkdir()
    (place.home / ".codex/config.toml").write_text(QUIET_CODEX + place.settings("codex"))
    return [
        place.modules / ".bin/codex",
        "exec",
        "--skip-git-repo-check",
        "--sandbox",
        "workspace-write",
        TASK,
    ]


def opencode(place: Place) -> Command:
    (place.home / "project/opencode.json").write_text(place.settings("opencode"))
    return [place.modules / ".bin/opencode", "run", TASK]


def claude_code(place: Place) -> Command:
    shell = ["sh", "-c", place.settings("claude-code") + 'exec "$@"', "sh"]
    return [*shell, place.modules / ".bin/claude", "--print", TASK, "--permission-mode", "acceptEdits"]


def continue_cli(place: Place) -> Command:
    (config := place.home / "config.yaml").write_text(place.settings("continue"))
    return [place.modules / ".bin/cn", "--config", config, "--auto", "--print", TASK]


def ai_sdk(package: str) -> Agent:
    def command(place: Place) -> Command:
        (place.home / "node_modules").symlink_to(place.modules)
        program = shutil.copy(Path(__file__).with_name("ai_sdk_agent.mjs"), place.home)
        return ["node", program, package, place.url, TASK]

    edit = call("edit", path="notes.txt", old="vermilion", replacement="blue")
    # Text before a call is what the Responses provider later sends as an `item_reference`.
    read = "I will look at the file first.\n" + call("read", path="notes.txt")
    return Agent(package, command, read_then_edit(read, edit))


def read_then_edit(read: str, edit: str) -> tuple[Step, ...]:
    return Step("read", read, BEFORE.strip()), Step("edit", edit)


def open_picture(reply: str) -> Step:
    """The note shows that the agent did send the picture, and not an error of its own."""
    return Step("PNG", reply, "image was left out")


CLAUDE_EDITS = read_then_edit(
    call("Read", file_path="notes.txt"),
    call("Edit", file_path="notes.txt", old_string="vermilion", new_string="blue"),
)
AGENTS = {
    "codex": Agent(
        "@openai/codex",
        codex,
        (
            open_picture(call("view_image", path="picture.png")),
            *read_then_edit(
                call("exec_command", cmd="cat notes.txt"),
                call("exec_command", cmd="sed -i s/vermilion/blue/ notes.txt"),
            ),
        ),
    ),
    "opencode": Agent(
        "opencode-ai",
        opencode,
        read_then_edit(
            call("read", filePath="notes.txt"),
            call("edit", filePath="notes.txt", oldString="vermilion", newString="blue"),
        ),
    ),
    "claude-code": Agent(
        "@anthropic-ai/claude-code",
        claude_code,
        (open_picture(call("Read", file_path="picture.png")), *CLAUDE_EDITS),
    ),
    "claude-code-deferred": Agent(
        "@anthropic-ai/claude-code",
        claude_code,
        (
            Step(
                "load", call("ToolSearch", query="select:CronList"), "List all cron jobs", least_cached=0.95
            ),
            Step("use", call("CronList"), "No scheduled", least_cached=0.95),
            *CLAUDE_EDITS,
        ),
    ),
    "continue": Agent(
        "@continuedev/cli",
        continue_cli,
        read_then_edit(
            call("Read", filepath="notes.txt"),
            call("Edit", file_path="notes.txt", old_string="vermilion", new_string="blue"),
        ),
    ),
    "ai-sdk-compatible": ai_sdk("@ai-sdk/openai-compatible"),
    "ai-sdk-openai": ai_sdk("@ai-sdk/openai"),
}
