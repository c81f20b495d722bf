"""The one place where an image, recording or file that the model cannot take becomes a note."""

import base64
import logging
import re
from contextlib import suppress
from functools import cache

from mlx_fill.server.api.http.wire import Json

log = logging.getLogger(__name__)

# By a word in the part's type, which covers `image`, `image_url`, `input_image` and those to come.
KINDS = {
    "image": "image",
    "screenshot": "image",
    "video": "video",
    "audio": "audio clip",
    "pdf": "file",
    "file": "file",
    "document": "file",
    "upload": "file",
}
TEXT_URL = re.compile(r"data:(text/[\w.+-]+|application/(json|xml|yaml|x-yaml))(;charset=[\w-]+)?;base64,")


def kind_of(part: Json) -> str | None:
    """What sort of attachment this part is, if it is one."""
    words = str(part.get("file_type") or part.get("type")).split("_")
    return next((KINDS[word] for word in words if word in KINDS), None)


def stand_in(kind: str, part: Json) -> str:
    """What the model gets for an attachment: a text file's text, or else a note."""
    file = part["file"] if isinstance(part.get("file"), dict) else part
    name = file.get("filename") or file.get("title")
    name = " ".join(name[:200].split()) if isinstance(name, str) else ""
    if text := _text_file(file.get("file_data")):
        return f"{name}\n{text}" if name else text
    _log_once(kind)
    what = f"{kind} {name!r}" if name else kind
    return f"[The {what} was left out here: this model can only read text.]"


def _text_file(url: object) -> str:
    if isinstance(url, str) and (head := TEXT_URL.match(url)):
        with suppress(ValueError):
            return base64.b64decode(url[head.end() :]).decode()
    return ""


@cache
def _log_once(kind: str) -> None:
    log.warning("This model can only read text, so each %s in a request reaches it as a short note.", kind)
