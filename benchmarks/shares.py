"""The share of a typical call that fill writes, in each format: `python -m benchmarks.shares`.

It is a first call on a scripted model, with SmolLM2's vocabulary plus the format's control tokens.
"""

from mlx_fill.configs.format import known_formats
from mlx_fill.parsers.tools import ToolCall
from tests.support.cards import format_card
from tests.support.serving import generate, scripted_backend
from tests.support.talk import ask, tool

TOOLS = [tool("read_file", path="string", limit="integer"), tool("run_shell", command="string")]
CALL = ToolCall("", "read_file", {"path": "src/billing/refunds.py", "limit": 40})

if __name__ == "__main__":
    for format in known_formats():
        card = format_card(format.name)
        with scripted_backend(card.template.oracle().reply([CALL]), card) as backend:
            tally = generate(backend, ask("Read 40 lines of src/billing/refunds.py.", tools=TOOLS)).tally
        asserted, guessed = (
            n / tally.completion_tokens for n in (tally.asserted, sum(tally.accepted.values()))
        )
        print(f"{format.name}\t{asserted:.0%} + {guessed:.0%}")
