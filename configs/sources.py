"""Gathers settings from flags, MLX_FILL_* variables and a TOML file, in that order of precedence."""

import argparse
import os
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_toml

S = TypeVar("S", bound=BaseModel)

_PREFIX = "MLX_FILL_"


def add_flags(parser: argparse.ArgumentParser, kind: type[BaseModel]) -> None:
    for name, field in kind.model_fields.items():
        words = [
            arg
            for part in (field.annotation, *get_args(field.annotation))
            if get_origin(part) is Literal
            for arg in get_args(part)
        ]
        shown = "" if field.default in (None, False, ()) else f" (default: {field.default})"
        options: dict[str, Any] = {"help": f"{field.description}{shown}", "default": None}
        if name == "model":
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
            values[name], origins[name] = value, f"{file}: {key}"
    for name in kind.model_fields:
        variable = _PREFIX + name.upper()
        for origin, value in (
            (variable, os.environ.get(variable) or None),
            (_flag(name), getattr(args, name)),
        ):
            if value is not None:
                values[name], origins[name] = value, origin
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        mistake = error.errors()[0]
        message = "unknown setting" if mistake["type"] == "extra_forbidden" else mistake["msg"]
        raise UserError(f"{origins[str(mistake['loc'][0])]}: {message}") from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
