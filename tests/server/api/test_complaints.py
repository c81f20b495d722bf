"""Wrong values in every field of every route."""

import re

import pytest
from pydantic import ValidationError

from mlx_fill.configs.complaints import broken_rule, complaint
from mlx_fill.server.api.shared.fields import Body
from tests.server.api.support import CHAT, MESSAGES, RESPONSES, WEATHER, asking, refusal

WRONG = (True, 1.5, -(10**30), 10**30, "Z z", "", [7], [{}], {"z": 1})
NOT_JSON = re.compile(
    r"tuple|dictionary|Input should|instance of|match pattern|True|be False|None|\{'|\[key\]|\^\["
)


def wrong_values(schema, definitions, inside=()):
    """Values with one wrong thing in them, at each place that the schema describes."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if name not in inside:
            yield from wrong_values(definitions[name], definitions, (*inside, name))
        return
    yield from WRONG
    for choice in schema.get("anyOf", ()):
        yield from wrong_values(choice, definitions, inside)
    if "items" in schema:
        yield from ([value] for value in wrong_values(schema["items"], definitions, inside))
    for key, field in schema.get("properties", {}).items():
        yield from ({key: value} for value in wrong_values(field, definitions, inside))


def kinds_of(model):
    return {model}.union(*map(kinds_of, model.__subclasses__()))


def test_no_complaint_is_in_pythons_words(http):
    schemas = http.get("/openapi.json").json()["components"]["schemas"]
    requests = [model for model in kinds_of(Body) if re.fullmatch(r"\w+Request", model.__name__)]
    assert len(requests) >= 9
    rules = set()
    for model in requests:
        rules |= set(complaints_of(model, wrong_values(schemas[model.__name__], schemas)))
    assert len(rules) > 300
    assert not [rule for rule in rules if NOT_JSON.search(rule)]


def complaints_of(model, bodies):
    for body in bodies:
        try:
            model.model_validate(body)
        except ValidationError as error:
            yield ": ".join(complaint(error))
            yield from map(broken_rule, error.errors())


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"tools": {"a": 1}}, "tools: must be an array"),
        (CHAT, {"stop": 5}, "stop: must be a string or an array of strings"),
        (CHAT, {"stream": 7}, "stream: must be true or false"),
        (CHAT, {"temperature": 3}, "temperature: must be at most 2"),
        (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias.cat: the key must be an integer"),
        (CHAT, {"modalities": [True]}, "modalities[0]: true is not supported"),
        (CHAT, {"guided_json": "nonsense"}, "guided_json: must be a schema, or a string that holds one"),
        (RESPONSES, {"input": 5}, "input: must be a string or an array"),
        (RESPONSES, {"truncation": "no"}, 'truncation: must be "auto" or "disabled"'),
        (MESSAGES, {"tools": [WEATHER[MESSAGES] | {"name": "a b"}]}, "tools[0].name: must be a name with no"),
    ],
)
def test_refusal_names_the_field_and_its_rule(http, path, fields, message):
    assert refusal(http, path, asking(path) | fields)["message"].startswith(message)
