"""A streamed tool loop and a typed answer, with pydantic-ai (the package pydantic-ai-slim[openai])."""

import asyncio
import os

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

URL = os.environ.get("MLX_FILL_URL", "http://127.0.0.1:8080/v1")
KEY = os.environ.get("MLX_FILL_API_KEY", "none")


class City(BaseModel):
    name: str
    country: str


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print(f"[get_weather: {city}]")
    return "Sunny, 21 degrees."


async def main():
    model = OpenAIResponsesModel("local", provider=OpenAIProvider(base_url=URL, api_key=KEY))
    async with Agent(model, tools=[get_weather]).run_stream("What is the weather in Lisbon?") as run:
        async for text in run.stream_text(delta=True):
            print(text, end="", flush=True)

    answer = await Agent(model, output_type=City).run("Name the capital of Portugal.")
    print(f"\n{answer.output!r}")


asyncio.run(main())
