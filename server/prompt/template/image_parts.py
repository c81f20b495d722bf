"""Hands images to a chat template as content parts, so that it puts them where the model expects them."""

import re
import secrets
from collections.abc import Sequence

from mlx_fill.parsers.sentinels import CONTENT
from mlx_fill.server.prompt.template.quirks import Attempt, Json, tool_loops


class ImageParts:
    """Until it is rendered, a message's content is text, in which a label stands for each image."""

    def __init__(self, markup: str, attempt: Attempt) -> None:
        """`markup` is what the model's own template writes for an image."""
        self._markup = markup
        self._secret = secrets.token_hex(12)
        # The line breaks are those that the dialects put between a message's parts.
        self._label = re.compile(f"\n?{self._secret}([0-9a-f]+);\n?")
        content = [{"type": "image"}, {"type": "text", "text": CONTENT}]
        probes = [([{"role": "user"}], None), *tool_loops()]
        self._roles = {
            last["role"]
            for (*earlier, last), tools in probes
            if attempt([*earlier, last | {"content": content}], tools).count(markup) == 1
        }

    def label(self, key: bytes) -> str:
        return f"{self._secret}{key.hex()};"

    def keys_in(self, messages: Sequence[Json]) -> list[bytes]:
        return [
            bytes.fromhex(key)
            for message in messages
            if self._secret in message["content"]
            for key in self._label.findall(message["content"])
        ]

    def shown(self, message: Json) -> Json:
        """Where a template takes no image, as Mistral's in a tool's result, the markup goes into the text."""
        content = message["content"]
        if self._secret not in content:
            return message
        first, *later = self._label.split(content)[::2]
        if message["role"] not in self._roles:
            return message | {"content": self._markup.join([first, *later])}
        parts = _text_parts(first)
        for text in later:
            parts += [{"type": "image"}, *_text_parts(text)]
        return message | {"content": parts}


def in_parts(message: Json) -> Json:
    """For a template that takes content only as a list."""
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _text_parts(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text else []
