"""A streamed tool loop and a typed answer, with LangChain (the package langchain-openai)."""

import os

from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

URL = os.environ.get("MLX_FILL_URL", "http://127.0.0.1:8080/v1")
KEY = os.environ.get("MLX_FILL_API_KEY", "none")


class City(BaseModel):
    name: str
    country: str


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print(f"[get_weather: {city}]")
    return "Sunny, 21 degrees."


model = ChatOpenAI(model="local", base_url=URL, api_key=KEY)
messages = [HumanMessage("What is the weather in Lisbon?")]
for _ in range(5):
    message = AIMessageChunk("")
    for chunk in model.bind_tools([get_weather]).stream(messages):
        print(chunk.text, end="", flush=True)
        message += chunk
    if not message.tool_calls:
        break
    messages += [message, *map(get_weather.invoke, message.tool_calls)]

print(f"\n{model.with_structured_output(City).invoke('Name the capital of Portugal.')!r}")
