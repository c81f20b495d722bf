"""`--log-requests`: each answered conversation as a line of JSON, in the form of a chat request.

A request that continues an earlier one holds only its new messages, so the file grows as a conversation does.
"""

import json
import logging
import os
import stat
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from datetime import UTC, datetime
from io import FileIO
from itertools import accumulate
from pathlib import Path

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.lru import Lru, digest
from mlx_fill.parsers.events import Event
from mlx_fill.parsers.message import ParsedMessage, collect
from mlx_fill.server.api.http.wire import Json, new_id
from mlx_fill.server.values.conversation import Conversation, Message
from mlx_fill.server.values.faults import trace_without_text
from mlx_fill.server.values.generation import Update

log = logging.getLogger(__name__)

_REMEMBERED_LINES = 4096
_OWNER_ONLY = 0o600

Deliver = Callable[[Update], None]


def check_writable(path: Path) -> None:
    try:
        _open(path).close()
    except OSError as error:
        raise UserError(f"--log-requests: cannot write {path}: {error.strerror}.") from None


class RequestLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = ThreadPoolExecutor(1, "request-log")
        self._lines: Lru[str] = Lru(_REMEMBERED_LINES)  # By the digest of their tools and messages.
        self._left_as = (0, 0)  # The file's inode and size after our last line.

    def listening(self, conversation: Conversation, about: Json, deliver: Deliver) -> Deliver:
        """The same callback, which also has the first choice written down once it is finished."""
        if not conversation.messages:
            return deliver
        events: list[Event] = []

        def listen(update: Update) -> None:
            if update.choice == 0:
                events.extend(update.events)
                if update.finish:
                    ended = about | {"finish_reason": update.finish.reason}
                    self._writer.submit(self._record, conversation, events, ended)
            deliver(update)

        return listen

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()

    def _record(self, conversation: Conversation, events: Sequence[Event], about: Json) -> None:
        try:
            with _open(self._path) as file:
                self._append(file, conversation, collect(events), about)
        except OSError as error:
            log.error("--log-requests: cannot write %s: %s.", self._path, error.strerror)
        except Exception as error:  # The executor would hide it.
            log.error("--log-requests: a request was not recorded: %s", trace_without_text(error))

    def _append(self, file: FileIO, conversation: Conversation, reply: ParsedMessage, about: Json) -> None:
        before, gap = os.fstat(file.fileno()), b""
        if (before.st_ino, before.st_size) != self._left_as:  # Moved or edited: our lines may be gone.
            self._lines = Lru(_REMEMBERED_LINES)
            gap = b"\n" if before.st_size and os.pread(file.fileno(), 1, before.st_size - 1) != b"\n" else b""
        tools = [{"type": "function", "function": asdict(tool)} for tool in conversation.shown_tools]
        *asked, answer = _messages(conversation, reply)
        stages = list(accumulate(asked, lambda key, new: digest(key.hex(), new), initial=digest(tools)))
        known = next((n for n in range(len(asked), 0, -1) if self._lines.get(stages[n])), 0)
        line = {"line_id": new_id(""), "time": datetime.now(UTC).isoformat(timespec="seconds"), **about}
        line |= {"continues": self._lines.get(stages[known])} if known else {"tools": tools}
        line["messages"] = [*asked[known:], answer]
        data = gap + json.dumps(line, ensure_ascii=False).encode(errors="replace") + b"\n"
        if file.write(data) != len(data):
            file.truncate(before.st_size)  # Half a line would make the whole file unreadable.
            raise OSError(0, "the disk is full")
        self._lines.put(stages[-1], line["line_id"])
        self._left_as = (before.st_ino, before.st_size + len(data))


def _open(path: Path) -> FileIO:
    """Anew for each line, so that the file can be moved or deleted while the server runs."""
    file = FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, _OWNER_ONLY))
    try:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(0, "it is not a plain file")
        os.fchmod(file.fileno(), _OWNER_ONLY)
    except OSError:
        file.close()
        raise
    return file


def _messages(conversation: Conversation, reply: ParsedMessage) -> list[Json]:
    history = list(conversation.messages)
    begun = history.pop() if conversation.continue_final else Message("assistant")
    whole = replace(begun, content=begun.content + reply.content, reasoning=begun.reasoning + reply.reasoning)
    calls = [_call(f"call_{number}", call.name, call.arguments) for number, call in enumerate(reply.calls)]
    return [*map(_message, history), _message(whole) | ({"tool_calls": calls} if calls else {})]


def _message(message: Message) -> Json:
    content = message.content
    for attachment in message.attachments:
        content = content.replace(attachment.mark, f"[{attachment.title}]")
    calls = [_call(c.id, c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in message.calls]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.call_id,
    }
    return {"role": message.role, "content": content} | {k: value for k, value in optional.items() if value}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
