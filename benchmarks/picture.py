"""Draws docs/images/fill.svg from one real call: `python -m benchmarks.picture`."""

from html import escape
from pathlib import Path

import httpx

from benchmarks import servers
from mlx_fill.server.cli.timing import prompts

QUESTION = "Get the weather for Vila do Conde."
COLOURS = {"asserted": "#a7e3b5", "guessed": "#ffd98a", "decoded": "#e3e6ea"}
COLUMN, LINE, MARGIN = 9.6, 32, 16


def box(text: str, origin: str, column: float, line: int) -> str:
    x, y, width = MARGIN + column * COLUMN, MARGIN + line * LINE, len(text) * COLUMN
    shown = escape(text).replace(" ", "\u00a0")
    return (
        f'<rect x="{x:.1f}" y="{y}" width="{width + 3:.1f}" height="25" rx="3" '
        f'fill="{COLOURS.get(origin, "none")}"/>'
        f'<text x="{x + 1.5:.1f}" y="{y + 18}" textLength="{width:.1f}">{shown}</text>'
    )


def draw(reply: dict) -> str:
    parts, column, line = [box(f"User: {QUESTION}", "", 0, 0)], 0.0, 1
    for token in reply["choices"][0]["tokens"]:
        text = bytes(token["bytes"]).decode().replace("\n", "↵")
        parts.append(box(text, token["origin"], column, line))
        column, line = (0, line + 1) if "↵" in text else (column + len(text) + 0.6, line)
    usage = reply["usage"]
    parts += [box(origin, origin, 10 * number, line + 2) for number, origin in enumerate(COLOURS)]
    summary = f"{usage['completion_tokens']} tokens, {usage['fill']['forward_passes']} passes (SmolLM2-360M)"
    parts.append(box(summary, "", 31, line + 2))
    size = f'width="760" height="{2 * MARGIN + (line + 3) * LINE}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="16">\n'
        f'<rect {size} fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


if __name__ == "__main__":
    body = {
        "messages": [prompts.SYSTEM, prompts.user(QUESTION)],
        "tools": prompts.TOOLS,
        "return_tokens": True,
    }
    with servers.running(servers.ours("HuggingFaceTB/SmolLM2-360M-Instruct")) as url:
        reply = httpx.post(f"{url}/chat/completions", json=body, timeout=120).json()
    Path(__file__).parents[1].joinpath("docs/images/fill.svg").write_text(draw(reply))
