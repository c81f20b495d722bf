"""Index notes, retrieve, rerank and answer with a tool call, with LangChain and four models on one port.

mlx-fill serve --config docs/examples/retrieval/models.toml
"""

import os

import httpx
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

URL = os.environ.get("MLX_FILL_URL", "http://127.0.0.1:8080/v1")
KEY = os.environ.get("MLX_FILL_API_KEY", "none")

NOTES = [
    "The spare key is under the blue flowerpot.",
    "The car is due for its service in March.",
    "Ana's birthday is on the ninth of June.",
    "The bicycle's lock opens with the code 4172.",
    "The guest network's password is on the fridge.",
]

# Without the last argument, LangChain would send the token ids of OpenAI's tokenizer in place of text.
embeddings = OpenAIEmbeddings(model="embedder", base_url=URL, api_key=KEY, check_embedding_ctx_length=False)
index = InMemoryVectorStore.from_texts(NOTES, embeddings)


@tool
def get_note(topic: str) -> str:
    """Get the note about a topic."""
    found = [note.page_content for note in index.similarity_search(topic, k=3)]
    body = {"model": "reranker", "query": topic, "documents": found, "top_n": 1}
    reply = httpx.post(f"{URL}/rerank", json=body, headers={"Authorization": f"Bearer {KEY}"}, timeout=60)
    best = found[reply.raise_for_status().json()["results"][0]["index"]]
    print(f"[get_note: {topic}] {best}")
    return best


main = ChatOpenAI(model="main", base_url=URL, api_key=KEY, temperature=0, max_tokens=1000)
model = main.bind_tools([get_note], strict=True)
messages = [HumanMessage("Get the note about the spare key.")]
for _ in range(5):
    message = model.invoke(messages)
    if not message.tool_calls:
        break
    messages += [message, *map(get_note.invoke, message.tool_calls)]
print(message.text)

small = ChatOpenAI(model="small", base_url=URL, api_key=KEY, temperature=0, max_tokens=24)
print("Reworded:", small.invoke(f"Rewrite this sentence to be more friendly: {message.text}").text)
