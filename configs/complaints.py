"""What is wrong with a body, a file or a flag, in JSON's words. pydantic's own speak of Python's types."""

import json

from pydantic import ValidationError
from pydantic_core import ErrorDetails

_RULES = {  # By the type of pydantic's error. The names in braces are those of its context.
    "missing": "must be given and not empty",
    "string_too_short": "must not be empty",
    **dict.fromkeys(("string_type", "path_type"), "must be a string"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "must be true or false"),
    **dict.fromkeys(("int_type", "int_parsing", "int_parsing_size", "int_from_float"), "must be an integer"),
    **dict.fromkeys(("float_type", "float_parsing", "finite_number"), "must be a number"),
    **dict.fromkeys(("tuple_type", "list_type"), "must be an array"),
    **dict.fromkeys(("dict_type", "model_type"), "must be an object"),
    "none_required": "must be null",
    "greater_than": "must be more than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "multiple_of": "must be a multiple of {multiple_of}",
    "literal_error": "must be {expected}",
    "value_error": "{error}",
}
_AT_A_KEY = "[key]"  # Ends the location when an object's key is wrong, and not its value.


def broken_rule(mistake: ErrorDetails) -> str:
    kind = mistake["type"]
    rule = _RULES[kind].format_map(mistake.get("ctx", {})) if kind in _RULES else mistake["msg"]
    if kind == "literal_error":  # pydantic has written the choices out, as Python would.
        return rule.replace("'", '"').replace("False", "false").replace("True", "true")
    return rule


def complaint(error: ValidationError) -> tuple[str, str]:
    """The path of the first field that is wrong, and the rule that it breaks."""
    mistake = error.errors(include_url=False, include_input=False)[0]
    path, rule = mistake["loc"], broken_rule(mistake)
    if path[-1:] == (_AT_A_KEY,):
        path, rule = path[:-1], f"the key {rule}"
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return place.removeprefix(".")[:200], rule


def as_sent(value: object) -> str:
    """A value from the body, short enough for a message."""
    return f"{json.dumps(value, ensure_ascii=False):.80}"
