"""Runs a chat template, as transformers does."""

from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

from jinja2 import Template
from jinja2.exceptions import SecurityError
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from mlx_fill.server.prompt.template.idle_loops import break_idle_loops


def run_template(source: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    _speed_up(_compile_jinja_template(source), source)
    try:
        return render_jinja_template([messages], chat_template=source, **variables)[0][0]
    except SecurityError:
        # transformers forbids `list.append` and its like, which other servers allow and some templates use.
        return _allowed_to_mutate(source).render(
            deepcopy({"documents": None, **variables, "messages": messages})
        )


@lru_cache(maxsize=8)
def _speed_up(template: Template, source: str) -> None:
    """transformers has a compiled template and an environment for each source, so this changes no other."""
    environment = template.environment
    _remember_what_is_safe(environment)
    if break_idle_loops(tree := environment.parse(source)):
        template.root_render_func = environment.from_string(tree).root_render_func


def _remember_what_is_safe(environment: Any) -> None:
    """Much of a rendering goes to the sandbox's check of attributes, which depends only on type and name."""
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: object, name: str, value: object) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = type(environment).is_safe_attribute(environment, owner, name, value)
        return verdicts[key]

    environment.is_safe_attribute = is_safe_attribute


@lru_cache(maxsize=8)
def _allowed_to_mutate(source: str) -> Template:
    """Still in the sandbox, but free to change lists and dicts."""
    environment = _compile_jinja_template(source).environment.overlay()
    environment.is_safe_attribute = partial(SandboxedEnvironment.is_safe_attribute, environment)
    template: Template = environment.from_string(source)
    return template
