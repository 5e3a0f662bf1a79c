"""Marking which policy governs which equations.

A region is a `jax.named_scope`. Scopes survive every JAX transformation, so the outermost policy
can trace once and read all the inner ones off the equations.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT32, HALF

_MODULE_POLICY = "mpjax.policy."
_FUNCTION_POLICY = "mpjax.autocast."
_PATH = "mpjax.path."


class Region(NamedTuple):
    compute: Any = FLOAT32
    path: str | None = None  # of the enclosing module; recorded only on request
    from_function: bool = False  # set inside that module, so no rule can override it
    backward: bool = False  # inside the backward rule of a custom_vjp

    @property
    def is_half(self) -> bool:
        return self.compute in HALF

    def of(self, eqn: JaxprEqn) -> "Region":
        """The region of an equation whose jaxpr lies in this one."""
        region = self
        for name in jax_internals.scope_names(eqn):
            if not name.startswith("mpjax."):
                continue
            if name.startswith(_PATH):
                region = region._replace(path=name.removeprefix(_PATH), from_function=False)
            elif name.startswith((_MODULE_POLICY, _FUNCTION_POLICY)):
                region = region._replace(
                    compute=jnp.dtype(name.rpartition(".")[2]),
                    from_function=name.startswith(_FUNCTION_POLICY),
                )
        return region


def mark_policy(compute: Any, *, from_function: bool = False) -> Any:
    prefix = _FUNCTION_POLICY if from_function else _MODULE_POLICY
    return jax.named_scope(prefix + jnp.dtype(compute).name)


def mark_path(path: str) -> Any:
    return jax.named_scope(_PATH + path) if mode().inspecting else contextlib.nullcontext()


@dataclasses.dataclass(frozen=True)
class Mode:
    deferred: bool = False  # regions are only marked: an enclosing trace deals with them
    inspecting: bool = False  # module paths are marked too, and state changes are dropped


# Thread-local, and part of jit's cache key.
_mode = jax.make_user_context(Mode())


def mode() -> Mode:
    return _mode.value


@contextlib.contextmanager
def deferring(*, inspecting: bool = False) -> Iterator[None]:
    with (
        _mode(Mode(deferred=True, inspecting=inspecting or mode().inspecting)),
        jax_internals.transparent_higher_order_primitives(),
    ):
        yield
