"""A streamed tool loop and a typed answer, with the openai SDK's chat completions."""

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
messages = [{"role": "user", "content": "What is the weather in Lisbon?"}]
for _ in range(5):
    with client.chat.completions.stream(model="local", messages=messages, tools=tools) as stream:
        for event in stream:
            if event.type == "content.delta":
                print(event.delta, end="", flush=True)
        message = stream.get_final_completion().choices[0].message
    if not message.tool_calls:
        break
    messages.append(message)
    for call in message.tool_calls:
        result = get_weather(call.function.parsed_arguments.city)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

question = [{"role": "user", "content": "Name the capital of Portugal."}]
answer = client.chat.completions.parse(model="local", messages=question, response_format=City)
print(f"\n{answer.choices[0].message.parsed!r}")
