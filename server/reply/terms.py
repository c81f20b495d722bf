"""From a conversation to the constraint on each of its replies. Compiled grammars are cached."""

import re
from collections.abc import Callable, Sequence

from mlx_fill.configs.format import Format
from mlx_fill.configs.lru import Lru, digest
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import Position, Section
from mlx_fill.parsers.grammar.landmarks import Landmarks
from mlx_fill.parsers.grammar.lark import ANY, Unenforceable
from mlx_fill.parsers.grammar.turn_grammar import TurnGrammar
from mlx_fill.parsers.sentinels import CONTENT, REASONING
from mlx_fill.parsers.tools import Tool
from mlx_fill.server.prompt.template.chat_template import ChatTemplate
from mlx_fill.server.reply.constraint import Ban, Constraint, Grammar, Phase, ReasoningTerms, Terms
from mlx_fill.server.reply.matcher import Lexicon, Matcher, MatcherError
from mlx_fill.server.reply.mending.numbers import Numbers
from mlx_fill.server.values.conversation import AnswerGrammar, AnswerSchema, Conversation, RequestError

_GRAMMARS = 64
_GRAMMAR_CHARACTERS = 2_000_000  # Compiled, each takes about 100 bytes.


class Constraints:
    def __init__(self, format: Format, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        eos = [text for text, token in vocabulary.control.items() if token in vocabulary.eos]
        self._grammar = grammar = TurnGrammar(format, frozenset(vocabulary.control), eos)
        self._lexicon = Lexicon(vocabulary, grammar.spellings)
        self._compiled: Lru[Grammar] = Lru(_GRAMMAR_CHARACTERS, _weight, _GRAMMARS)
        # Every format has reasoning markers, so only the template tells whether this model uses them.
        sample = template.oracle(template.thinking.on).reply(content=CONTENT, reasoning=REASONING) or ""
        markers = [marker.strip() for marker in (*format.reasoning.open, *format.reasoning.close)]
        self._thinks = bool(format.reasoning.open) and any(
            m in template.source or m in sample for m in markers
        )
        self._closes = [marker.strip() for marker in format.reasoning.close]
        gap = re.search(rf"{re.escape(REASONING)}(\s*)", sample)
        closer = next(iter((*self._closes, *format.content.open)), "")
        self._closer = grammar.spell((gap[1] if gap and closer else "") + closer).encode()

    def prepare(self, conversation: Conversation, tail: str) -> Callable[[Position], Constraint | None]:
        """Gives the maker of each choice's constraint, from a parser's position. Raises `RequestError`."""
        terms = self._terms(conversation, tail)
        begun = conversation.messages[-1].content if conversation.continue_final else ""

        def constraint(position: Position) -> Constraint | None:
            if not terms:
                return None
            made = Constraint(
                self._lexicon, terms, position, self._grammar.spell(tail).encode(), begun.encode()
            )
            if terms.answer and position.section is Section.CONTENT and made.phase is not Phase.BOUND:
                raise RequestError(
                    "The message to continue is not the start of an answer that fits response_format.",
                    "messages",
                )
            return made

        return constraint

    def _terms(self, conversation: Conversation, tail: str) -> Terms | None:
        grammar, tools, chat = self._grammar, conversation.callable_tools, bool(conversation.messages)
        forced = conversation.tool_choice.mode == "required"
        wanted = None if forced else conversation.grammar or conversation.answer
        eager = forced or wanted is not None
        enforced = frozenset(tool.name for tool in tools if tool.strict or forced)
        banned = grammar.call_openers() if conversation.known_tools and not tools else ""
        thinks = chat and self._thinks
        if not (enforced or eager or banned or thinks or conversation.thinking_budget is not None):
            return None
        continued = conversation.continue_final and bool(conversation.messages[-1].content)
        settled = continued or conversation.effort == "none" or any(close in tail for close in self._closes)
        return Terms(
            starts=_regex(grammar.reasoning_ends() if eager else grammar.call_starts()),
            calls=self._calls(tools, forced) if enforced or (tools and eager) else None,
            enforced=enforced,
            answer=self._answer(wanted, continued, chat) if wanted else None,
            eager=eager,
            opening=self._fixed(grammar.reasoning()) if eager and thinks and not settled else None,
            # A call that is sketched in reasoning has no grammar, and would become real if the turn ended.
            reasoning=self._reasoning(conversation, must_close=eager or bool(enforced)),
            ban=Ban(_regex(banned), self._without(banned)) if banned else None,
        )

    def _reasoning(self, conversation: Conversation, must_close: bool) -> ReasoningTerms | None:
        grammar = self._grammar
        if not self._closer:
            return None
        return ReasoningTerms(
            closer=self._closer,
            exits=_regex(grammar.reasoning_exits(into_grammar=must_close)),
            must_close=must_close,
            call_opener=_regex(grammar.any_call_opener() if conversation.callable_tools else "(?!)"),
            call_end=_regex(grammar.call_end()),
            budget=conversation.thinking_budget,
        )

    def _calls(self, tools: Sequence[Tool], forced: bool) -> Grammar:
        held = [tool for tool in tools if tool.strict or forced]

        def write(loosely: bool) -> list[str]:
            kept = [Tool(tool.name) if loosely and not tool.strict else tool for tool in held]
            return self._grammar.calls(kept, forced)

        schemas = [tool.parameters for tool in held if tool.strict]
        return self._compile([held, forced], write, schemas, self._grammar.call_marks, "tools")

    def _answer(self, answer: AnswerSchema | AnswerGrammar, continued: bool, chat: bool) -> Grammar:
        grammar, key = self._grammar, [answer, continued, chat]
        if isinstance(answer, AnswerGrammar):
            return self._compile(
                key, lambda _: [grammar.given(answer.syntax, answer.texts, chat)], [], None, answer.param
            )

        def write(loosely: bool) -> list[str]:
            schema = {} if loosely and not answer.strict else answer.schema
            return [grammar.answer(schema, answer.strict, fixed=not continued)]

        return self._compile(key, write, [answer.schema], grammar.answer_marks, answer.param)

    def _compile(
        self,
        source: object,
        write: Callable[[bool], list[str]],
        schemas: Sequence[object],
        marks: Landmarks | None,
        param: str,
    ) -> Grammar:
        def make() -> Grammar:
            # Schemas too large for a grammar are dropped, unless they are strict.
            for loosely in (False, True) if marks else (False,):
                try:
                    return Grammar(
                        [self._lexicon.compile(text) for text in write(loosely)], Numbers(schemas), marks
                    )
                except (Unenforceable, MatcherError) as error:
                    failure = error
            if not marks:
                raise RequestError(f"{param} cannot be enforced: {failure}", param) from failure
            raise RequestError(
                f"This cannot be enforced strictly: {failure}. Remove that, or set strict to false.", param
            ) from failure

        return self._compiled.fetch(digest(source), make)

    def _without(self, regex: str) -> Matcher:
        return self._fixed(f"start: TEXT\nTEXT: /{ANY}/ & ~/{ANY}{regex}{ANY}/")

    def _fixed(self, text: str) -> Matcher:
        grammar = self._compiled.fetch(
            text, lambda: Grammar([self._lexicon.compile(text)], Numbers([]), None)
        )
        return grammar.matchers[0]


def _regex(pattern: str) -> re.Pattern[bytes]:
    return re.compile(pattern.encode())


def _weight(grammar: Grammar) -> int:
    """Even the largest grammar stays for the next turn, with room beside it."""
    return min(sum(matcher.characters for matcher in grammar.matchers), _GRAMMAR_CHARACTERS // 2)
