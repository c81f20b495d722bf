"""What is wrong with a body, in JSON's words. pydantic's own messages speak of Python's types."""

import json

from pydantic_core import ErrorDetails

_RULES = {  # By the type of pydantic's error. The names in braces are those of its context.
    "missing": "must be given and not empty",
    "string_too_short": "must not be empty",
    "string_type": "must be a string",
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
    "literal_error": "must be {expected}",
    "value_error": "{error}",
}
_AT_A_KEY = "[key]"  # Ends the location when an object's key is wrong, and not its value.


def complaint(error: ErrorDetails) -> tuple[str, str]:
    """The path of the field that is wrong, and the rule that it breaks."""
    path, context = error["loc"], error.get("ctx", {})
    rule = _RULES[error["type"]].format_map(context) if error["type"] in _RULES else error["msg"]
    if error["type"] == "literal_error":  # pydantic has written the choices out, as Python would.
        rule = rule.replace("'", '"').replace("False", "false").replace("True", "true")
    if path[-1:] == (_AT_A_KEY,):
        path, rule = path[:-1], f"the key {rule}"
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)[1:200], rule


def as_sent(value: object) -> str:
    """A value from the body, short enough for a message."""
    return f"{json.dumps(value, ensure_ascii=False):.80}"
