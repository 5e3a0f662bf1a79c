"""Tracing a loss function together with its model, for `mpjax.grad`.

`loss=fused` has to see the loss, and `attention=fused` the masks that the loss function makes. But
only running that function shows whether a policy in it has those options. So it starts as usual,
and is stopped where such a policy begins. It is then rewound and called again inside one trace, in
which the code outside the policies stays as written. If rewinding would not be exact, it is not
stopped. Any other loss function runs once, untraced.

Rewinding drops the JAX effects of the first call, and restores what it changed in its arguments and
its closure. A side effect on a global or a file happens twice, as it would if `jax.jit` traced the
step again. An array that the function leaves in a global is a leaked tracer.

The options see the model alone outside `jit`, and if the function takes a derivative itself. They
also do, with a warning, if the function cannot be traced or rewound: it holds an iterator, or has
changed a NumPy array in place or Python state deep in its closure.
"""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jmp
import numpy as np

from mpjax._src.call import arguments, tracing, upcasting
from mpjax._src.compat import jax_internals
from mpjax._src.frameworks import interface
from mpjax._src.ir import calls, regions
from mpjax._src.policy import FLOAT32_POLICY, options_of, parse
from mpjax._src.util.context import setting
from mpjax._src.util.dtypes import HALF
from mpjax._src.util.objects import CODE, Contents, Snapshot, contents, reachable
from mpjax._src.util.trees import Args, Function, Kwargs

T = TypeVar("T")
_MODEL_ALONE = (
    "mpjax.grad could not trace the loss function together with the model, because {}. So "
    "loss=fused and attention=fused do not see the loss or its masks, and the step may need more "
    "memory. Make the function pure, or add loss=off,attention=off to the policy."
)
_MAX_SIZE = 2**16  # a larger container or NumPy array is taken for data that the step only reads
_traces = contextvars.ContextVar[list[jax.core.Trace]]("traces")  # of the loss function so far
_start: contextvars.ContextVar["_Start"] = contextvars.ContextVar("start")


class Stop(BaseException):
    """Ends a call of the loss function. The user's `except Exception` must not catch it."""


class _Start:
    """What a loss function's closure and inputs hold before it is called."""

    def __init__(self, fn: Function, inputs: Args) -> None:
        found = reachable(fn, lambda x: contents(x) if type(x) in (*CODE, tuple) else {})
        self._direct = {id(x): x for x, _ in (*found, *reachable(inputs, _small_contents))}
        self._objects = Snapshot((fn, inputs), _small_contents)
        arrays = (x for x in self._objects.holders() if type(x) is np.ndarray)
        self._arrays = [(x, x.tobytes()) for x in arrays if x.size <= _MAX_SIZE]

    def is_restorable(self) -> bool:
        """Whether all changes since the start are the function's own, and not another thread's."""

        def is_own(holder: object) -> bool:
            held = *self._objects.before(holder).values(), *contents(holder).values()
            return id(holder) in self._direct or any(isinstance(x, jax.core.Tracer) for x in held)

        is_same = all(x.tobytes() == old for x, old in self._arrays)
        has_iterator = upcasting.not_repeatable([*self._direct.values()], runs=False)
        return is_same and not has_iterator and all(map(is_own, self._objects.changed()))

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        """If the block is stopped or fails, restores the objects and drops its JAX effects."""
        states = (each.call_state((), None, is_traced=True) for each in interface.adapters())
        undos = self._objects.restore, *(state.roll_back for state in states)
        undoing = interface.entering(map(tracing.undone_on_error, undos))
        with undoing, setting(_traces, []) as traces, jax_internals.staging_all_or_nothing(traces):
            yield


def differentiated(differentiate: Callable[[Function], T], fn: Function, inputs: Args) -> T:
    """Returns `differentiate(fn)`, with `fn` traced as a whole if one of its policies gains by it.

    Outside `jit` that is never done: `fn` may read values there, and each step would repeat its
    side effects.
    """
    if jax_internals.staging() is None or regions.mode().deferred:
        return differentiate(fn)
    start = _Start(fn, inputs)
    with contextlib.suppress(Stop), setting(_start, start), start.rewinding():
        return differentiate(functools.partial(_watched, _stop_if_fused, fn))
    try:
        with start.rewinding():
            return differentiate(functools.partial(_in_one_trace, fn))
    except Stop:
        return differentiate(fn)
    except Warning:
        raise
    except Exception as error:  # for example, a custom rule closes over a value of the trace
        message = _MODEL_ALONE.format(f"tracing it raised {type(error).__name__}")
    result = differentiate(fn)
    jax_internals.warn(message)
    return result


def _small_contents(value: object) -> Contents:
    """The contents of an object, unless it is as large as a data set, or is a thread's queue."""
    is_large = isinstance(value, list | tuple | dict) and len(value) > _MAX_SIZE
    return {} if is_large or type(value) is collections.deque else interface.contents(value)


def _watched(check: Function, fn: Function, /, *args: object, **kwargs: object) -> object:
    with arguments.on_policy(check):
        return fn(*args, **kwargs)


def _stop_if_fused(policy: jmp.Policy) -> None:
    options = options_of(policy)
    if policy.compute_dtype in HALF and (options.fused_loss or options.fused_attention):
        if _start.get().is_restorable():
            raise Stop
        jax_internals.warn(_MODEL_ALONE.format("it has Python state that cannot be rewound"))


def _in_one_trace(fn: Function, /, *args: object, **kwargs: object) -> object:
    def marked(fn: Function, args: Args, kwargs: Kwargs) -> object:
        _traces.get().append(jax_internals.current_trace())
        with regions.mark_policy(FLOAT32_POLICY, regions.Origin.FUNCTION):
            return _without_derivatives(_watched, _check_place, fn, *args, **kwargs)

    if regions.mode().deferred:
        return fn(*args, **kwargs)
    return tracing.converted(marked, (fn, args, kwargs), None)


def on_stored_parameters(fn: Function, /, *args: object, **kwargs: object) -> object:
    """Calls `fn` with the upcast parameters cast back to half. Their cotangents sum in fp32."""
    keep, whole = parse("params=keep,compute=float32"), functools.partial(_without_derivatives, fn)
    inputs = whole, args, kwargs, keep, regions.Origin.FUNCTION
    return tracing.converted(arguments.call_in_region, inputs, keep)


def _without_derivatives(fn: Function, /, *args: object, **kwargs: object) -> object:
    """Calls `fn` in a trace, and stops if it took a derivative: the model was not converted yet."""
    result = fn(*args, **kwargs)
    eqns = calls.at_any_depth(jax_internals.staged_equations() or ())
    if any(map(jax_internals.is_in_a_derivative, eqns)):
        raise Stop
    return result


def _check_place(policy: jmp.Policy) -> None:
    """Raises if a transformation hides the half parameters from the outermost policy."""
    if upcasting.is_on() is None and jax_internals.current_trace() not in _traces.get():
        upcasting.require_visible(policy)
