"""Gives a conversation the owner's defaults, wherever its request has no value of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mlx_fill.configs.settings import DefaultSettings, Settings
from mlx_fill.server.engine.thread import Runner
from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.models.served import ModelBackend
from mlx_fill.server.prompt.template.thinking import ThinkingSwitches
from mlx_fill.server.values.conversation import Conversation
from mlx_fill.server.values.generation import Started, Update

_SAMPLING = ("temperature", "top_p", "top_k", "min_p")


class DefaultedBackend(ModelBackend):
    def __init__(self, card: ModelCard, engine: Runner, settings: Settings) -> None:
        super().__init__(card, engine, settings.fill)
        self._defaults = settings
        self._thinking = card.template.thinking

    def render(self, conversation: Conversation) -> tuple[str, list[int]]:
        return super().render(with_defaults(conversation, self._defaults, self._thinking))

    def start(self, conversation: Conversation, deliver: Callable[[Update], None]) -> Started:
        return super().start(with_defaults(conversation, self._defaults, self._thinking), deliver)


def with_defaults(asked: Conversation, defaults: DefaultSettings, thinking: ThinkingSwitches) -> Conversation:
    sampling = {name: getattr(defaults, name) for name in _SAMPLING if getattr(asked.sampling, name) is None}
    limits = asked.limits
    if limits.max_tokens is None:
        limits = replace(limits, max_tokens=defaults.max_tokens)
    asked = replace(asked, sampling=replace(asked.sampling, **sampling), limits=limits)
    if asked.raw_prompts:
        return asked
    effort, options = _about_thinking(asked, defaults, thinking)
    return replace(asked, effort=effort, template_options=options | dict(asked.template_options))


def _about_thinking(
    asked: Conversation, defaults: DefaultSettings, thinking: ThinkingSwitches
) -> tuple[str | None, dict[str, Any]]:
    """Thinking is set by an effort or by the template's variables. Either in a request beats both here."""
    variables = {*thinking.on, *(name for options in thinking.efforts.values() for name in options)}
    options = defaults.chat_template_kwargs or {}
    if asked.effort is not None or variables & asked.template_options.keys():
        return asked.effort, {name: value for name, value in options.items() if name not in variables}
    is_off = bool(thinking.off) and thinking.off.items() <= options.items()
    return "none" if is_off else defaults.reasoning_effort, options
