"""Each client that `mlx-fill connect` knows, and the text of its settings."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass

KEY_VARIABLE = "MLX_FILL_API_KEY"
NAME = "mlx-fill"  # Of the provider and of the model: the server answers to any model name.
ASSUMED_CONTEXT_TOKENS = 32_768  # For a client that insists on a number, where none is known.


@dataclass(frozen=True, slots=True)
class Address:
    root: str  # Without /v1.
    context_tokens: int | None
    keyed: bool

    @property
    def quoted_url(self) -> str:
        """With /v1, as a string of TOML or YAML."""
        return json.dumps(f"{self.root}/v1", ensure_ascii=False)

    @property
    def reply_tokens(self) -> int:
        """What a client should keep free for the reply."""
        return (self.context_tokens or ASSUMED_CONTEXT_TOKENS) // 4

    @property
    def shell_key(self) -> str:
        """The key is never printed. Clients insist on one even where the server wants none."""
        return f'"${KEY_VARIABLE}"' if self.keyed else "none"


def codex(target: Address) -> str:
    lines = [
        "# For ~/.codex/config.toml. The keys before the table go above any table already there.",
        f'model = "{NAME}"',
        f'model_provider = "{NAME}"',
        'web_search = "disabled"',
        *([f"model_context_window = {target.context_tokens}"] if target.context_tokens else []),
        "",
        f"[model_providers.{NAME}]",
        f'name = "{NAME}"',
        f"base_url = {target.quoted_url}",
        'wire_api = "responses"',
        *([f'env_key = "{KEY_VARIABLE}"'] if target.keyed else []),
    ]
    return "\n".join(lines)


def opencode(target: Address) -> str:
    options = {"baseURL": f"{target.root}/v1"} | (
        {"apiKey": f"{{env:{KEY_VARIABLE}}}"} if target.keyed else {}
    )
    context = target.context_tokens
    model = {"limit": {"context": context, "output": target.reply_tokens}} if context else {}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {NAME: model}}
    config = json.dumps({"model": f"{NAME}/{NAME}", "provider": {NAME: provider}}, indent=2)
    return f"// For opencode.json, in a project or in ~/.config/opencode.\n{config}"


def claude_code(target: Address) -> str:
    return _exports(
        "claude",
        ANTHROPIC_BASE_URL=shlex.quote(target.root),
        ANTHROPIC_AUTH_TOKEN=target.shell_key,
        ANTHROPIC_MODEL=NAME,
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        **({"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_tokens)} if target.context_tokens else {}),
    )


def aider(target: Address) -> str:
    model = f"openai/{NAME}"
    exports = _exports(
        "aider",
        OPENAI_API_BASE=shlex.quote(f"{target.root}/v1"),
        OPENAI_API_KEY=target.shell_key,
        AIDER_MODEL=model,
        AIDER_SHOW_MODEL_WARNINGS="false",  # Or it stops to say that it does not know the model's price.
    )
    if not target.context_tokens:
        return exports
    metadata = {"max_input_tokens": target.context_tokens, "litellm_provider": "openai", "mode": "chat"}
    advice = "# aider reads the context only from a file. For ~/.aider.model.metadata.json:"
    return f"{exports}\n{advice}\n# {json.dumps({model: metadata})}"


def continue_(target: Address) -> str:
    key, context = f"${{{{ secrets.{KEY_VARIABLE} }}}}" if target.keyed else "none", target.context_tokens
    limits = f"    defaultCompletionOptions: {{contextLength: {context}, maxTokens: {target.reply_tokens}}}"
    lines = [
        "# For ~/.continue/config.yaml. If that file has models already, add this one to their list.",
        *([f"# Continue reads {KEY_VARIABLE} from ~/.continue/.env."] if target.keyed else []),
        f"name: {NAME}",
        "version: 1.0.0",
        "schema: v1",
        "models:",
        f"  - name: {NAME}",
        "    provider: openai",
        f"    model: {NAME}",
        f"    apiBase: {target.quoted_url}",
        f"    apiKey: {key}",
        "    capabilities: [tool_use]",
        *([limits] if context else []),
    ]
    return "\n".join(lines)


def zed(target: Address) -> str:
    model = {
        "name": NAME,
        "max_tokens": target.context_tokens or ASSUMED_CONTEXT_TOKENS,
        # Zed requires the first four together. The last sends reasoning back, which keeps the prompt cached.
        "capabilities": {
            "tools": True,
            "images": False,
            "parallel_tool_calls": True,
            "prompt_cache_key": False,
            "interleaved_reasoning": True,
        },
    }
    provider = {"api_url": f"{target.root}/v1", "available_models": [model]}
    config = {
        "language_models": {"openai_compatible": {NAME: provider}},
        "agent": {"default_model": {"provider": NAME, "model": NAME}},
    }
    # Zed names the variable after the provider.
    key = "the server's key" if target.keyed else "any key"
    advice = (
        f"// For ~/.config/zed/settings.json. Give Zed {key}, in its agent settings or in ${KEY_VARIABLE}."
    )
    return f"{advice}\n{json.dumps(config, indent=2)}"


def python(target: Address) -> str:
    return _exports(
        "a program on openai, anthropic, LangChain, pydantic-ai or openai-agents",
        OPENAI_BASE_URL=shlex.quote(f"{target.root}/v1"),
        OPENAI_API_KEY=target.shell_key,
        ANTHROPIC_BASE_URL=shlex.quote(target.root),
        ANTHROPIC_API_KEY=target.shell_key,
        OPENAI_AGENTS_DISABLE_TRACING="1",  # Or openai-agents uploads each run to OpenAI.
    )


def _exports(program: str, **variables: str) -> str:
    lines = (f"export {name}={value}" for name, value in variables.items())
    return "\n".join([f"# For the shell that starts {program}.", *lines])


@dataclass(frozen=True, slots=True)
class KnownClient:
    settings: Callable[[Address], str]
    # About what it sends before the user's own words. None for a library, which is not told the context.
    first_prompt_tokens: int | None = None


CLIENTS = {
    "codex": KnownClient(codex, 9_500),
    "opencode": KnownClient(opencode, 7_500),
    "claude-code": KnownClient(claude_code, 12_500),
    "aider": KnownClient(aider, 750),
    "continue": KnownClient(continue_, 1_900),
    "zed": KnownClient(zed, 10_000),  # Not measured: it is taken to be like the other agents.
    **dict.fromkeys(
        ("python", "openai", "anthropic", "langchain", "pydantic-ai", "openai-agents"), KnownClient(python)
    ),
}
