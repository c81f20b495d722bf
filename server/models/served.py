"""Joins the rooms: a conversation becomes a prompt, and the prompt one engine job for each choice."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mlx_fill.fill.filler import Fill, Level
from mlx_fill.fill.guess import Context
from mlx_fill.parsers import Parser
from mlx_fill.server.engine.thread import Engine
from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.prompt.builder import Prompt, PromptBuilder
from mlx_fill.server.prompt.context import context_of
from mlx_fill.server.reply.reply import Job
from mlx_fill.server.reply.terms import Constraints
from mlx_fill.server.values.conversation import Conversation, RequestError
from mlx_fill.server.values.generation import Load, Sampling, Started, Update


class ModelBackend:
    def __init__(self, card: ModelCard, engine: Engine, fill: Level) -> None:
        self._card = card
        self._engine = engine
        self.name = card.name
        self.context_tokens = min(card.context_tokens, engine.capacity_tokens)
        self.vocabulary = card.vocabulary(engine.width)
        self._control = frozenset(self.vocabulary.control)
        self._builder = PromptBuilder(card.template, self.vocabulary, self.context_tokens)
        self._fill = Fill(self.vocabulary, fill)
        self._constraints = Constraints(card.detection.format, card.template, self.vocabulary)

    def healthy(self) -> bool:
        return self._engine.healthy()

    def load(self) -> Load:
        return self._engine.load()

    def close(self) -> None:
        self._engine.close()

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        self._check_ids(ids, "prompt")
        return self.vocabulary.decode(ids)

    def render(self, conversation: Conversation) -> tuple[str, list[int]]:
        prompt = self._builder.build(conversation)
        return prompt.text, prompt.ids

    def start(self, conversation: Conversation, deliver: Callable[[Update], None]) -> Started:
        self._check_ids(list(conversation.sampling.logit_bias), "logit_bias")
        detection, chat = self._card.detection, conversation.text is None
        tools = conversation.shown_tools
        if tools and not detection.reads_calls:
            raise RequestError(f"This model's tool calls cannot be read: {detection.reason}.", "tools")
        prompt = self._builder.build(conversation)
        oracle = partial(self._card.template.oracle, prompt.mode)
        plan = self._fill.plan(prompt.key, oracle, tools) if chat else None
        context = context_of(conversation) if self._fill.level == "all" else Context()
        room, limits = self.context_tokens - len(prompt.ids), conversation.limits
        limits = replace(
            limits, max_tokens=room if limits.max_tokens is None else min(limits.max_tokens, room)
        )
        constrain = self._constraints.prepare(conversation, prompt.tail)
        parsers = [
            Parser(
                detection.format if chat else None,
                conversation.callable_tools,
                prompt_tail=prompt.tail,
                special=self._control,
                stop=limits.stop,
                keep_stop=limits.keep_stop,
            )
            for _ in range(conversation.choices)
        ]
        jobs = [
            Job(
                prompt=prompt.ids,
                marks=prompt.marks,
                choice=choice,
                sampling=self._sampling(conversation, choice),
                limits=limits,
                parser=parser,
                filler=self._fill.filler(plan, context),
                constraint=constrain(parser.position),
                asserts=self._fill.level != "off",
                single_call=not conversation.tool_choice.parallel,
                deliver=self._remembering(prompt, deliver) if chat else deliver,
            )
            for choice, parser in enumerate(parsers)
        ]
        return Started(self._engine.submit(jobs, self.vocabulary), len(prompt.ids))

    def _sampling(self, conversation: Conversation, choice: int) -> Sampling:
        asked = conversation.sampling
        seed = secrets.randbits(64) if asked.seed is None else asked.seed + (choice << 64)
        sampled = replace(asked, seed=seed)
        # Several choices would all be the same if they were greedy.
        return replace(sampled, **self._card.sampling(sampled if conversation.choices > 1 else asked))

    def _remembering(self, prompt: Prompt, deliver: Callable[[Update], None]) -> Callable[[Update], None]:
        ids = prompt.ids[max(prompt.marks) :]

        def pass_on(update: Update) -> None:
            ids.extend(token.id for token in update.tokens)
            if update.finish:
                self._builder.encoder.remember(ids)
            deliver(update)

        return pass_on

    def _check_ids(self, ids: Sequence[int], param: str) -> None:
        for token in ids:
            if not 0 <= token < self._engine.width:
                raise RequestError(
                    f"Token id {token} is outside this model's {self._engine.width} tokens.", param
                )
