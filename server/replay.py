"""Replays the benchmark's transcript through the real server on a scripted model. Imports MLX."""

from contextlib import closing
from typing import Any

import httpx

from mlx_fill.configs.curves import MAC_CURVES
from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.backend import ModelBackend
from mlx_fill.server.background import serving
from mlx_fill.server.bench import report
from mlx_fill.server.bench.client import Client, Server
from mlx_fill.server.bench.workloads import Round, transcript
from mlx_fill.server.engine.assembly import Weights
from mlx_fill.server.engine.scripted import ScriptedModel, by_prompt
from mlx_fill.server.engine.thread import Engine
from mlx_fill.server.prompt.card import ModelCard
from mlx_fill.server.prompt.hub import locate
from mlx_fill.server.startup import default_model


def replay(model: str) -> str:
    model = model or default_model()
    card = ModelCard.read(model, locate(model, weights=False, code=False), Settings())
    results = {curve: [[_play(card, curve)]] for curve in MAC_CURVES}
    played = {name: (report.answers(results[name][0]), curve) for name, curve in MAC_CURVES.items()}
    return (
        f"A replay on a scripted model, with the tokenizer and template of {model}.\n\n"
        f"{report.fill(results, 0)}\n\n{report.estimates(played, 'Against plain decoding')}"
    )


def _play(card: ModelCard, curve: str) -> Round:
    settings = Settings.model_validate({"port": 0, "cost_curve": curve})
    replies: dict[str, str] = {}
    engine = Engine(lambda: Weights(ScriptedModel(card.vocabulary(), by_prompt(replies))), settings)
    answers = []
    with (
        closing(ModelBackend(card, engine, settings.fill)) as backend,
        serving(backend, settings) as (url, _),
    ):
        client = Client(Server("replay", url, card.name))
        for request, turn in transcript():
            request |= {"reasoning_effort": "medium"}
            rendered = httpx.post(f"{url}/chat/completions/render", json=request, trust_env=False)
            replies.clear()
            replies[rendered.json()["prompt"]] = _spell(card, turn)
            answers.append(client.ask(request))
            called = [call["function"]["name"] for call in answers[-1].calls]
            if called != ([turn["tool"]] if "tool" in turn else []):
                raise UserError(f"The transcript does not replay under the template of {card.name}.")
    return Round(0, answers)


def _spell(card: ModelCard, turn: dict[str, Any]) -> str:
    calls = [ToolCall("", turn["tool"], turn["arguments"])] if "tool" in turn else []
    oracle = card.template.oracle(card.template.thinking.options("medium"))
    text = oracle.reply(calls, turn.get("content", ""), turn["reasoning"]) or ""
    return text if turn["reasoning"] in text else f"<think>\n{turn['reasoning']}\n</think>\n\n{text}"
