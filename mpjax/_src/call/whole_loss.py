"""Tracing a loss function together with its model, for `mpjax.grad`.

`loss=fused` has to see the loss, and `attention=fused` the masks that the loss function makes. But
only running that function shows whether a policy in it has those options. So it starts as usual,
and is stopped where such a policy begins. It is then rewound and called again inside one trace, in
which the code outside the policies stays as written. Any other loss function runs once, untraced.
"""

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jmp

from mpjax._src.call import arguments, tracing, upcasting
from mpjax._src.compat import jax_internals
from mpjax._src.frameworks import interface
from mpjax._src.ir import regions
from mpjax._src.policy import FLOAT32_POLICY, options_of
from mpjax._src.util.context import setting
from mpjax._src.util.dtypes import HALF
from mpjax._src.util.objects import Snapshot, contents, reachable
from mpjax._src.util.trees import Args, Function, Kwargs

T = TypeVar("T")
_UNTRACEABLE = (
    "mpjax.grad could not trace this loss function as jax.jit would, because that raised {!r}. So "
    "loss=fused and attention=fused see the model alone, and the step may need more memory."
)
_CLOSURES = types.FunctionType, types.MethodType, types.CellType, functools.partial, tuple
_traces = contextvars.ContextVar[list[jax.core.Trace]]("traces")  # of the loss function so far


class _Stop(BaseException):
    """Ends a call of the loss function. The user's `except Exception` must not catch it."""


def differentiated(differentiate: Callable[[Function], T], fn: Function, inputs: Args) -> T:
    """Returns `differentiate(fn)`, with `fn` traced as a whole if one of its policies gains by it.

    Outside `jit` that is never done: `fn` may read values there, and each step would repeat its
    side effects.
    """
    if jax_internals.staging() is None or regions.mode().deferred:
        return differentiate(fn)
    captured = [x for x, _ in reachable(fn, lambda x: contents(x) if type(x) in _CLOSURES else {})]
    if upcasting.not_repeatable((captured, inputs), runs=False):
        return differentiate(fn)
    with contextlib.suppress(_Stop), _rewinding(captured, inputs):
        return differentiate(functools.partial(_watched, _stop_if_fused, fn))
    try:
        with _rewinding(captured, inputs):
            return differentiate(functools.partial(_in_one_trace, fn))
    except _Stop:
        return differentiate(fn)
    except Warning:
        raise
    except Exception as error:  # for example, a custom rule closes over a value of the trace
        message = _UNTRACEABLE.format(type(error).__name__)
    result = differentiate(fn)
    jax_internals.warn(message)
    return result


@contextlib.contextmanager
def _rewinding(captured: list[object], inputs: Args) -> Iterator[None]:
    """If the block raises, restores a function's closure and inputs, and drops its JAX effects.

    Only objects that the closure holds directly are restored, such as a batch or a key generator.
    """
    ids = {id(x) for x in (captured, *captured) if not interface.is_framework_object(x)}
    closure = Snapshot(captured, lambda x: contents(x) if id(x) in ids else {})
    with (
        tracing.undoing_errors(inputs),
        tracing.undone_on_error(closure.restore),
        setting(_traces, []) as traces,
        jax_internals.staging_all_or_nothing(traces),
    ):
        yield


def _watched(check: Function, fn: Function, /, *args: object, **kwargs: object) -> object:
    with arguments.on_policy(check):
        return fn(*args, **kwargs)


def _stop_if_fused(policy: jmp.Policy) -> None:
    options = options_of(policy)
    if policy.compute_dtype in HALF and (options.fused_loss or options.fused_attention):
        raise _Stop


def _in_one_trace(fn: Function, /, *args: object, **kwargs: object) -> object:
    def marked(fn: Function, args: Args, kwargs: Kwargs) -> object:
        _traces.get().append(jax_internals.current_trace())
        with regions.mark_policy(FLOAT32_POLICY, regions.Origin.FUNCTION):
            return _watched(_check_place, fn, *args, **kwargs)

    if regions.mode().deferred:
        return fn(*args, **kwargs)
    return tracing.converted(marked, (fn, args, kwargs), None)


def _check_place(policy: jmp.Policy) -> None:
    """Raises if a transformation between the loss function and a policy would change the model."""
    if jax_internals.derivative_order():
        raise _Stop  # that derivative would be taken before the model is converted
    if upcasting.is_on() is None and jax_internals.current_trace() not in _traces.get():
        upcasting.require_visible(policy)
