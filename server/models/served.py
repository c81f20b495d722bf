"""Joins the rooms: a conversation becomes a prompt, and the prompt one engine job for each choice."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mlx_fill.configs.lru import Lru
from mlx_fill.fill.filler import Fill, Filler, Level
from mlx_fill.fill.guess import Context
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers import Parser
from mlx_fill.parsers.events import Event
from mlx_fill.parsers.message import collect
from mlx_fill.server.engine.thread import Runner
from mlx_fill.server.engine.vision.reader import Reader
from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.prompt.builder import Prompt, PromptBuilder
from mlx_fill.server.prompt.context import context_of
from mlx_fill.server.prompt.infill import Infill
from mlx_fill.server.prompt.next_turn import next_opening
from mlx_fill.server.prompt.raw import RawPrompts
from mlx_fill.server.reply.job import Job
from mlx_fill.server.reply.terms import Constraints
from mlx_fill.server.values.conversation import Conversation, RequestError
from mlx_fill.server.values.generation import Limits, Load, Progress, Sampling, Started, Update
from mlx_fill.server.values.input import Input
from mlx_fill.server.values.outline import Outline

_REMEMBERED_REQUESTS = 4096


class ModelBackend:
    def __init__(self, card: ModelCard, engine: Runner, fill: Level) -> None:
        self._card = card
        self._engine = engine
        self.name = card.name
        self.context_tokens = min(card.context_tokens, engine.capacity_tokens)
        self.vocabulary = card.vocabulary(engine.width)
        self._control = frozenset(self.vocabulary.control)
        reader = None if isinstance(sight := card.sight, str) else Reader(sight)
        self._builder = PromptBuilder(card.template, self.vocabulary, self.context_tokens, reader)
        self._fill = Fill(self.vocabulary, fill)
        # Some tokenizers add fill-in-the-middle tokens for which their model has no embeddings.
        added = {
            text: token for text, token in card.tokenizer.get_added_vocab().items() if token < engine.width
        }
        self._infill = Infill.find(added, self.vocabulary)
        self._raw = RawPrompts(self.vocabulary, self._builder.encoder, self._infill, self.context_tokens)
        self._answered: Lru[bool] = Lru(_REMEMBERED_REQUESTS)  # It outlasts their caches, and swaps.
        self._constraints: dict[Vocabulary, Constraints] = {}
        self._constraints_in(self.vocabulary)  # Now, so that the first request does not wait for it.

    def healthy(self) -> bool:
        return self._engine.healthy()

    @property
    def abandoned(self) -> bool:
        """Whether the engine's thread is stuck, so that only `os._exit` can end the process."""
        return bool(getattr(self._engine, "abandoned", False))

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
        if len(conversation.raw_prompts) > 1:
            raise RequestError("prompt: only one at a time can be rendered.", "prompt")
        [prompt] = self._prompts(conversation)
        return prompt.text, prompt.ids

    def start(self, conversation: Conversation, deliver: Callable[[Update], None]) -> Started:
        self._check_ids(list(conversation.sampling.logit_bias), "logit_bias")
        prompts, detection = self._prompts(conversation), self._card.detection
        if conversation.shown_tools and not detection.reads_calls:
            raise RequestError(f"This model's tool calls cannot be read: {detection.reason}.", "tools")
        # A reply between a prefix and a suffix ends at other tokens, and so has a vocabulary of its own.
        vocabulary = self._infill.vocabulary if self._infill and conversation.suffix else self.vocabulary
        jobs = [
            job
            for index, prompt in enumerate(prompts)
            for job in self._jobs(conversation, index, prompt, vocabulary, deliver)
        ]
        if not conversation.raw_prompts:
            outline = self._outline(conversation, prompts[0])
            jobs = [self._followed(replace(job, outline=outline), conversation) for job in jobs]
        prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        sampling, progress = self._sampling(conversation, 0), tuple(job.progress for job in jobs)
        return Started(self._engine.submit(jobs, vocabulary), prompt_tokens, sampling, progress)

    def _outline(self, conversation: Conversation, prompt: Prompt) -> Outline:
        outline = Outline.of(conversation, max(prompt.marks))
        answered = [count for count, key in enumerate(outline.stages()) if self._answered.get(key)]
        return replace(outline, answered_messages=max(answered, default=0))

    def _prompts(self, conversation: Conversation) -> list[Prompt]:
        if conversation.raw_prompts:
            for given in conversation.raw_prompts:
                self._check_ids(() if isinstance(given, str) else given, "prompt")
            return [self._raw.build(given, conversation.suffix) for given in conversation.raw_prompts]
        if not self._card.chats:
            raise RequestError(
                f"{self.name} has no chat template, so it serves only /v1/completions. "
                "To chat with it, start the server with --chat-template FILE.",
                "messages",
                "no_chat_template",
            )
        return [self._builder.build(conversation)]

    def _jobs(
        self,
        conversation: Conversation,
        index: int,
        prompt: Prompt,
        vocabulary: Vocabulary,
        deliver: Callable[[Update], None],
    ) -> list[Job]:
        """One for each choice of the conversation's prompt number `index`."""
        chat = not conversation.raw_prompts
        oracle = partial(self._card.template.oracle, prompt.mode)
        plan = self._fill.plan(prompt.key, oracle, conversation.shown_tools) if chat else None
        context = self._context(conversation, index)
        room, limits = self.context_tokens - len(prompt.ids), conversation.limits
        limits = replace(
            limits, max_tokens=room if limits.max_tokens is None else min(limits.max_tokens, room)
        )
        constrain = self._constraints_in(vocabulary).prepare(conversation, prompt.tail)
        parsers = [
            Parser(
                self._card.detection.format if chat else None,
                conversation.callable_tools,
                prompt_tail=prompt.tail,
                special=self._control,
                stop=limits.stop,
                keep_stop=limits.keep_stop,
            )
            for _ in range(conversation.choices)
        ]
        given = Input.of(prompt.ids, prompt.marks, prompt.tiles)
        return [
            Job(
                input=given,
                choice=index * conversation.choices + choice,
                sampling=self._sampling(conversation, choice),
                limits=limits,
                parser=parser,
                filler=self._fill.filler(plan, context),
                constraint=constrain(parser.position),
                asserts=self._fill.level != "off",
                single_call=not conversation.tool_choice.parallel,
                deliver=deliver,
                progress=Progress(len(prompt.ids)),
            )
            for choice, parser in enumerate(parsers)
        ]

    def _followed(self, job: Job, conversation: Conversation) -> Job:
        """The same job, with its reply kept for the conversation's next turn."""
        ids: list[int] = job.input.ids[max(job.input.marks) :].tolist()
        events: list[Event] = []
        key = job.outline.stages()[-1]

        def deliver(update: Update) -> None:
            ids.extend(token.id for token in update.tokens)
            events.extend(update.events)
            if update.finish:  # So that the reply matches its cache when it comes back as text.
                self._builder.encoder.remember(ids)
                self._answered.put(key, True)
            job.deliver(update)

        next_turn = partial(self._next_turn, conversation, events, job.outline)
        return replace(job, deliver=deliver, next_turn=next_turn if conversation.choices == 1 else None)

    def _next_turn(self, conversation: Conversation, reply: Sequence[Event], outline: Outline) -> Job | None:
        opening = next_opening(self._builder, conversation, collect(reply))
        if not opening:
            return None
        return Job(
            input=opening,
            choice=0,
            sampling=Sampling(),
            limits=Limits(max_tokens=0),
            parser=Parser(None),
            filler=Filler(None, None),
            constraint=None,
            asserts=False,
            single_call=False,
            deliver=lambda _: None,
            next_turn=partial(self._next_turn, conversation, reply, outline),
            outline=outline,
        )

    def _context(self, conversation: Conversation, index: int) -> Context:
        if self._fill.level != "all":
            return Context()
        if conversation.raw_prompts:
            return self._raw.context(conversation.raw_prompts[index], conversation.suffix)
        return context_of(conversation)

    def _constraints_in(self, vocabulary: Vocabulary) -> Constraints:
        if vocabulary not in self._constraints:
            card = self._card
            self._constraints[vocabulary] = Constraints(card.detection.format, card.template, vocabulary)
        return self._constraints[vocabulary]

    def _sampling(self, conversation: Conversation, choice: int) -> Sampling:
        asked = conversation.sampling
        seed = secrets.randbits(64) if asked.seed is None else asked.seed + (choice << 64)
        sampled = replace(asked, seed=seed)
        # Several choices would all be the same if they were greedy.
        return replace(sampled, **self._card.sampling(sampled if conversation.choices > 1 else asked))

    def _check_ids(self, ids: Sequence[int], param: str) -> None:
        for token in ids:
            if not 0 <= token < self._engine.width:
                raise RequestError(
                    f"Token id {token} is outside this model's {self._engine.width} tokens.", param
                )
