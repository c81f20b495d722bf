"""The soak's requests for a server with a model of every kind, under a budget that makes them take turns."""

import random
from contextlib import suppress

import httpx
import numpy as np
from PIL.PngImagePlugin import PngInfo

from tests.server.api.support import CHAT, DIALECTS, RESPONSES, asking, whole
from tests.server.api.test_images import DAMAGED, body, image, user
from tests.server.engine.vision.cases import picture
from tests.server.engine.vision.support import as_url
from tests.support.encoders import TEXTS

KINDS = {"image": 35, "embeddings": 20, "rerank": 15, "swap": 15, "disconnect": 10, "damaged": 5}
VARIANTS = 6  # Of each kind of question. Each has its own answer.
LETTERS = dict.fromkeys(range(64, 90), 100)  # A bias, without which a random model's bytes are seldom text.


def showing(path: str, variant: int, number: int) -> dict:
    """Each number makes a new file of the variant's pixels, which no cache has seen."""
    stamp = PngInfo()
    stamp.add_text("number", str(number))
    url = as_url(picture(variant, (64 + 16 * variant, 64)), pnginfo=stamp)
    fields = {"temperature": 0, "logit_bias": LETTERS, "max_tokens": 4, "max_output_tokens": 4}
    return body(path, user(image(path, url))) | fields


def answer(http: httpx.Client, kind: str, path: str, variant: int, number: int) -> list[float]:
    """Numbers that tell this reply from that to any other variant."""
    texts = TEXTS[: variant + 1]
    if kind == "embeddings":
        return [
            x for row in whole(http, "/v1/embeddings", {"input": texts})["data"] for x in row["embedding"]
        ]
    if kind == "rerank":
        ranked = whole(http, "/v1/rerank", {"query": texts[-1], "documents": texts})["results"]
        return [result["relevance_score"] for result in ranked]
    if kind == "swap":
        path, request = CHAT, asking(CHAT, str(variant), model="ab"[variant % 2], max_tokens=2, temperature=0)
    else:
        request = showing(path, variant, number)
    if path == CHAT:
        (choice,) = whole(http, path, request | {"logprobs": True})["choices"]
        return [token["logprob"] for token in choice["logprobs"]["content"]]
    reply = whole(http, path, request)
    (part,) = (reply["output"][0] if path == RESPONSES else reply)["content"]
    usage = reply["usage"]
    return [*part["text"].encode(), usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)]


class Questions:
    """Each is first asked alone. Under load it must get the same answer."""

    def __init__(self, http: httpx.Client) -> None:
        self._http = http
        self._alone = {
            (kind, path, variant): answer(http, kind, path, variant, -1)
            for kind in ("image", "embeddings", "rerank", "swap")
            for path in DIALECTS
            for variant in range(VARIANTS)
        }

    def attempt(self, number: int) -> str:
        """The request's kind, or what went wrong with it."""
        rng, http = random.Random(number), self._http
        (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
        path, variant = rng.choice(DIALECTS), rng.randrange(VARIANTS)
        try:
            if kind == "disconnect":
                # Few files: the pixels of those that are never read wait in a cache that takes long to fill.
                path, request = rng.choice(
                    [(path, showing(path, variant, -2)), ("/v1/embeddings", {"input": TEXTS[:6] * 50})]
                )
                with suppress(httpx.ReadTimeout):
                    http.post(path, json=request, timeout=httpx.Timeout(60, read=rng.uniform(0.01, 0.3)))
            elif kind == "damaged":
                response = http.post(path, json=body(path, user(image(path, DAMAGED))))
                assert response.status_code == 400, response.text
            else:
                got = answer(http, kind, path, variant, number)
                np.testing.assert_allclose(got, self._alone[kind, path, variant], atol=1e-4)
        except AssertionError as error:
            return f"WRONG: {kind} {number} on {path}: {error!s:.300}"
        return kind
