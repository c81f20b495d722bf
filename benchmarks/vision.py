"""A new picture's first token, beside mlx-vlm's, and the same picture's again: `python -m benchmarks.vision`.

Ours is timed over HTTP, and mlx-vlm in this process. They take turns, after one picture each to warm up.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

from PIL import Image

from benchmarks import servers
from benchmarks.vision_answers import MODEL, WORD, asking, drawn, encoded
from mlx_fill.server.cli.timing import report
from mlx_fill.server.cli.timing.client import Client, Server
from mlx_fill.server.engine.model.blas import load_openblas
from mlx_fill.server.models.hub import locate


def peer(model: str, side: int) -> Callable[[Image.Image], tuple[float, int]]:
    """Gives mlx-vlm's seconds to a first token, and its prompt's tokens, in our data type and tiling."""
    load_openblas()
    import mlx.core as mx
    import mlx_vlm

    from mlx_fill.server.engine.model.loading import on_cpu

    module, processor = mlx_vlm.load(str(locate(model, weights=True, code=False)))
    if on_cpu():
        module.set_dtype(mx.float32)
    if tile := getattr(processor.image_processor, "max_image_size", None):
        processor.image_processor.do_image_splitting = side > tile["longest_edge"]
    prompt = mlx_vlm.apply_chat_template(processor, module.config, WORD, num_images=1)

    def first_token(picture: Image.Image) -> tuple[float, int]:
        started = time.perf_counter()
        stream = mlx_vlm.stream_generate(module, processor, prompt, image=[picture], max_tokens=1)
        first = next(stream)
        seconds = time.perf_counter() - started
        list(stream)
        mx.synchronize()  # So that nothing of it runs during our turn.
        return seconds, first.prompt_tokens

    return first_token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--pictures", type=int, default=5)
    parser.add_argument("--side", type=int, default=512, help="in pixels")
    args = parser.parse_args()
    theirs, rounds = peer(args.model, args.side), []
    with servers.running(servers.ours(args.model)) as url:
        client = Client(Server("mlx-fill", url, "any"))
        for number in range(args.pictures + 1):
            picture = drawn("red", f"N{number}", args.side)
            body = {"messages": asking(encoded(picture), WORD), "max_tokens": 1}
            rounds.append((theirs(picture), client.ask(body), client.ask(body)))
    peers, news, agains = zip(*rounds[1:], strict=True)
    other = median(seconds for seconds, _ in peers)
    new, again = (median(answer.seconds for answer in answers) for answers in (news, agains))
    tokens, cached = (
        agains[-1].usage["prompt_tokens"],
        agains[-1].usage["prompt_tokens_details"]["cached_tokens"],
    )
    print(report.hardware())
    print(f"mlx-vlm, a new picture:  {other:.2f} s for {peers[-1][1]} tokens")
    print(f"mlx-fill, a new picture: {new:.2f} s for {tokens} tokens, {new / other:.0%} of mlx-vlm's time")
    print(f"mlx-fill, the same again: {again:.3f} s, {new / again:.0f}x sooner, {cached / tokens:.0%} cached")


if __name__ == "__main__":
    main()
