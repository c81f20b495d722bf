"""Gathers settings from flags, MLX_FILL_* variables and a TOML file, in that order of precedence."""

import argparse
import os
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from mlx_fill.configs.complaints import broken_rule
from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_toml

S = TypeVar("S", bound=BaseModel)

_PREFIX = "MLX_FILL_"


def add_flags(parser: argparse.ArgumentParser, kind: type[BaseModel]) -> None:
    for name, field in _with_flags(kind).items():
        words = [
            arg
            for part in (field.annotation, *get_args(field.annotation))
            if get_origin(part) is Literal
            for arg in get_args(part)
        ]
        shown = "" if field.default in (None, False, ()) else f" (default: {field.default})"
        options: dict[str, Any] = {"help": f"{field.description}{shown}", "default": None}
        if name == "model" and "more_models" in kind.model_fields:
            options["help"] += ". The first is the default, and the others load when a request names them"
            parser.add_argument(name, nargs="*", metavar="MODEL", **options)
        elif name == "model":
            parser.add_argument(name, nargs="?", metavar="MODEL", **options)
        elif field.annotation is bool:
            parser.add_argument(_flag(name), action="store_true", **options)
        else:
            parser.add_argument(_flag(name), metavar="|".join(map(str, words)) or None, **options)


def gather(kind: type[S], args: argparse.Namespace) -> S:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    if "config" in args and (file := args.config or os.environ.get(_PREFIX + "CONFIG")):
        for key, value in read_toml(Path(file)).items():
            name = key.replace("-", "_")
            values[name], origins[name] = _tables(value) if name == "models" else value, f"{file}: {key}"
    for name in _with_flags(kind):
        variable = _PREFIX + name.upper()
        for origin, value in (
            (variable, os.environ.get(variable) or None),
            (_flag(name), getattr(args, name)),
        ):
            if value not in (None, []):
                values[name], origins[name] = value, origin
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise UserError(_first_mistake(error, origins)) from None


def _first_mistake(error: ValidationError, origins: dict[str, str]) -> str:
    mistake = error.errors()[0]
    name, *inner = map(str, mistake["loc"])
    origin = origins.get(name) or origins["model"]  # A list of models is split before it is checked.
    place = ".".join([origin, *inner]) if name == "models" else origin
    if mistake["type"] != "extra_forbidden":
        return f"{place}: {broken_rule(mistake)}"
    if inner and isinstance(mistake["input"], dict):  # TOML reads a dot as the start of another table.
        return f"{place}: unknown setting. A model's name that has a dot needs quotes."
    return f"{place}: unknown setting"


def unknown_variables(kind: type[BaseModel]) -> Iterator[str]:
    """A warning for each variable that looks like a setting and is none."""
    known = [_PREFIX + name.upper() for name in ("config", *_with_flags(kind))]
    for variable in sorted(os.environ):
        if variable.startswith(_PREFIX) and variable not in known:
            near = get_close_matches(variable, known, n=1, cutoff=0.85)
            hint = f" Is it {near[0]}?" if near else ""
            yield f"{variable} is not a setting, and is ignored.{hint}"


def _with_flags(kind: type[BaseModel]) -> dict[str, FieldInfo]:
    return {name: field for name, field in kind.model_fields.items() if field.description}


def _tables(tables: Any) -> Any:
    """Keys may be spelled as flags are, in a model's table as outside it."""
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        return tables
    return {
        name: {key.replace("-", "_"): value for key, value in table.items()} for name, table in tables.items()
    }


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
