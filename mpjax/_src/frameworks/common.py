"""Code that several adapters share: creating parameters, and running methods under a policy.

NNX and Equinox have no interceptors, so each method of their generated classes is wrapped.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jmp
from jax.typing import DTypeLike

from mpjax._src.call import tracing
from mpjax._src.ir import regions
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.rules import Path
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import PyTree, cast
from mpjax._src.util.subclasses import tag_of
from mpjax._src.util.trees import Args, Function, Kwargs, map_leaves


def run_init(init: Callable[[], PyTree], inputs: Args) -> PyTree:
    """Runs a model's `init` unconverted, which keeps data-dependent initial values exact."""
    return tracing.untraced(regions.deferring()(init), inputs)


def initializer(init_fn: Function, dtype: DTypeLike | None) -> Function:
    """Wraps `init_fn` to run as it does without a policy, and to round to `dtype` if given."""

    def draw(*args: object, **kwargs: object) -> object:
        with regions.mark_policy(FLOAT32_POLICY, regions.Origin.INITIALIZER):
            return rounded(init_fn(*args, **kwargs), dtype)

    return draw


def rounded(tree: PyTree, dtype: DTypeLike | None) -> PyTree:
    return tree if dtype is None else map_leaves(lambda leaf: cast(leaf, dtype), tree)


def wrap_methods(
    cls: type, methods: Iterable[tuple[str, Function]], run: Function, copied: Iterable[str] = ()
) -> None:
    """Makes each method call `run(self, method, args, kwargs)`, unless it is already wrapped.

    `copied` is the `updated` argument of `functools.wraps`.
    """

    def wrapped(method: Function) -> Function:
        @functools.wraps(method, updated=tuple(copied))
        def under_policy(self: object, /, *args: object, **kwargs: object) -> object:
            return run(self, method, args, kwargs)

        under_policy.mpjax_wraps = method  # type: ignore[attr-defined]
        return under_policy

    for name, method in methods:
        if not hasattr(method, "mpjax_wraps"):
            setattr(cls, name, wrapped(method))


def convert_method(
    call: Function, module: object, method: Function, args: Args, kwargs: Kwargs
) -> object:
    """Traces and converts `call(module, method, args, kwargs)`, the outermost call of a model."""
    tag = tag_of(module)
    repair = f" Call `{method.__qualname__}(model, ...)` for that. Submodules keep their policy."
    is_part = not tag.given or method.__name__ != "__call__"
    inputs = module, method, args, kwargs
    return tracing.converted(call, inputs, tag.policy, repair=repair, is_part=is_part)


@dataclasses.dataclass(frozen=True)
class Running:
    """The ambient state of one framework's wrapped methods that are on the call stack."""

    policies: frozenset[jmp.Policy | None] = frozenset()
    innermost: tuple[type, Path] | None = dataclasses.field(default=None, compare=False)
    on_copies: bool = False  # for NNX: the innermost module and all that it calls are copies
    # Set for Equinox under `audit`, so that jit does not reuse one layer's paths for the next
    # layer.
    audited_path: Path = ()


@contextlib.contextmanager
def entering_method(
    running: TraceContext[Running], module: object, path: Path, **fields: Any
) -> Iterator[jmp.Policy | None]:
    """Wraps a method call and marks its path. Yields the policy that begins there, or `None`."""
    tag, outer, identity = tag_of(module), running.value, (type(module), path)
    # An inherited policy begins only if no enclosing method has it, as when a submodule is called
    # directly. Otherwise it would override `full_precision(self.head)`.
    begins = not tag.is_inherited or tag.policy not in outer.policies
    policy = regions.on_trial(path) or (tag.policy if begins else None)
    inner = Running(outer.policies | {tag.policy}, identity, **fields)
    with running(inner), regions.mark_path("/".join(path)):
        yield policy if tag.policy and outer.innermost != identity else None
