"""`mlx-fill connect`: print the settings that point a client at the server. It edits no file."""

import argparse
import json
import os
import shlex
from dataclasses import dataclass
from urllib.parse import urlsplit

from mlx_fill.configs.errors import UserError

KEY_VARIABLE = "MLX_FILL_API_KEY"
NAME = "mlx-fill"  # Of the provider and of the model: the server answers to any model name.


@dataclass(frozen=True, slots=True)
class Target:
    root: str  # Without /v1.
    context_tokens: int | None
    keyed: bool

    @property
    def shell_key(self) -> str:
        """The key is never printed. Clients insist on one even where the server wants none."""
        return f'"${KEY_VARIABLE}"' if self.keyed else "none"


def codex(target: Target) -> str:
    lines = [
        "# For ~/.codex/config.toml. The keys before the table go above any table already there.",
        f'model = "{NAME}"',
        f'model_provider = "{NAME}"',
        'web_search = "disabled"',
        *([f"model_context_window = {target.context_tokens}"] if target.context_tokens else []),
        "",
        f"[model_providers.{NAME}]",
        f'name = "{NAME}"',
        f"base_url = {json.dumps(f'{target.root}/v1', ensure_ascii=False)}",
        'wire_api = "responses"',
        *([f'env_key = "{KEY_VARIABLE}"'] if target.keyed else []),
    ]
    return "\n".join(lines)


def opencode(target: Target) -> str:
    options = {"baseURL": f"{target.root}/v1"} | (
        {"apiKey": f"{{env:{KEY_VARIABLE}}}"} if target.keyed else {}
    )
    context = target.context_tokens
    model = {"limit": {"context": context, "output": context // 4}} if context else {}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {NAME: model}}
    config = json.dumps({"model": f"{NAME}/{NAME}", "provider": {NAME: provider}}, indent=2)
    return f"// For opencode.json, in a project or in ~/.config/opencode.\n{config}"


def claude_code(target: Target) -> str:
    return _exports(
        "claude",
        ANTHROPIC_BASE_URL=shlex.quote(target.root),
        ANTHROPIC_AUTH_TOKEN=target.shell_key,
        ANTHROPIC_MODEL=NAME,
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        **({"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_tokens)} if target.context_tokens else {}),
    )


def python(target: Target) -> str:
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


CLIENTS = {
    "codex": codex,
    "opencode": opencode,
    "claude-code": claude_code,
    **dict.fromkeys(("python", "openai", "anthropic", "langchain", "pydantic-ai", "openai-agents"), python),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("client", choices=CLIENTS, metavar="CLIENT", help=", ".join(CLIENTS))
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1", help="the server (default: %(default)s)")
    parser.add_argument(
        "--context-tokens",
        type=int,
        metavar="N",
        help="the model's context, so that an agent compacts in time",
    )
    parser.add_argument(
        "--with-key",
        action="store_true",
        help=f"make the client send the key in ${KEY_VARIABLE} (default: when that is set)",
    )


def run(args: argparse.Namespace) -> None:
    if args.context_tokens is not None and args.context_tokens < 4:
        raise UserError(f"--context-tokens {args.context_tokens} is too small for any prompt.")
    keyed = args.with_key or bool(os.environ.get(KEY_VARIABLE))
    print(CLIENTS[args.client](Target(_root(args.url), args.context_tokens, keyed)))


def _root(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UserError(f"--url {url!r} is not a URL: {error}") from None
    if parts.scheme not in ("http", "https") or not parts.hostname or not url.isprintable():
        raise UserError(f"--url {url!r} must look like http://127.0.0.1:8080/v1.")
    return url.rstrip("/").removesuffix("/v1")
