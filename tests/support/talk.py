"""Short ways to write conversations."""

from mlx_fill.parsers.tools import Tool
from mlx_fill.server.values.conversation import Conversation, Message
from mlx_fill.server.values.generation import Limits, Sampling


def ask(*messages, tools=(), max_tokens=None, stop=(), sampling=None, **fields):
    """A plain string is a user message."""
    messages = tuple(Message("user", m) if isinstance(m, str) else m for m in messages)
    limits = Limits(max_tokens, tuple(stop))
    return Conversation(
        messages, tools=tuple(tools), limits=limits, sampling=sampling or Sampling(), **fields
    )


def tool(name, closed=False, optional=(), description="", **types):
    """Each keyword is an argument, with a type's name or a whole schema."""
    properties = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in types.items()}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [key for key in types if key not in optional],
    }
    return Tool(name, description, schema | ({"additionalProperties": False} if closed else {}))


def picture(tokens):
    """Asserted tokens in [], guessed ones in {}, decoded ones bare."""
    frames = {"asserted": "[{}]", "guessed": "{{{}}}", "decoded": "{}"}
    text = "".join(frames[token.origin].format(token.piece.decode(errors="replace")) for token in tokens)
    return text.replace("][", "").replace("}{", "")


def asserted(tokens):
    return b"".join(token.piece for token in tokens if token.origin == "asserted").decode()


def filled_text(tokens):
    return b"".join(token.piece for token in tokens if token.origin != "decoded").decode()
