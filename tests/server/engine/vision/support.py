import base64
import io
import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from mlx_fill.configs.settings import Settings
from mlx_fill.server.engine.thread import Engine
from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.models.served import ModelBackend
from mlx_fill.server.models.weights import fetch_weights
from mlx_fill.server.values.attachment import Attachment
from mlx_fill.server.values.conversation import Conversation, Message
from mlx_fill.server.values.generation import Limits, Sampling
from tests.server.engine.vision.cases import CASES, REPLY_TOKENS, picture, save
from tests.support.serving import DEFAULTS


@cache
def oracle():
    return dict(np.load(Path(__file__).with_name("oracle.npz")))


def save_case(folder, name):
    return save(folder, CASES[name], json.loads(oracle()[f"{name}.shapes"].item()))


@contextmanager
def seeing(folder, **settings):
    settings = Settings(**DEFAULTS | settings)
    card = ModelCard.read("tiny", folder, settings)
    engine = Engine(fetch_weights(str(folder), settings, None), settings)
    try:
        yield ModelBackend(card, engine, settings.fill)
    finally:
        engine.close()


def as_url(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def message(role, *parts):
    """A part is text, an attachment, or the number of one of the cases' pictures."""
    parts = [Attachment.of("image", source=as_url(picture(p))) if isinstance(p, int) else p for p in parts]
    text = "\n".join(part if isinstance(part, str) else part.mark for part in parts)
    return Message(role, text, attachments=tuple(part for part in parts if not isinstance(part, str)))


def talk(*turns, tokens=REPLY_TOKENS):
    messages = tuple(message(*turn) for turn in turns)
    return Conversation(messages, sampling=Sampling(temperature=0, top_logprobs=20), limits=Limits(tokens))


def best(generation):
    """The highest log probabilities at each position of a reply."""
    return np.array([[top.logprob for top in token.top] for token in generation.tokens])
