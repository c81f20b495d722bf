"""Finds a chat template's text, in any of the places and wrappings that it is shipped in."""

import re
from pathlib import Path
from typing import Any

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_json, read_text

_IN_JSON = re.compile(r'\s*\{\s*"')  # A template's own first brace is followed by {, % or #.


def read_template(path: Path) -> str:
    """From a jinja file, or from a JSON file with the key "chat_template"."""
    text = read_text(path)
    if not text.strip():
        raise UserError(f"The chat template {path} is empty.")
    if not _IN_JSON.match(text):
        return text
    if not (source := _chosen(read_json(path).get("chat_template"))):
        raise UserError(f'{path} is JSON, but has no "chat_template".')
    return source


def shipped_template(tokenizer: Any, folder: Path) -> str:
    """Empty if the model has none. A vision model may keep it in its processor's file alone."""
    path = folder / "chat_template.json"
    return _chosen(tokenizer.chat_template) or (read_template(path) if path.is_file() else "")


def _chosen(templates: object) -> str:
    """Of several named templates, the one for tools."""
    if isinstance(templates, list):
        templates = {
            entry.get("name"): entry.get("template") for entry in templates if isinstance(entry, dict)
        }
    if isinstance(templates, dict):
        templates = templates.get("tool_use") or templates.get("default")
    return templates if isinstance(templates, str) else ""
