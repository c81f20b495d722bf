"""A streamed tool loop and a typed answer, with the anthropic SDK."""

import os

from anthropic import Anthropic, beta_tool
from pydantic import BaseModel

URL = os.environ.get("MLX_FILL_URL", "http://127.0.0.1:8080/v1")
KEY = os.environ.get("MLX_FILL_API_KEY", "none")


class City(BaseModel):
    name: str
    country: str


@beta_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print(f"[get_weather: {city}]")
    return "Sunny, 21 degrees."


client = Anthropic(base_url=URL.removesuffix("/v1"), api_key=KEY)
question = [{"role": "user", "content": "What is the weather in Lisbon?"}]
for stream in client.beta.messages.tool_runner(
    model="local", max_tokens=500, messages=question, tools=[get_weather], stream=True, max_iterations=5
):
    for text in stream.text_stream:
        print(text, end="", flush=True)

question = [{"role": "user", "content": "Name the capital of Portugal."}]
answer = client.messages.parse(model="local", max_tokens=500, messages=question, output_format=City)
print(f"\n{answer.parsed_output!r}")
