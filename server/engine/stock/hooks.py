"""Two ways to change what a stock module does, which leave its class as it is for everyone else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import mlx.nn as nn
from mlx_lm.models.base import scaled_dot_product_attention

Call = Callable[..., Any]
T = TypeVar("T")

_ATTENTION = scaled_dot_product_attention.__name__


def intercept(module: nn.Module, hook: Call) -> None:
    """Send this one instance's calls to `hook(stock, module, ...)`, where `stock` is its class's own code.

    Only the garbage collector frees a class, so the hook must be a plain function that holds no weights.
    What it needs to know about the pass under way comes to it through a context variable.
    """
    if getattr(type(module), "_hook", None) is not hook:
        base: type = type(module)
        module.__class__ = _hooked(base, hook)


@cache
def _hooked(base: type, hook: Call) -> type:
    stock = base.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return hook(stock, module, *args, **kwargs)

    call.__wrapped__ = stock  # type: ignore[attr-defined]  # So that its signature still shows.
    return type(base.__name__, (base,), {"__call__": call, "_hook": staticmethod(hook)})


@cache
def with_attention(stock: Call, attend: Call) -> Call | None:
    """A module's own code, with its calls to attention sent to `attend`. None if it makes no such call."""
    if not isinstance(stock, FunctionType) or _ATTENTION not in stock.__code__.co_names:
        return None
    names = stock.__globals__ | {_ATTENTION: attend}
    twin = FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
    twin.__kwdefaults__ = stock.__kwdefaults__
    return twin


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    before = variable.set(value)
    try:
        yield
    finally:
        variable.reset(before)
