"""A streamed tool loop and a typed answer, with openai-agents."""

import asyncio
import os

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from pydantic import BaseModel

URL = os.environ.get("MLX_FILL_URL", "http://127.0.0.1:8080/v1")
KEY = os.environ.get("MLX_FILL_API_KEY", "none")


class City(BaseModel):
    name: str
    country: str


@function_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print(f"[get_weather: {city}]")
    return "Sunny, 21 degrees."


async def main():
    set_tracing_disabled(True)  # Or it uploads each run to OpenAI.
    model = OpenAIResponsesModel("local", AsyncOpenAI(base_url=URL, api_key=KEY))
    run = Runner.run_streamed(
        Agent("forecaster", model=model, tools=[get_weather]), "What is the weather in Lisbon?"
    )
    async for event in run.stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            print(event.data.delta, end="", flush=True)

    answer = await Runner.run(
        Agent("geographer", model=model, output_type=City), "Name the capital of Portugal."
    )
    print(f"\n{answer.final_output!r}")


asyncio.run(main())
