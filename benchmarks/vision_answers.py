"""A real model reads generated pictures through both SDKs: `python -m benchmarks.vision_answers [MODEL]`."""

import base64
import io
import sys
from functools import partial

import anthropic
import openai
from PIL import Image, ImageDraw, ImageFont

from benchmarks import servers

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORD, COLOUR = "What word is written in the picture?", "What colour is the circle?"


def drawn(colour: str, word: str, side: int = 512) -> Image.Image:
    """A disc above a word."""
    picture = Image.new("RGB", (side, side), "white")
    pen = ImageDraw.Draw(picture)
    pen.circle((side / 2, side / 3), side / 4, colour)
    pen.text((side / 2, side * 0.8), word, "black", ImageFont.load_default(side / 5), anchor="mm")
    return picture


def encoded(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def asking(data: str, question: str) -> list[dict]:
    """In chat completions' words."""
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]


def through_openai(url: str, data: str, question: str) -> str:
    client = openai.OpenAI(base_url=url, api_key="none")
    reply = client.chat.completions.create(
        model="any", messages=asking(data, question), temperature=0, max_tokens=12, reasoning_effort="none"
    )
    return reply.choices[0].message.content


def through_anthropic(url: str, data: str, question: str, from_tool: bool = False) -> str:
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    history = []
    if from_tool:
        call = {"type": "tool_use", "id": "a", "name": "screenshot", "input": {}}
        history = [
            {"role": "user", "content": "Take a screenshot."},
            {"role": "assistant", "content": [call]},
        ]
        image = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    messages = [*history, {"role": "user", "content": [image, {"type": "text", "text": question}]}]
    client = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="none")
    reply = client.messages.create(
        model="any", messages=messages, max_tokens=12, extra_body={"temperature": 0}
    )
    return "".join(block.text for block in reply.content if block.type == "text")


def main() -> None:
    ways = {
        "openai": through_openai,
        "anthropic": through_anthropic,
        "anthropic, in a tool's result": partial(through_anthropic, from_tool=True),
    }
    wrong = 0
    with servers.running(servers.ours(sys.argv[1] if sys.argv[1:] else MODEL)) as url:
        for colour, word in (("red", "HELLO"), ("blue", "TIGER")):
            data = encoded(drawn(colour, word))
            for way, ask in ways.items():
                for question, expected in ((WORD, word), (COLOUR, colour)):
                    answer = ask(url, data, question)
                    is_right = expected.lower() in answer.lower()
                    wrong += not is_right
                    print(f"{'right' if is_right else 'WRONG'}  {way}: {expected} -> {answer!r}", flush=True)
    sys.exit(wrong)


if __name__ == "__main__":
    main()
