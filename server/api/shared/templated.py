"""What a request says to the chat template: variables, and the thinking switch in its many spellings."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from mlx_fill.server.api.shared.fields import Body, Generating, Spelled, TokenLimit
from mlx_fill.server.values.conversation import DEFAULT_EFFORT

FLAGS = {"true": True, "false": False}
SWITCH_VARIABLES = ("enable_thinking", "thinking")

Effort = Annotated[str, Spelled("^[a-z_]{1,16}$", 'must be a word in lower case, such as "low" or "high"')]


def _as_flag(value: Any) -> Any:
    """Settings pages send every value as text, and to a template the text "false" is true."""
    return FLAGS.get(value.lower(), value) if isinstance(value, str) and len(value) < 6 else value


def _with_flags(variables: dict[str, Any]) -> dict[str, Any]:
    return {name: _as_flag(value) for name, value in variables.items()}


class ReasoningOptions(Body):
    """OpenAI's object, with OpenRouter's additions."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: TokenLimit = None


class ThinkingOptions(Body):
    """Anthropic's object, which DeepSeek and Z.ai also take in chat completions."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "enabled"
    budget_tokens: TokenLimit = None


def _as_reasoning(value: Any) -> Any:
    value = _as_flag(value)
    if isinstance(value, bool):
        return {"enabled": value}
    return {"effort": value} if isinstance(value, str) else value


def _as_thinking(value: Any) -> Any:
    value = _as_flag(value)
    if isinstance(value, bool):
        return {"type": "enabled" if value else "disabled"}
    return {"type": value} if isinstance(value, str) else value


AnyReasoning = Annotated[
    ReasoningOptions, BeforeValidator(_as_reasoning, json_schema_input_type=bool | Effort | ReasoningOptions)
]


class Templated(Generating):
    """What every dialect with messages may say to the template."""

    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(_with_flags)] = Field(default_factory=dict)
    enable_thinking: bool | None = None
    think: AnyReasoning = ReasoningOptions()
    reasoning: AnyReasoning = ReasoningOptions()
    reasoning_effort: Effort | None = None
    thinking: (
        Annotated[
            ThinkingOptions, BeforeValidator(_as_thinking, json_schema_input_type=bool | ThinkingOptions)
        ]
        | None
    ) = None
    thinking_budget: TokenLimit = Field(
        None, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget")
    )

    def effort(self, own: str | None = None) -> str | None:
        """`Conversation.effort`. `own` is the level in the dialect's own field. A switch outranks a level."""
        level = own or self.reasoning_effort or self.reasoning.effort or self.think.effort
        switches = (
            *map(self.chat_template_kwargs.get, SWITCH_VARIABLES),
            self.enable_thinking,
            self.think.enabled,
            self.reasoning.enabled,
            self.thinking and self.thinking.type != "disabled",
        )
        switch = next((switch for switch in switches if isinstance(switch, bool)), None)
        if switch is None:
            return level
        if not switch:
            return "none"
        return DEFAULT_EFFORT if level in (None, "none") else level

    def budget(self) -> int | None:
        """The most reasoning tokens."""
        budgets = (
            self.thinking_budget,
            self.thinking and self.thinking.budget_tokens,
            self.reasoning.max_tokens,
        )
        return next((budget for budget in budgets if isinstance(budget, int)), None)
