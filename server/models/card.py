"""Everything about a model but its weights: its tokenizer, template and defaults."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoTokenizer

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_json
from mlx_fill.configs.format import known_formats, load_format
from mlx_fill.configs.settings import ClusterSettings, ModelSettings
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.detect import Detection, detect_format
from mlx_fill.parsers.detect.spans import between
from mlx_fill.parsers.detect.spelling import format_of_tokens
from mlx_fill.parsers.sentinels import CONTENT, REASONING
from mlx_fill.server.models.template_file import read_template, shipped_template
from mlx_fill.server.models.tokenizer import read_vocabulary
from mlx_fill.server.prompt.template.chat_template import ChatTemplate
from mlx_fill.server.prompt.template.plain_tools import EXAMPLE
from mlx_fill.server.values.generation import Sampling

if TYPE_CHECKING:
    from mlx_fill.server.engine.vision.family import Family

_CONTEXT_KEYS = ("max_position_embeddings", "max_sequence_length", "max_seq_len", "seq_length", "n_positions")
_UNSTATED_CONTEXT = 32_768
_UNSTATED_SAMPLING = {"top_k": 20, "top_p": 0.95}
# Stands in where a model has none, so that probes find no markup. No request is rendered with it.
_NO_TEMPLATE = "{# none #}{% for message in messages %}{{ message.content }}{% endfor %}"


@dataclass(frozen=True)
class ModelCard:
    name: str
    tokenizer: Any
    template: ChatTemplate
    config: dict[str, Any]
    generation: dict[str, Any] | None
    format_name: str | None = None
    fallback: str = ""  # How calls are written, and why, if not by the template.
    folder: Path | None = None
    sharded: bool = False

    @classmethod
    def of(
        cls,
        name: str,
        tokenizer: Any,
        template: ChatTemplate,
        config: dict[str, Any],
        generation: dict[str, Any] | None,
        format_name: str | None = None,
    ) -> "ModelCard":
        """The card, with a template that can write tool calls even if the given one cannot."""
        template, fallback = _writing_calls(template, tokenizer, format_name)
        return cls(name, tokenizer, template, config, generation, format_name, fallback)

    @classmethod
    def read(
        cls, name: str, folder: Path, settings: ModelSettings, *, needs_template: bool = True
    ) -> "ModelCard":
        config, generation = read_json(folder / "config.json"), None
        if (folder / "generation_config.json").is_file():
            generation = read_json(folder / "generation_config.json")
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            hint = " (it may need --trust-remote-code)" if "trust_remote_code" in str(error) else ""
            raise UserError(
                f"Cannot load the tokenizer of {name}{hint}: {str(error).strip().splitlines()[0]}"
            ) from error
        given = settings.chat_template
        source = read_template(given) if given else shipped_template(tokenizer, folder)
        if needs_template and not source:
            raise UserError(f"{name} has no chat template: give one with --chat-template FILE.")
        special = {
            key: value for key, value in tokenizer.special_tokens_map.items() if isinstance(value, str)
        }
        template = ChatTemplate(source or _NO_TEMPLATE, special)
        card = cls.of(name, tokenizer, template, config, generation, settings.format)
        return replace(
            card, folder=folder, sharded=isinstance(settings, ClusterSettings) and bool(settings.hosts)
        )

    @property
    def sight(self) -> "Family | str":
        """As `find_sight` gives it, once the weights are in the folder."""
        from mlx_fill.server.models.sight import find_sight  # It imports MLX, which a card does not need.

        return find_sight(self.folder, self.sharded) if self.folder else ""

    @property
    def sees(self) -> bool:
        return not isinstance(self.sight, str)

    @property
    def chats(self) -> bool:
        """Whether it has a chat template. Without one it can only complete text."""
        return self.template.source != _NO_TEMPLATE

    @cached_property
    def detection(self) -> Detection:
        oracle = self.template.oracle(self.template.thinking.on)
        if not self.format_name:
            return detect_format(oracle, known_formats())
        # A chosen format still learns the template's own spellings and end of turn, where it can.
        chosen = load_format(self.format_name)
        fitted = detect_format(oracle, [chosen])
        return fitted if fitted.reads_calls and not fitted.derived else Detection.given(chosen)

    @property
    def context_tokens(self) -> int:
        config = self.config | self.config.get("text_config", {})
        return next((int(config[key]) for key in _CONTEXT_KEYS if config.get(key)), _UNSTATED_CONTEXT)

    def vocabulary(self, width: int = 0) -> Vocabulary:
        eos: list[int] = []
        for config in (self.config, self.config.get("text_config", {}), self.generation or {}):
            ids = config.get("eos_token_id")
            eos += [ids] if isinstance(ids, int) else ids or []
        oracle = self.template.oracle(self.template.thinking.on)
        # A template may put its markers together from parts, so that only its output shows them.
        markup = self.template.source + oracle.prompt + (oracle.reply([EXAMPLE], reasoning=REASONING) or "")
        vocabulary = read_vocabulary(self.tokenizer, markup, eos, width)
        reply = oracle.reply(content=CONTENT, reasoning=REASONING) or ""
        # In a turn of several messages, the token that closes each of them does not end the turn.
        within = set(vocabulary.encode(between(reply, REASONING, CONTENT)))
        if turn_ends := vocabulary.eos - within:
            vocabulary.eos = turn_ends
        # Configs often list only the base model's EOS, which a chat turn never reaches.
        closing = [token for token in vocabulary.encode(reply.partition(CONTENT)[2]) if token not in within]
        if vocabulary.eos.isdisjoint(closing):
            controls = [token for token in closing if token in vocabulary.control_ids]
            vocabulary.eos |= set(controls[-1:])
        return vocabulary

    def sampling(self, asked: Sampling) -> dict[str, Any]:
        """Values for the fields that a request left to the model."""
        generation = _UNSTATED_SAMPLING if self.generation is None else self.generation
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        defaults = {"temperature": 1.0} | {
            name: generation[name] for name in names if generation.get(name) is not None
        }
        # As in transformers, a generation config samples only if it says so; a request can say so too.
        greedy = self.generation is not None and not generation.get("do_sample", "temperature" in generation)
        if greedy and all(getattr(asked, name) is None for name in ("top_p", "top_k", "min_p", "seed")):
            defaults["temperature"] = 0.0
        return {name: value for name, value in defaults.items() if getattr(asked, name) is None}


def _writing_calls(
    template: ChatTemplate, tokenizer: Any, format_name: str | None
) -> tuple[ChatTemplate, str]:
    """A model whose template writes no calls may still have a format's markers in its vocabulary."""
    if template.quirks.writes_calls:
        return template, ""
    failure = template.call_failure()
    why = f"raises on a tool call ({failure})" if failure else "does not write tool calls and their results"
    how = "in Hermes form, which the model may not know"
    formats = [load_format(format_name)] if format_name else known_formats()
    own = format_of_tokens(tokenizer.get_added_vocab(), formats)
    if own and own.name != "hermes" and (writing := template.writing(own.calls[0])).quirks.writes_calls:
        template, how = writing, f"in the format {own.name}, whose markers are in the model's vocabulary"
    return template, f"The chat template {why}, so they are written {how}."
