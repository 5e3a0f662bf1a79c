"""Traces a call and writes back what it changed: one sequence for functions and all frameworks.

Inside the trace, the call runs on copies of its mutable state, which each framework's `CallState`
provides. Every array of the trace that can then be reached from its result, its inputs or that
state becomes an output of the jaxpr. Afterwards each is replaced by its value where it stands, so
results and arguments need not be pytrees.

Code that a result runs later, such as a closure, is outside the policy. An iterator over arrays of
the call cannot be brought out, and a global cannot keep one. If the call raises, or runs under
`audit`, its writes are undone. The search covers closures too, so its time grows with everything
that the call can reach.
"""

import contextlib
import functools
import inspect
import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import jax
import jmp

from mpjax._src import pipeline
from mpjax._src.call import upcasting
from mpjax._src.call.arguments import Arguments, overwritten
from mpjax._src.compat import jax_internals
from mpjax._src.frameworks import interface
from mpjax._src.ir import evaluation, regions
from mpjax._src.rewrite.editor import Context
from mpjax._src.util.dtypes import PyTree, is_half
from mpjax._src.util.objects import Contents, Search, Snapshot, contents, update
from mpjax._src.util.trees import Args, Function, Pairs

T = TypeVar("T")
_UNTRACEABLE = (
    "mpjax traces code under a policy as jax.jit does, so that code cannot read the values of "
    "arrays. Use jax.lax control flow, or move that step outside the policy."
)


def converted(
    fn: Function,
    inputs: Args,
    policy: jmp.Policy | None,
    *,
    context: Context = contextlib.nullcontext,
    repair: str = "",
    is_part: bool = False,
) -> object:
    """Returns `fn(*inputs)`, with every region that it marks converted.

    Args:
      fn: runs the model. It must receive all of the user's objects through `inputs`.
      inputs: the user's function or module, and its arguments.
      policy: says whether stateful objects that have no policy of their own are upcast. With
        `None`, `fn` gets all its inputs as they are.
      context: entered around `fn`, and around derivative rules that JAX traces later.
      repair: more advice, for code that cannot be traced.
      is_part: whether the call runs only a part of the model that was given the policy.
    """
    upcasting.require_visible(policy)
    calls: list[_Call] = []

    def attempt() -> object:
        calls[:] = [call := _Call(fn, inputs, policy)]
        resumed, rounded = upcasting.resuming(context), upcasting.upcast_by_grad()
        try:
            with undone_on_error(call.undo):
                values = pipeline.run(
                    call.in_trace, context=resumed, upcast_by_grad=rounded, is_part=is_part
                )
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            error.add_note(_UNTRACEABLE + repair)
            raise
        return call.finish(values)

    return upcasting.retrying_dtypes(
        attempt, inputs, is_traced=lambda: any(call.results for call in calls)
    )


def inspected(fn: Function, inputs: Args, context: Context) -> tuple[evaluation.Traced, PyTree]:
    """Returns the trace of a call, and its abstract result. Nothing is changed."""

    def attempt() -> tuple[evaluation.Traced, PyTree]:
        call = _Call(fn, inputs, None)
        try:
            with context():
                return evaluation.trace(call.in_trace), call.results[0]
        finally:
            call.undo()

    return upcasting.retrying_dtypes(attempt, inputs)


def untraced(fn: Callable[[], T], inputs: Args) -> T:
    """Returns `fn()`, for a call that converts nothing but may need a retry in other dtypes."""

    def attempt() -> T:
        with undoing_errors(inputs):
            return fn()

    return upcasting.retrying_dtypes(attempt, inputs, runs=True)


def undoing_errors(inputs: Args) -> AbstractContextManager[None]:
    """Returns a context that puts the inputs back as they are now, if an error is raised."""
    return undone_on_error(Snapshot(inputs, _writable_contents).restore)


def call_on_copies(fn: Function, inputs: Args, policy: jmp.Policy | None) -> object:
    """Returns `fn(*inputs)`, run on copies of its stateful objects without a new trace."""
    states = [each.call_state(inputs, policy, is_traced=False) for each in interface.adapters()]
    return call_with_states(fn, inputs, states)


def call_with_states(fn: Function, inputs: Args, states: Sequence[interface.CallState]) -> object:
    """Returns `fn(*inputs)`, run on the copies that these states make, without a new trace."""
    results: list[PyTree] = []
    originals, written = _run(fn, inputs, states, results)
    if originals:
        search = Search(
            [results, inputs, written], lambda x: id(x) in originals, interface.contents
        )
        _require_open(search)
        search.replace(originals)
        for state in states:
            state.write_back()
    return results[0]


class _Call:
    """One attempt at tracing a call. `finish` or `undo` must follow `in_trace`."""

    def __init__(self, fn: Function, inputs: Args, policy: jmp.Policy | None) -> None:
        self._fn, self._inputs, self._policy = fn, inputs, policy
        self._states: dict[interface.Adapter, interface.CallState] = {}
        self._begin_states()
        self._snapshot = Snapshot(inputs, _writable_contents)
        self.results: list[PyTree] = []  # holds the result, once the model's code has returned

    def _begin_states(self) -> None:
        for each in interface.adapters():
            if each not in self._states:
                self._states[each] = each.call_state(self._inputs, self._policy, is_traced=True)

    def in_trace(self) -> list[jax.Array]:
        """Runs the call, and returns the arrays that outlive it, those of its result first."""
        trace, states = jax_internals.current_trace(), self._states.values()
        originals, written = _run(self._fn, self._inputs, list(states), self.results)
        upcasting.end_probe()
        self._begin_states()  # the call may have imported a framework, and made objects of it
        for holder in self._snapshot.changed() if upcasting.applies_to(self._policy) else ():
            _store_over_halves(holder, self._snapshot.before(holder))
        self._search = search = Search(
            [self.results, self._inputs, written],
            lambda x: jax_internals.belongs_to(x, trace) or id(x) in originals,
            lambda x: {} if any(s.accounts_for(x) for s in states) else interface.contents(x),
        )
        _require_open(search)
        for state in states:
            state.note_reached(search.others)
        self._originals = originals
        self._tracers = [x for key, x in search.targets.items() if key not in originals]
        return list(self._tracers)

    def finish(self, values: Sequence[jax.Array]) -> object:
        """Replaces the tracers that `in_trace` returned with `values`, and returns the result."""
        by_id = dict(zip(map(id, self._tracers), values, strict=True))
        self._search.replace({**by_id, **self._originals})
        for state in self._states.values():
            state.write_back()
        return self.results[0]

    def undo(self) -> None:
        self._snapshot.restore()
        for state in self._states.values():
            state.roll_back()


def _run(
    fn: Function, inputs: Args, states: Sequence[interface.CallState], results: list[PyTree]
) -> tuple[dict[int, object], list[object]]:
    """Calls `fn` on copies of its inputs, and appends the result to `results`.

    Returns the original of each copy by the copy's id, and the objects that hold the call's writes.
    """
    pairs: Pairs = {}

    def copy_in(leaf: object) -> object:
        return functools.reduce(lambda value, state: state.copy_in(value, pairs), states, leaf)

    arguments = Arguments(copy_in, inputs, pairs)
    with interface.entering(state.running() for state in states):
        results.append(fn(*arguments.copied))
    arguments.write_back()
    originals = arguments.containers | {k: x for each in states for k, x in each.originals.items()}
    return originals, [state.collect(arguments.returned) for state in states]


@contextlib.contextmanager
def undone_on_error(undo: Callable[[], None]) -> Iterator[None]:
    """A context that calls `undo` if its block raises."""
    try:
        yield
    except BaseException:
        undo()
        raise


def _store_over_halves(holder: object, before: Contents) -> None:
    """Rounds the values that a call wrote over half arrays in an argument that is not a pytree.

    Such an argument is not copied, so `Arguments.write_back` does not round them.
    """
    now, trace = contents(holder), jax_internals.current_trace()
    for key, old in overwritten(holder, before, now).items():
        if is_half(old) and jax_internals.belongs_to(now.get(key), trace):
            now[key] = regions.stored(now[key], old.dtype)
    update(holder, now)


def _writable_contents(value: object) -> Contents:
    """Returns the contents of an object that must be restored if a call fails.

    It skips a framework's internals, queues, and callables, which may lead to a whole trainer.
    """
    if interface.is_framework_object(value):
        return interface.contents(value, users_only=True)
    is_callee = callable(value) and not inspect.isbuiltin(value)
    return {} if is_callee or type(value) is queue.Queue else contents(value)


def _require_open(search: Search) -> None:
    """Raises if the search found a target in an object that cannot be changed."""
    for holder in search.sealed():
        name = " ".join(filter(None, [type(holder).__name__, getattr(holder, "__qualname__", "")]))
        raise TypeError(
            f"This object cannot leave code that has a policy: {name}. It holds tracers or "
            "temporary copies of modules, which mpjax cannot replace. Return or store a list "
            "instead, or create the object outside the policy."
        )
