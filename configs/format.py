"""The description of a wire format, from which come its parser and its grammar, and where formats are found.

A marker is literal text with slots: `{name}`, `{key}`, `{type}`, `{id}`, `{any}` and `{sources}`. It may have
several spellings. The first is what the template writes, whitespace included; a reader takes any of them,
and takes their whitespace as optional.
"""

from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from mlx_fill.configs.complaints import broken_rule
from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_toml

ENTRY_POINT_GROUP = "mlx_fill.formats"
_BUILT_IN = Path(__file__).with_name("formats")


def _as_list(value: object) -> object:
    if not isinstance(value, str | list | tuple):
        raise ValueError("should be a string or a list of strings")
    return (value,) if isinstance(value, str) else value


def _holding(slot: str) -> AfterValidator:
    def check(spellings: tuple[str, ...]) -> tuple[str, ...]:
        if not all(spelling.strip() and slot in spelling for spelling in spellings):
            raise ValueError(f"every spelling must hold {slot or 'some text'}")
        return spellings

    return AfterValidator(check)


Spellings = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Marker = Annotated[Spellings, _holding("")]
Required = Annotated[Marker, Field(min_length=1)]
Escaped = Annotated[str, Field(pattern="^[&<>\"']*$")]  # Characters that are written as XML entities.


class _TomlTable(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ReasoningMarkers(_TomlTable):
    open: Marker = ()
    close: Marker = ()  # Without one, reasoning runs until something else opens.
    anywhere: bool = False  # Otherwise these are ordinary text once the answer has begun.


class ContentMarkers(_TomlTable):
    open: Marker = ()
    close: Marker = ()  # Text after it is dropped, until something else opens.
    fallback: Marker = ()  # Opens a rough answer, which is used only if no other follows.


class Citations(_TomlTable):
    open: Required
    close: Annotated[Required, _holding("{sources}")]


class Search(_TomlTable):
    open: Required
    separator: Required


class Envelope(_TomlTable):
    """A JSON object that holds the name as well as the arguments."""

    reader: Literal["envelope"] = "envelope"
    name_key: Required = ("name",)
    arguments_key: Required = ("arguments", "parameters")
    id_key: str = ""
    id_first: bool = False


class JsonObject(_TomlTable):
    """A JSON object."""

    reader: Literal["json"] = "json"


class Literals(_TomlTable):
    """Bare keys and literal values, between brackets and divided by commas."""

    reader: Literal["literals"] = "literals"
    brackets: Literal["{}", "()"]
    assign: Literal[":", "="]
    quote: Annotated[str, Field(pattern=r"^\S+$")]  # Within ' or " a backslash escapes; any other is raw.


class TypeWords(_TomlTable):
    """What `{type}` holds for each type of value. A type that is left out has the word `other`."""

    string: str
    number: str = ""
    boolean: str = ""
    null: str = ""
    object: str = ""
    array: str = ""
    other: str = ""
    binding: bool = True  # Whether the word decides where the schema leaves a choice.

    def for_type(self, kind: str) -> str:
        """The word for a JSON Schema type."""
        word: str = getattr(self, "number" if kind == "integer" else kind)
        return word or self.other


class Tags(_TomlTable):
    """Each argument is `key`, `open`, the value between its `framing`, then `close`."""

    reader: Literal["tags"] = "tags"
    key: Annotated[Required, _holding("{key}")]
    open: Marker = ()
    close: Required
    separator: str = ""
    item: Marker = ()  # Opens an item of a list. With it, lists and objects are nested tags and not JSON.
    framing: tuple[str, str] = ("", "")
    verbatim: tuple[str, str] | None = None  # Stands in for the framing around a string that holds markup.
    types: TypeWords | None = None
    quoted: bool = False  # Whether strings too are written as JSON.
    escaped: Escaped = ""
    stray_text: bool = False  # Whether text between the tags is dropped, rather than breaking the call.


class Wrapper(_TomlTable):
    open: Spellings = ()  # An empty spelling means that the model may leave the wrapper out.
    close: Marker = ()
    per_call: bool = False  # Whether the template wraps each call, rather than all of them together.


class Calls(_TomlTable):
    """One way to write calls: in the `section`, each is `open`, its arguments, then `close`."""

    section: Wrapper = Wrapper()
    listed: bool = False  # Whether the calls stand between [ and ].
    separator: str = ""
    open: Annotated[Marker, _holding("{name}")] = ()
    close: Marker = ()
    escaped: Escaped = ""  # In names and keys.
    arguments: Annotated[Envelope | JsonObject | Literals | Tags, Field(discriminator="reader")]

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        if isinstance(self.arguments, Envelope) == bool(self.open):
            raise ValueError("open is needed by every reader but envelope, and only by those")
        if isinstance(self.arguments, Tags) and not (self.close or self.section.close):
            raise ValueError("close is needed by the tags reader")
        return self


class Format(_TomlTable):
    name: str
    reasoning: ReasoningMarkers = ReasoningMarkers(open=("<think>",), close=("</think>",))
    content: ContentMarkers = ContentMarkers()
    calls: tuple[Calls, ...] = ()
    citations: Citations | None = None
    search: Search | None = None
    skip: Marker = ()  # Dropped wherever it stands.
    drop: Marker = ()  # Opens text that is dropped, until something else opens.
    end: Marker = ()  # Ends the turn.


def load_format(name_or_path: str) -> Format:
    """A built-in format, a plug-in's, or the one in a TOML file."""
    path = Path(name_or_path)
    if path.suffix == ".toml" or path.name != name_or_path:
        return _read(path)
    paths = _known_paths()
    if name_or_path not in paths:
        raise UserError(f"unknown format {name_or_path!r}: give a .toml file or one of {', '.join(paths)}")
    return _read(paths[name_or_path], name_or_path)


def known_formats() -> tuple[Format, ...]:
    return tuple(_read(path, name) for name, path in _known_paths().items())


def _known_paths() -> dict[str, Path]:
    paths = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
    for plugin in entry_points(group=ENTRY_POINT_GROUP):
        try:
            paths[plugin.name] = Path(plugin.load())
        except (ImportError, AttributeError, TypeError) as error:
            raise UserError(f"format plug-in {plugin.name}: {plugin.value} gives no path: {error}") from error
    return paths


def _read(path: Path, name: str = "") -> Format:
    try:
        return Format.model_validate({"name": name or path.stem, **read_toml(path)})
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and is the better of the two to name.
        mistake = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        keys = mistake["loc"]
        if keys[2:3] == ("arguments",):  # pydantic puts the reader's name next, which is no key in the file.
            keys = keys[:3] + keys[4:]
        message = "unknown key" if mistake["type"] == "extra_forbidden" else broken_rule(mistake)
        where = ".".join(map(str, keys))
        raise UserError(f"{path}: {where}: {message}") from error
