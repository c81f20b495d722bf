"""From a conversation to the constraint on each of its replies. Compiled grammars are cached."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mlx_fill.fill.lru import Lru, digest
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import Position, Section
from mlx_fill.parsers.grammar.lark import ANY, Unenforceable
from mlx_fill.parsers.grammar.turn import TurnGrammar
from mlx_fill.parsers.schema import Schema
from mlx_fill.parsers.tools import Tool
from mlx_fill.server.engine.constraint import Ban, GrammarConstraint, Terms
from mlx_fill.server.engine.matcher import Lexicon, Matcher, MatcherError
from mlx_fill.server.prompt.card import ModelCard
from mlx_fill.server.prompt.conversation import AnswerSchema, Conversation, RequestError

_GRAMMARS = 64
_GRAMMAR_CHARACTERS = 2_000_000  # Compiled, each takes about 100 bytes.
_THOUGHT = "Pondering"


class Constraints:
    def __init__(self, card: ModelCard, vocabulary: Vocabulary) -> None:
        format, template = card.detection.format, card.template
        eos = [text for text, token in vocabulary.control.items() if token in vocabulary.eos]
        self._grammar = grammar = TurnGrammar(format, frozenset(vocabulary.control), eos)
        self._lexicon = Lexicon(vocabulary, grammar.spellings)
        self._compiled: Lru[list[Matcher]] = Lru(_GRAMMAR_CHARACTERS, _weight, _GRAMMARS)
        self._left_open = re.compile(grammar.left_open().encode())
        # Every format has reasoning markers, so only the template tells whether this model uses them.
        sample = template.oracle(template.thinking.on).reply(content="Yes.", reasoning=_THOUGHT) or ""
        markers = [marker.strip() for marker in (*format.reasoning.open, *format.reasoning.close)]
        self._thinks = bool(format.reasoning.open) and any(
            m in template.source or m in sample for m in markers
        )
        self._closes = [marker.strip() for marker in format.reasoning.close]
        gap = re.search(rf"{_THOUGHT}(\s*)", sample)
        closer = next(iter((*self._closes, *format.content.open)), "")
        self._closer = grammar.spell((gap[1] if gap and closer else "") + closer).encode()

    def prepare(
        self, conversation: Conversation, tail: str
    ) -> Callable[[Position], GrammarConstraint | None]:
        """Gives the maker of each choice's constraint, from a parser's position. Raises `RequestError`."""
        terms = self._terms(conversation, tail) if conversation.text is None else None
        begun = conversation.messages[-1].content if conversation.continue_final else ""

        def constraint(position: Position) -> GrammarConstraint | None:
            if not terms:
                return None
            spelled = self._grammar.spell(tail).encode()
            made = GrammarConstraint(self._lexicon, terms, position, spelled, begun.encode())
            if terms.eager and position.section is Section.CONTENT and not made.bound:
                raise RequestError(
                    "The message to continue is not the start of JSON that fits response_format.", "messages"
                )
            return made

        return constraint

    def _terms(self, conversation: Conversation, tail: str) -> Terms | None:
        grammar, choice, tools = self._grammar, conversation.tool_choice, conversation.callable_tools
        forced, budget = choice.mode == "required", conversation.thinking_budget
        answer = None if forced else conversation.answer
        eager = forced or answer is not None
        banned = grammar.call_openers() if conversation.tools and not tools else ""
        if not (tools or eager or banned or budget is not None):
            return None
        continued = conversation.continue_final and bool(conversation.messages[-1].content)
        settled = continued or conversation.effort == "none" or any(close in tail for close in self._closes)
        # A call that is drafted in reasoning has no grammar, and would become real if the turn ended there.
        exact = bool(tools) and (not choice.parallel or any(tool.strict for tool in tools))
        return Terms(
            starts=re.compile((grammar.reasoning_ends() if eager else grammar.call_starts()).encode()),
            calls=self._calls(tools, choice.parallel, forced) if tools else (),
            answer=self._answer(answer, fixed=not continued) if answer else None,
            opening=self._fixed(grammar.reasoning()) if eager and self._thinks and not settled else None,
            eager=eager,
            parallel=choice.parallel,
            ban=Ban(re.compile(banned.encode()), self._without(banned)) if banned else None,
            closer=self._closer,
            escapes=re.compile(grammar.escapes().encode()) if self._closer and (eager or exact) else None,
            budget=budget if self._closer else None,
            forgiven=partial(self._forgiven, tools),
        )

    def _forgiven(self, tools: Sequence[Tool], text: bytes, position: Position) -> bool:
        """A model that forgot to close its last string would otherwise be kept inside it."""
        tool = next((tool for tool in tools if tool.name == position.tool and not tool.strict), None)
        if not (tool and position.key and self._left_open.search(text)):
            return False
        schema = Schema.of(tool.parameters)
        is_text = schema.member(position.key).types() == {"string"}
        return is_text and schema.keys().required <= {*position.keys, position.key}

    def _calls(self, tools: Sequence[Tool], parallel: bool, forced: bool) -> list[Matcher]:
        def write(loosely: bool) -> list[str]:
            kept = [replace(tool, parameters={}) if loosely and not tool.strict else tool for tool in tools]
            return self._grammar.calls(kept, parallel, forced)

        return self._compile([tools, parallel, forced], write, "tools")

    def _answer(self, answer: AnswerSchema, fixed: bool) -> Matcher:
        def write(loosely: bool) -> list[str]:
            schema = {} if loosely and not answer.strict else answer.schema
            return [self._grammar.answer(schema, answer.strict, fixed)]

        return self._compile([answer, fixed], write, "response_format")[0]

    def _compile(self, source: object, write: Callable[[bool], list[str]], param: str) -> list[Matcher]:
        def make() -> list[Matcher]:
            # Schemas too large for a grammar are dropped, unless they are strict.
            for loosely in (False, True):
                try:
                    return [self._lexicon.compile(text) for text in write(loosely)]
                except (Unenforceable, MatcherError) as error:
                    failure = error
            raise RequestError(
                f"This cannot be enforced strictly: {failure}. Remove that, or set strict to false.", param
            ) from failure

        return self._compiled.fetch(digest(source), make)

    def _without(self, regex: str) -> Matcher:
        return self._fixed(f"start: TEXT\nTEXT: /{ANY}/ & ~/{ANY}{regex}{ANY}/")

    def _fixed(self, grammar: str) -> Matcher:
        return self._compiled.fetch(grammar, lambda: [self._lexicon.compile(grammar)])[0]


def _weight(matchers: list[Matcher]) -> int:
    """Even the largest grammar stays for the next turn, with room beside it."""
    return min(sum(matcher.characters for matcher in matchers), _GRAMMAR_CHARACTERS // 2)
