"""Tracing a call and writing back what it changed: one sequence for functions and all frameworks.

Inside the trace, the call runs on state that the frameworks lend. Every array of the trace that can
then be reached from its result, its inputs or that state becomes an output of the jaxpr. Afterwards
each is replaced by its value where it stands, so results and arguments need not be pytrees.
"""

import contextlib
import functools
import inspect
import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jmp

from mpjax._src import pipeline
from mpjax._src.call import widening
from mpjax._src.call.arguments import Arguments, overwritten
from mpjax._src.compat import jax_internals
from mpjax._src.frameworks import interface
from mpjax._src.frameworks.interface import Loan
from mpjax._src.ir import evaluation, regions
from mpjax._src.rewrite.editor import Context
from mpjax._src.util.dtypes import PyTree, is_half
from mpjax._src.util.objects import Contents, Search, Snapshot, contents, update
from mpjax._src.util.trees import Args, Function, Pairs

T = TypeVar("T")


def converted(
    fn: Function,
    inputs: Args,
    policy: jmp.Policy,
    *,
    context: Context = contextlib.nullcontext,
    repair: str = "",
    is_part: bool = False,
) -> object:
    """Returns `fn(*inputs)`, with every region that it marks converted.

    Args:
      fn: runs the model. It must take all that is the user's through `inputs`.
      inputs: the user's function or module, and its arguments.
      policy: says whether lent objects that have no policy of their own are widened.
      context: entered around `fn`, and around derivative rules that JAX traces later.
      repair: more advice, for code that cannot be traced.
      is_part: whether it is only a part of the model that carries the policy.
    """
    widening.require_visible(policy)
    calls: list[_Call] = []

    def attempt() -> object:
        call, resume = _Call(fn, inputs, policy), widening.current_attempt()
        calls[:] = [call]

        @contextlib.contextmanager
        def resumed() -> Iterator[None]:
            with resume(), context():
                yield

        with _undone_on_error(call.undo), _explaining_trace_errors(repair):
            values = pipeline.run(
                call.in_trace,
                context=resumed,
                widened_by_grad=widening.with_rounded_gradients(),
                is_part=is_part,
            )
        return call.finish(values)

    return widening.trying_half_state(
        attempt, inputs, is_traced=lambda: any(call.results for call in calls)
    )


def converted_method(fn: Function, inputs: Args, policy: jmp.Policy, carries: bool) -> object:
    """As `converted`, where the inputs begin with a module and its unbound method."""
    method: Any = inputs[1]
    repair = f" `{method.__qualname__}(model, ...)` does that, and submodules keep their policy."
    is_part = not carries or method.__name__ != "__call__"
    return converted(fn, inputs, policy, repair=repair, is_part=is_part)


def inspected(fn: Function, inputs: Args, context: Context) -> tuple[evaluation.Traced, PyTree]:
    """The trace of a call, and its abstract result. Nothing is changed."""

    def attempt() -> tuple[evaluation.Traced, PyTree]:
        call = _Call(fn, inputs, None)
        with _undone_on_error(call.undo), context():
            traced = evaluation.trace(call.in_trace)
        call.undo()
        return traced, call.results[0]

    return widening.trying_half_state(attempt, inputs)


def untraced(fn: Callable[[], T], inputs: Args) -> T:
    """`fn()`, for a call that converts nothing, but may have to try its half arrays another way."""

    def attempt() -> T:
        with undoing_errors(inputs):
            return fn()

    return widening.trying_half_state(attempt, inputs, runs=True)


def undoing_errors(inputs: Args) -> AbstractContextManager[None]:
    """Puts the inputs back as they are now, if an error is raised."""
    return _undone_on_error(Snapshot(inputs, _may_be_written).restore)


def on_loan(fn: Function, inputs: Args, policy: jmp.Policy | None) -> object:
    """`fn(*inputs)` on lent objects, at the current trace level."""
    return with_loans(fn, inputs, _loans(inputs, policy, is_traced=False))


def with_loans(fn: Function, inputs: Args, loans: Sequence[Loan]) -> object:
    results: list[PyTree] = []
    originals, written = _run(fn, inputs, loans, results)
    if originals:
        roots = [results, inputs, written]
        search = Search(roots, lambda x: id(x) in originals, interface.contents)
        _require_open(search)
        search.replace(originals)
        for loan in loans:
            loan.take_back()
    return results[0]


def _loans(inputs: Args, policy: jmp.Policy | None, *, is_traced: bool) -> list[Loan]:
    return [each.loan(inputs, policy, is_traced=is_traced) for each in interface.adapters()]


def _run(
    fn: Function, inputs: Args, loans: Sequence[Loan], results: list[PyTree]
) -> tuple[dict[int, object], list[object]]:
    """Adds the result to a list. Returns the original of each copy, and what holds the writes."""
    pairs: Pairs = {}

    def lend(leaf: object) -> object:
        return functools.reduce(lambda value, loan: loan.lend(value, pairs), loans, leaf)

    lent = Arguments(lend, inputs, pairs)
    with interface.entering(loan.running() for loan in loans):
        results.append(fn(*lent.lent))
    lent.write_back()
    originals = lent.containers | {key: x for loan in loans for key, x in loan.originals.items()}
    return originals, [loan.collect(lent.returned) for loan in loans]


class _Call:
    def __init__(self, fn: Function, inputs: Args, policy: jmp.Policy | None) -> None:
        self._fn, self._inputs = fn, inputs
        self._keeps_dtypes = widening.keeps_dtypes(policy)
        self._loans = _loans(inputs, policy, is_traced=True)
        self._before = Snapshot(inputs, _may_be_written)
        self.results: list[PyTree] = []  # one, once the model's code has returned

    def in_trace(self) -> list[jax.Array]:
        """Runs the call, and returns the arrays that outlive it, those of its result first."""
        trace, loans = jax_internals.current_trace(), self._loans
        originals, written = _run(self._fn, self._inputs, loans, self.results)
        widening.end_probe()
        for holder in self._before.changed() if self._keeps_dtypes else ():
            _store_over_halves(holder, self._before.of(holder))
        self._search = search = Search(
            [self.results, self._inputs, written],
            lambda x: jax_internals.belongs_to(x, trace) or id(x) in originals,
            lambda x: {} if any(loan.accounts_for(x) for loan in loans) else interface.contents(x),
        )
        _require_open(search)
        for loan in loans:
            loan.note_reached(search.others)
        self._originals = originals
        self._tracers = [x for key, x in search.targets.items() if key not in originals]
        return list(self._tracers)

    def finish(self, values: Sequence[jax.Array]) -> object:
        by_id = dict(zip(map(id, self._tracers), values, strict=True))
        self._search.replace({**by_id, **self._originals})
        for loan in self._loans:
            loan.take_back()
        return self.results[0]

    def undo(self) -> None:
        self._before.restore()
        for loan in self._loans:
            loan.roll_back()


@contextlib.contextmanager
def _undone_on_error(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        undo()
        raise


def _store_over_halves(holder: object, before: Contents) -> None:
    """For the objects among the arguments that are no pytrees, and so were not copied."""
    now, trace = contents(holder), jax_internals.current_trace()
    for key, old in overwritten(holder, before, now).items():
        if is_half(old) and jax_internals.belongs_to(now.get(key), trace):
            now[key] = regions.stored(now[key], old.dtype)
    update(holder, now)


def _may_be_written(value: object) -> Contents:
    """Without what a framework keeps, and without the callee, which may lead to a whole trainer."""
    if interface.is_lent(value) or interface.is_bound(value):
        return interface.contents(value, users_only=True)
    is_callee = callable(value) and not inspect.isbuiltin(value)
    return {} if is_callee or type(value) is queue.Queue else contents(value)


def _require_open(search: Search) -> None:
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
