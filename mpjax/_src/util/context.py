"""Ambient state that changes a trace, and so must be part of jit's cache key."""

import contextlib
import contextvars
import functools
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

import jax

T = TypeVar("T", bound=Hashable)
V = TypeVar("V")

# All `TraceContext`s share this one JAX context. An adapter may be imported inside a trace, where
# creating another JAX context would change jit's cache key.
_key = jax.make_user_context(frozenset[Hashable]())


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[V], value: V) -> Iterator[V]:
    """Sets a context variable for a block. jit's cache key does not see it, so it is for logs."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


class TraceContext(Generic[T]):
    """A per-thread value that is part of jit's cache key. Call it to set the value for a block.

    It works like `jax.make_user_context`, but equal values are interned before JAX sees them. That
    saves memory: each call of a jitted function on concrete arrays inside a trace keeps the value
    alive.
    """

    def __init__(self, default: T) -> None:
        self._default = default
        self._value = contextvars.ContextVar("value", default=default)

    @property
    def value(self) -> T:
        return self._value.get()

    @contextlib.contextmanager
    def __call__(self, value: T) -> Iterator[None]:
        key = (_key.value - {(self, self.value)} | {(self, value)}) - {(self, self._default)}
        with setting(self._value, value), _key(_interned(key)):
            yield


@functools.lru_cache(maxsize=1024)
def _interned(key: frozenset[Hashable]) -> frozenset[Hashable]:
    return key
