"""A parser and a constraint driven as the engine drives them, on a small vocabulary and with no model."""

import codecs
import json
import random
import re
from functools import cache

import numpy as np
from jsonschema import Draft202012Validator

from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers import Parser
from mlx_fill.parsers.detect import detect_format
from mlx_fill.parsers.events import CallEnd, Section
from mlx_fill.parsers.message import collect
from mlx_fill.parsers.read.syntax import strings_of
from mlx_fill.server.prompt.template.chat_template import ChatTemplate
from mlx_fill.server.reply.constraint import Phase
from mlx_fill.server.reply.terms import Constraints
from mlx_fill.server.values.conversation import Conversation, Message
from tests.parsers.support import FORMATS, TEMPLATES

_EOS = ("<|im_end|>", "<|call|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_msg|>", "<|END_OF_TURN_TOKEN|>")
_CONTROL = re.compile(
    r"""<[|｜][^<>\s]+[|｜]>|<\|\w+>|<\w+\|>|｜DSML｜|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\[|</?((mm:)?think|tool_call|arg_\w+)>"""
)
# Tokens that straddle the parts of a call, as real ones do.
_MERGED = [
    '{"',
    '":',
    '",',
    ' "',
    '"}',
    "}}",
    "</",
    ">\n",
    "><",
    '">',
    "\n\n",
    ">{",
    "',",
    "')",
    "name",
    "é",
    "🌊",
]


def control_tokens(format):
    """What a model of this format might have as control tokens."""
    return sorted({found[0] for text in strings_of(format) for found in _CONTROL.finditer(text)})


class Rig:
    def __init__(self, path, control=True, derived=False):
        self.template = ChatTemplate(path.read_text(encoding="utf-8"))
        self.oracle = self.template.oracle()
        detection = detect_format(self.oracle, [] if derived else list(FORMATS.values()))
        self.format = detection.format
        self.control = frozenset([*_EOS, *control_tokens(self.format) * control])
        words = sorted([*self.control, *_MERGED], key=lambda word: (-len(word), word))
        pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in words]
        ids = {piece: token for token, piece in enumerate(pieces)}
        split = re.compile(b"|".join(map(re.escape, pieces[256:])) + b"|.", re.DOTALL)
        spans = re.compile(f"({'|'.join(re.escape(word) for word in words if word in self.control)})")
        self.vocabulary = Vocabulary(
            pieces,
            lambda text: [ids[piece] for span in spans.split(text) for piece in split.findall(span.encode())],
            {text: ids[text.encode()] for text in self.control},
            [ids[text.encode()] for text in _EOS],
        )
        self.constraints = Constraints(self.format, self.template, self.vocabulary)

    def start(self, tail="", **fields):
        return Run(self, Conversation(**{"messages": (Message("user", "Go."),)} | fields), tail)


@cache
def rig(name, control=True):
    return Rig(TEMPLATES / f"{name}.jinja", control)


class Run:
    def __init__(self, rig, conversation, tail):
        self.vocabulary = rig.vocabulary
        self.parser = Parser(rig.format, conversation.callable_tools, prompt_tail=tail, special=rig.control)
        self.constraint = rig.constraints.prepare(conversation, tail)(self.parser.position)
        self.written, self.events, self.ended, self.bound = [], [], False, False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def text(self):
        return self.vocabulary.decode(self.written)

    @property
    def message(self):
        assert all(event.complete for event in self.events if isinstance(event, CallEnd)), self.text
        return collect(self.events)

    def write(self, token):
        if self.constraint.phase is Phase.BOUND and self.parser.position.section is Section.CALL:
            self.bound = True
        self.ended = token in self.vocabulary.eos
        for piece, is_control in (
            self.constraint.finish(True) if self.ended else self.constraint.consume(token)
        ):
            self.events += self.parser.feed(self._decoder.decode(piece), is_control)
        if self.ended:
            self.events += self.parser.finish()
        else:
            self.written.append(token)
            self.constraint.follow(self.parser.position)

    def accepts(self, text):
        """Write the text as far as it is allowed, or until an EOS token. True if nothing is overruled."""
        overruled = self.constraint.overruled
        for token in self.vocabulary.encode(text):
            if not self.constraint.allows(token):
                self.refused = token
                return False
            self.write(token)
            if self.ended:
                break
        return self.constraint.overruled == overruled

    def next_pieces(self):
        """What is allowed, after a refusal."""
        return {
            self.vocabulary.pieces[token].decode(errors="replace")
            for token in np.flatnonzero(self.constraint.overrule(self.refused))
        }

    def ramble(self, seed, limit=3000):
        """Write tokens at random, with a liking for punctuation and markup, so that strings end."""
        chance = random.Random(seed)
        liked = np.array(
            [
                1.0 if piece.isalnum() else 0.05 if max(piece) > 127 or piece.isspace() else 3.0
                for piece in self.vocabulary.pieces
            ]
        )
        liked[list(self.vocabulary.control_ids)] = 10
        while not self.ended and len(self.written) < limit:
            [token] = chance.choices(range(len(liked)), liked.tolist())
            if not self.constraint.allows(token):
                allowed = np.flatnonzero(self.constraint.overrule(token))
                [token] = chance.choices(allowed.tolist(), liked[allowed].tolist())
            self.write(token)
        return self


def assert_valid(text, schema, context):
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    assert not [error.message for error in validator.iter_errors(json.loads(text))], context


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 5}
# Every value is bounded, so that a reply which is written at random comes to an end.
SCHEMAS = [
    closed(
        port=SHORT,
        days={"type": "integer", "minimum": -3, "maximum": 40},
        unit={"enum": ["m", "f t", 'a"<b&', 7]},
    ),
    closed(
        ["code"],
        code={"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$|^none$"},
        wet={"type": "boolean"},
        day={"type": "string", "format": "date"},
    ),
    closed(
        depth={"anyOf": [{"type": "number", "exclusiveMinimum": 0.5, "maximum": 9}, {"type": "null"}]},
        tag={"type": ["string", "null"], "minLength": 2, "maxLength": 4},
    ),
    closed(
        either={
            "anyOf": [SHORT, {"type": "integer", "minimum": 10, "maximum": 99}, closed(a={"const": True})]
        }
    ),
    closed(tree={"$ref": "#/$defs/Node"})
    | {
        "$defs": {
            "Node": closed(
                ["name"], name=SHORT, kids={"type": "array", "items": {"$ref": "#/$defs/Node"}, "maxItems": 1}
            )
        }
    },
    closed(
        pair={
            "type": "array",
            "prefixItems": [SHORT, {"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 50}],
            "items": False,
            "minItems": 2,
        },
        list={"type": "array", "items": {"enum": [1, "x"]}, "minItems": 1, "maxItems": 3},
    ),
    closed(
        shape={
            "oneOf": [closed(kind={"const": "dot"}), closed(kind={"const": "box"}, side={"type": "number"})]
        },
        fixed={"const": {"a": [1, "b"]}},
    ),
    closed(both={"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]}, empty=closed()),
    closed(),
]
