"""What a constraint costs for each token, and what its grammar costs to compile.

From the project's root: python -m benchmarks.masks [MODEL]    (only the model's tokenizer is loaded)
"""

import platform
import sys
import time
from dataclasses import replace

from transformers import AutoTokenizer

from mlx_fill.parsers import Parser
from mlx_fill.parsers.tools import Tool
from mlx_fill.server.models.hub import locate
from mlx_fill.server.reply.constraint import Phase
from mlx_fill.server.reply.terms import Constraints
from mlx_fill.server.values.conversation import AnswerSchema, Conversation, Message
from tests.parsers.support import written
from tests.support.cards import SMALL_MODEL, make_card, own_template

CODE = 'def depth(port):\n    return tables["tide"][port] if 0 < len(port) else None  # in metres\n'
PROSE = "The ebb begins at noon, so we should leave well before it.\n" * 20
SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "line": {"type": "integer"}, "text": {"type": "string"}},
    "required": ["path", "text"],
}
TOOLS = tuple(Tool(f"save_{number}", parameters=SCHEMA, strict=True) for number in range(50))
CALL = ("save_7", {"path": "src/tide.py", "line": 12, "text": CODE * 5})
ANSWER = '{"path": "src/tide.py", "line": 12, "text": "The ebb begins at noon, so we leave before it."}'


def main() -> None:
    model = sys.argv[1] if sys.argv[1:] else SMALL_MODEL
    tokenizer = AutoTokenizer.from_pretrained(locate(model, weights=False, code=False))
    ask = Conversation((Message("user", "Go."),))
    cases = [("prose, 50 tools", "hermes", replace(ask, tools=TOOLS), PROSE)]
    cases += [
        (f"{name}, 50 tools", name, cases[0][2], written(name, CALL)) for name in ("hermes", "qwen_xml")
    ]
    cases += [("JSON answer", "hermes", replace(ask, answer=AnswerSchema(SCHEMA)), ANSWER)]
    print(f"{platform.machine()} {platform.system()}, {len(tokenizer)} tokens; milliseconds of CPU time")
    print(f"{'':20}{'compile':>9}{'a token':>9}{'a mask':>9}{'worst':>9}")
    for title, name, conversation, text in cases:
        card = make_card(own_template(name), tokenizer=tokenizer)
        vocabulary = card.vocabulary()
        constraints = Constraints(card.detection.format, card.template, vocabulary)
        began = time.process_time()
        constrain = constraints.prepare(conversation, "")
        compiled = time.process_time() - began
        steps: list[list[float]] = [[], []]
        for masked, seconds in enumerate(steps):
            parser = Parser(card.detection.format, conversation.tools)
            constraint = constrain(parser.position)
            assert constraint
            for token in vocabulary.encode(text):
                began = time.process_time()
                assert constraint.allows(token)
                if (
                    masked and constraint.phase is Phase.BOUND
                ):  # A mask is needed only where the model strays.
                    assert constraint.mask()[token]
                pieces, spent = constraint.consume(token), time.process_time() - began
                parser.feed(b"".join(piece for piece, _ in pieces).decode())
                began = time.process_time()
                constraint.follow(parser.position)
                seconds.append(spent + time.process_time() - began)
        figures = (compiled, *(sum(seconds) / len(seconds) for seconds in steps), max(steps[1]))
        print(f"{title:20}" + "".join(f"{1000 * figure:9.3f}" for figure in figures))


if __name__ == "__main__":
    main()
