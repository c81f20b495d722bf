"""The file given with `--tools`: a JSON list of OpenAI tools."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from mlx_fill.configs.complaints import complaint
from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_text
from mlx_fill.parsers.tools import Tool


class _FunctionInFile(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolInFile(BaseModel):
    function: _FunctionInFile


def read_tools(path: Path) -> tuple[Tool, ...]:
    try:
        tools = TypeAdapter(list[_ToolInFile]).validate_json(read_text(path))
    except ValidationError as error:
        place, rule = complaint(error)
        raise UserError(f"{path}: {place or 'not a JSON list of OpenAI tools'}: {rule}") from error
    functions = (tool.function for tool in tools)
    return tuple(Tool(f.name, f.description or "", f.parameters or {}, bool(f.strict)) for f in functions)
