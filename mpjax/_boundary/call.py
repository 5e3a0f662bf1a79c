"""Tracing a call and writing back what it changed: one sequence for functions, Linen and NNX.

Inside the trace, the call runs on lent NNX objects. Every array of the trace that can then be
reached from its result, its inputs or Linen's variables becomes an output of the jaxpr. Afterwards
each is replaced by its value where it stands, so results and arguments need not be pytrees.
"""

import contextlib
import inspect
import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax
import jmp
from flax import nnx

from mpjax import _objects
from mpjax._boundary import arguments, widening
from mpjax._boundary.loan import Choice, Loan
from mpjax._boundary.scopes import ScopeWatcher
from mpjax._compat import flax_internals, jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._dtypes import is_half
from mpjax._engine import convert
from mpjax._engine.jaxprs import regions, tracing
from mpjax._engine.walk import Context
from mpjax._policy import FLOAT32_POLICY

Function = Callable[..., Any]


def converted(
    fn: Function,
    inputs: Sequence[Any],
    policy: jmp.Policy,
    *,
    context: Context = contextlib.nullcontext,
    repair: str = "",
) -> Any:
    """Returns `fn(*inputs)`, with every region that it marks converted.

    Args:
      fn: runs the model. It must take all that is the user's through `inputs`.
      inputs: the user's function or module, and its arguments.
      policy: says whether NNX objects that have no policy of their own are widened.
      context: entered around `fn`, and around derivative rules that JAX traces later.
      repair: more advice, for code that cannot be traced.
    """
    calls: list[_Call] = []

    def attempt() -> Any:
        call, resume = _Call(fn, inputs, policy), widening.current_attempt()
        calls[:] = [call]

        @contextlib.contextmanager
        def resumed() -> Iterator[None]:
            with resume(), context():
                yield

        with _undone_on_error(call.undo), _explaining_trace_errors(repair):
            values = convert.run(call.in_trace, context=resumed)
        return call.finish(values)

    return widening.trying_half_state(
        attempt, inputs, is_traced=lambda: any(call.has_returned for call in calls)
    )


def inspected(fn: Function, inputs: Sequence[Any], context: Context) -> tuple[AnyJaxpr, Any, Any]:
    """The jaxpr of a call, its abstract result, and its outputs. Nothing is changed."""

    def attempt() -> Any:
        call = _Call(fn, inputs, FLOAT32_POLICY, widens=lambda *_: False)
        with _undone_on_error(call.undo), context():
            traced = tracing.trace(call.in_trace)
        call.undo()
        return traced.jaxpr, call.result, traced.outputs

    return widening.trying_half_state(attempt, inputs)


def untraced(fn: Callable[[], Any], inputs: Sequence[Any]) -> Any:
    """`fn()`, for a call that converts nothing, but may have to try its half arrays another way."""

    def attempt() -> Any:
        with undoing_errors(inputs):
            return fn()

    return widening.trying_half_state(attempt, inputs, runs=True)


def undoing_errors(inputs: Sequence[Any]) -> AbstractContextManager[None]:
    """Puts the inputs back as they are now, if an error is raised."""
    return _undone_on_error(_objects.Snapshot(inputs, _may_be_written).restore)


def on_loan(
    fn: Function, inputs: Sequence[Any], policy: jmp.Policy, widens: Choice | None = None
) -> Any:
    """`fn(*inputs)` on lent NNX objects, at the current trace level."""
    loan = Loan(policy, widens)
    results = [fn(*loan.lend(inputs))]
    if loan.originals:
        loan.collect()
        roots = [results, inputs, loan.changes]
        search = _objects.Search(roots, lambda x: id(x) in loan.originals, _may_hold_arrays)
        _require_open(search)
        search.replace(loan.originals)
        loan.take_back()
    return results[0]


class _Call:
    def __init__(
        self, fn: Function, inputs: Sequence[Any], policy: jmp.Policy, widens: Choice | None = None
    ) -> None:
        self._fn, self._inputs, self._policy = fn, inputs, policy
        self._loan = Loan(policy, widens)
        self._scopes = ScopeWatcher(x for x in inputs if isinstance(x, nn.Module))
        self._before = _objects.Snapshot(inputs, _may_be_written)
        self._results: list[Any] = []

    @property
    def has_returned(self) -> bool:
        return bool(self._results)

    @property
    def result(self) -> Any:
        return self._results[0]

    def in_trace(self) -> list[Any]:
        """Runs the call, and returns the arrays that outlive it, those of its result first."""
        trace, loan = jax_internals.current_trace(), self._loan
        with self._scopes.watching():
            self._results.append(self._fn(*loan.lend(self._inputs)))
        loan.collect()
        keeps_dtypes = widening.is_asked_by(self._policy)
        variables = self._scopes.written(keep_dtypes=keeps_dtypes)
        for holder in self._before.changed() if keeps_dtypes else ():
            _store_over_halves(holder, self._before.of(holder))
        self._search = search = _objects.Search(
            [self._results, self._inputs, loan.changes, variables, flax_internals.interceptors()],
            lambda x: jax_internals.belongs_to(x, trace) or id(x) in loan.originals,
            lambda x: {} if self._scopes.accounts_for(x) else _may_hold_arrays(x),
        )
        _require_open(search)
        self._created = list(filter(flax_internals.belongs_to_this_trace, search.others))
        self._tracers = [x for key, x in search.targets.items() if key not in loan.originals]
        return list(self._tracers)

    def finish(self, values: Sequence[Any]) -> Any:
        by_id = dict(zip(map(id, self._tracers), values, strict=True))
        clones = self._loan.cloned_values(self._created)
        self._search.replace(by_id | self._loan.originals)
        self._scopes.store()
        for item in self._created:
            flax_internals.move_to_this_trace(item)
        for variable, stored in clones:
            variable.set_raw_value(stored)
        self._loan.take_back()
        return self.result

    def undo(self) -> None:
        self._before.restore()
        self._scopes.roll_back()


@contextlib.contextmanager
def _undone_on_error(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        undo()
        raise


def _store_over_halves(holder: Any, before: _objects.Contents) -> None:
    """For the objects among the arguments that are no pytrees, and so were not copied."""
    now, trace = _objects.contents(holder), jax_internals.current_trace()
    for key, old in arguments.overwritten(holder, before, now).items():
        if is_half(old) and jax_internals.belongs_to(now.get(key), trace):
            now[key] = regions.stored(now[key], old.dtype)
    _objects.update(holder, now)


def _may_hold_arrays(value: Any) -> _objects.Contents:
    """Of a Linen module only its fields and scope, since its `setup` will run again."""
    if not issubclass(type(value), nn.Module):
        return _objects.contents(value)
    own, names = vars(value), (*flax_internals.field_names(value), "scope")
    return {(_objects.ATTRIBUTE, name): own[name] for name in names if name in own}


def _may_be_written(value: Any) -> _objects.Contents:
    """Without what Flax keeps, and without the callee, which may lead to a whole trainer."""
    if issubclass(type(value), nn.Module | nnx.Pytree):
        held = _may_hold_arrays(value).items()
        return {key: item for key, item in held if flax_internals.is_users_attribute(key[1])}
    is_callee = callable(value) and not inspect.isbuiltin(value)
    is_closed = is_callee or flax_internals.is_flax_object(value) or type(value) is queue.Queue
    return {} if is_closed else _may_hold_arrays(value)


def _require_open(search: _objects.Search) -> None:
    for holder in search.sealed():
        name = " ".join(filter(None, [type(holder).__name__, getattr(holder, "__qualname__", "")]))
        raise TypeError(
            f"mpjax cannot bring this object out of a call under a policy: {name}. It holds arrays "
            "or modules of the traced call, and Python has no way to replace them. Return or store "
            "a list in its place, or make it outside the policy."
        )


@contextlib.contextmanager
def _explaining_trace_errors(repair: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        error.add_note(
            "mpjax traces code under a policy as jax.jit does, so that code cannot read the values "
            f"of arrays. Use jax.lax control flow, or move that step outside the policy.{repair}"
        )
        raise
