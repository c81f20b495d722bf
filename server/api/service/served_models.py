"""What the routes need from the models that are served."""

from concurrent.futures import Future
from typing import Any, Protocol

from mlx_fill.server.api.service.backend import Backend
from mlx_fill.server.values.generation import Load
from mlx_fill.server.values.listing import Listing, UnknownModelError


class Lease(Protocol):
    """Keeps a model loaded, from when it is `ready` until it is released."""

    @property
    def name(self) -> str:
        """The model's."""

    @property
    def ready(self) -> Future[Any]: ...

    def release(self) -> None: ...


class Models(Protocol):
    """Those that take a name may raise `UnknownModelError` or `ModelLoadError`.

    `chat` and `describe` read a model's tokenizer when it is first named: call them off the event loop.
    """

    def healthy(self) -> bool: ...

    def load(self) -> Load:
        """Of all together."""

    def listed(self) -> list[Listing]:
        """The default comes first."""

    def describe(self, name: str) -> Listing: ...

    def chat(self, name: str) -> Backend: ...

    def retriever(self, name: str | None, kind: str) -> Lease: ...


class OneBackend:
    """A backend that is already running, under any name. For a replay or a test."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def healthy(self) -> bool:
        return self._backend.healthy()

    def load(self) -> Load:
        return self._backend.load()

    def listed(self) -> list[Listing]:
        return [self.describe("")]

    def describe(self, name: str) -> Listing:
        return Listing(self._backend.name, "chat", "loaded", self._backend.context_tokens)

    def chat(self, name: str) -> Backend:
        return self._backend

    def retriever(self, name: str | None, kind: str) -> Lease:
        raise UnknownModelError(f"This server has no {kind} model.")
