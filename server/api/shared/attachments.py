"""Reads the parts of a message that are an image, a recording or a file, in any dialect's spelling."""

import base64
import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo
from pydantic.json_schema import SkipJsonSchema

from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.values.attachment import Attachment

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
# Where a part, or an object inside it, keeps its data or its URL.
SOURCE_KEYS = ("image_url", "image", "source", "file", "url", "data", "file_data", "result")
TEXT_URL = re.compile(r"data:(text/[\w.+-]+|application/(json|xml|yaml|x-yaml))(;charset=[\w-]+)?;base64,")


def kind_of(part: Json) -> str | None:
    """What sort of attachment this part is, if it is one."""
    words = str(part.get("file_type") or part.get("type")).split("_")
    return next((KINDS[word] for word in words if word in KINDS), None)


def stand_in(kind: str, part: Json, found: list[Attachment]) -> str:
    """A text file's text. Anything else is added to `found`, and its mark is returned."""
    file = part["file"] if isinstance(part.get("file"), dict) else part
    name = file.get("filename") or file.get("title")
    name = " ".join(name[:200].split()) if isinstance(name, str) else ""
    if text := _text_file(file.get("file_data")):
        return f"{name}\n{text}" if name else text
    source = _source(part)
    if kind == "image" or source.startswith("data:image/"):
        inner = part["image_url"] if isinstance(part.get("image_url"), dict) else {}
        found.append(Attachment.of("image", name, source, "low" in (part.get("detail"), inner.get("detail"))))
    else:
        found.append(Attachment.of(kind, name))
    return found[-1].mark


def _source(value: Any) -> str:
    if isinstance(value, dict):
        return next(filter(None, (_source(value.get(key)) for key in SOURCE_KEYS)), "")
    return value if isinstance(value, str) else ""


def _text_file(url: object) -> str:
    if isinstance(url, str) and (head := TEXT_URL.match(url)):
        with suppress(ValueError):
            return base64.b64decode(url[head.end() :]).decode()
    return ""


def _stored(attachments: tuple[Attachment, ...]) -> list[Json]:
    """Without their data, which every turn of a stored conversation would repeat."""
    return [{"mark": a.mark, "kind": a.kind, "name": a.name, "low_detail": a.low_detail} for a in attachments]


def _restored(value: Any, info: ValidationInfo) -> tuple[Attachment, ...]:
    """The validation's context, if it has one, gives a stored attachment's data from its mark."""
    if isinstance(value, tuple):  # As they were found in a part. No client's JSON is a tuple.
        return value
    return tuple(Attachment(**a, source=info.context(a["mark"])) for a in value) if info.context else ()


Attachments = SkipJsonSchema[
    Annotated[tuple[Attachment, ...], PlainValidator(_restored), PlainSerializer(_stored)]
]
