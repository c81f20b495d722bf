"""A streamed tool loop and a typed answer, with the openai SDK's Responses API."""

import os

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel

URL = os.environ.get("MLX_FILL_URL", "http://127.0.0.1:8080/v1")
KEY = os.environ.get("MLX_FILL_API_KEY", "none")


class City(BaseModel):
    name: str
    country: str


class WeatherQuery(BaseModel):
    city: str


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print(f"[get_weather: {city}]")
    return "Sunny, 21 degrees."


client = OpenAI(base_url=URL, api_key=KEY)
tools = [pydantic_function_tool(WeatherQuery, name="get_weather", description=get_weather.__doc__)]
items, previous = [{"role": "user", "content": "What is the weather in Lisbon?"}], None
for _ in range(5):
    with client.responses.stream(
        model="local", input=items, tools=tools, previous_response_id=previous
    ) as stream:
        for event in stream:
            if event.type == "response.output_text.delta":
                print(event.delta, end="", flush=True)
        response = stream.get_final_response()
    previous = response.id
    items = [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": get_weather(call.parsed_arguments.city),
        }
        for call in response.output
        if call.type == "function_call"
    ]
    if not items:
        break

answer = client.responses.parse(model="local", input="Name the capital of Portugal.", text_format=City)
print(f"\n{answer.output_parsed!r}")
