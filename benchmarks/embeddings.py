"""Embeds texts of mixed length with mlx-fill and with mlx-vlm's own server, on the same weights and BLAS.

A clone leaves out the packages that only mlx-vlm's server needs, so add them for the run:

    uv run --with 'mlx-audio,mlx[cpu]<0.33,cryptography,python-multipart' python -m benchmarks.embeddings
"""

import argparse
import base64
import random
import statistics
import sys
import time
from pathlib import Path

import httpx
import numpy as np

from benchmarks.servers import ours, running
from mlx_fill.server.models.hub import locate

SENTENCE = "the ferry leaves at nine and rye bread keeps for a week unless storms close our small harbour"


def mixed_texts(count: int) -> list[str]:
    """Like notes and chunks: half have under 40 words, and none over 200, which neither server cuts."""
    rng = random.Random(0)
    lengths = [min(int(rng.lognormvariate(np.log(40), 0.9)) + 1, 200) for _ in range(count)]
    return [" ".join(rng.choices(SENTENCE.split(), k=length)) for length in lengths]


def peer(model: Path) -> list[str]:
    blas = "from mlx_fill.server.engine.model.blas import load_openblas; load_openblas()"
    start = f"{blas}; from mlx_vlm.server.cli import main; main()"
    return [sys.executable, "-c", start, "--host", "127.0.0.1", "--embedding-model", str(model)]


def embed(url: str, model: Path, texts: list[str], per_request: int) -> tuple[float, np.ndarray]:
    """The seconds taken, and the vectors. Like OpenAI's SDK, it asks for base64."""
    vectors = []
    with httpx.Client(timeout=None, trust_env=False) as client:
        started = time.perf_counter()
        for start in range(0, len(texts), per_request):
            body = {"model": str(model), "input": texts[start : start + per_request]}
            reply = client.post(f"{url}/embeddings", json=body | {"encoding_format": "base64"})
            vectors += [
                base64.b64decode(item["embedding"]) for item in reply.raise_for_status().json()["data"]
            ]
        return time.perf_counter() - started, np.array([np.frombuffer(vector, "<f4") for vector in vectors])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="stored in float32")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument(
        "--per-request",
        type=int,
        nargs="+",
        default=[100],
        help="LlamaIndex sends 100. LangChain sends 1000, for which the peer needs several GB on a CPU",
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model, texts = locate(args.model, weights=True, code=False), mixed_texts(args.texts)
    with running(ours(model)) as our_url, running(peer(model)) as peer_url:
        for url in (our_url, peer_url):
            embed(url, model, texts[:4], 4)
        for size in args.per_request:
            rounds = [
                [embed(url, model, texts, size) for url in (our_url, peer_url)] for _ in range(args.rounds)
            ]
            our_seconds, peer_seconds = (
                statistics.median(each[side][0] for each in rounds) for side in (0, 1)
            )
            (_, our_vectors), (_, peer_vectors) = rounds[0]
            print(
                f"{len(texts)} texts, {size} a request: mlx-fill {our_seconds:.2f} s, "
                f"mlx-vlm {peer_seconds:.2f} s, {peer_seconds / our_seconds:.2f}x. "
                f"Vectors differ by {abs(our_vectors - peer_vectors).max():.0e}."
            )


if __name__ == "__main__":
    main()
