"""A streamed tool loop that ends in a typed answer, with LangGraph (langgraph and langchain-openai)."""

import os

from langchain_core.messages import AIMessageChunk
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import BaseModel

URL = os.environ.get("MLX_FILL_URL", "http://127.0.0.1:8080/v1")
KEY = os.environ.get("MLX_FILL_API_KEY", "none")


class City(BaseModel):
    name: str
    country: str


class State(MessagesState):
    city: City


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print(f"[get_weather: {city}]")
    return "Sunny, 21 degrees."


def work(state: State):
    return {"messages": [model.bind_tools([get_weather]).invoke(state["messages"])]}


def conclude(state: State):
    # The history ends with the model's own reply, and the typed answer is a new turn after it.
    return {"city": model.with_structured_output(City).invoke(state["messages"])}


model = ChatOpenAI(model="local", base_url=URL, api_key=KEY)
graph = StateGraph(State).add_node(work).add_node("tools", ToolNode([get_weather])).add_node(conclude)
graph.add_edge(START, "work").add_edge("tools", "work")
graph.add_conditional_edges("work", tools_condition, {"tools": "tools", "__end__": "conclude"})

question = {"messages": [("user", "What is the weather in Lisbon?")]}
for mode, event in graph.compile().stream(
    question, {"recursion_limit": 12}, stream_mode=["messages", "values"]
):
    if mode == "values":
        state = event
    elif isinstance(event[0], AIMessageChunk) and event[1]["langgraph_node"] == "work":
        print(event[0].text, end="", flush=True)

print(f"\n{state['city']!r}")
