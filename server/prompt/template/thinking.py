"""Which template options switch thinking and set its effort, found by probing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mlx_fill.server.prompt.template.quirks import Json

_SWITCHES = (  # (variable, on, off)
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "none"),
    ("reasoning_effort", "high", "no_think"),
)
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, slots=True)
class ThinkingSwitches:
    on: Json
    off: Json  # Empty, like `on`, where thinking cannot be switched.
    efforts: Mapping[str, Json]  # The effort words that the template knows.

    def options(self, effort: str | None) -> Json:
        if effort is None:
            return {}
        if effort == "none" and self.off:
            return self.off
        wanted = _EFFORTS.index(effort if effort in _EFFORTS else "medium")
        # The nearest word that the template knows; the higher one on a tie.
        highest_first = sorted(self.efforts, key=_EFFORTS.index, reverse=True)
        nearest = min(highest_first, key=lambda word: abs(_EFFORTS.index(word) - wanted), default=None)
        return self.on | (self.efforts[nearest] if nearest else {})


def find_thinking(source: str, prompt: Callable[[Json], str]) -> ThinkingSwitches:
    """`prompt` renders a short conversation under some options, and gives "" where the template raises."""
    on: Json = {}
    off: Json = {}
    for variable, yes, no in _SWITCHES:
        # A template may print any word it is given, so a word counts only if its source has it.
        if variable in source and (not isinstance(no, str) or _quotes(source, no)):
            with_yes, with_no = prompt({variable: yes}), prompt({variable: no})
            if with_yes and with_no and with_yes != with_no:
                on, off = {variable: yes}, {variable: no}
                break
    for variable in _EFFORT_VARIABLES:
        words = [word for word in _EFFORTS[1:] if word in ("low", "medium", "high") or _quotes(source, word)]
        prompts = {
            word: text for word in words if variable in source and (text := prompt(on | {variable: word}))
        }
        if len(set(prompts.values())) > 1:
            return ThinkingSwitches(on, off, {word: {variable: word} for word in prompts})
    return ThinkingSwitches(on, off, {})


def _quotes(source: str, word: str) -> bool:
    return f'"{word}"' in source or f"'{word}'" in source
