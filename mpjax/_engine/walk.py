"""Running a list of passes over a jaxpr. One of them, `bodies`, comes back here for nested ones."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._engine.editor import Editor, Note
from mpjax._engine.jaxprs import calls, normal_form
from mpjax._engine.jaxprs.graph import Graph, Place

Pass: TypeAlias = Callable[[Graph, Editor], None]
Context: TypeAlias = Callable[[], AbstractContextManager[object]]


class Rewritten(NamedTuple):
    jaxpr: AnyJaxpr  # in the form of the original, with the same types at its boundary
    notes: tuple[Note, ...]  # of nested jaxprs too


# With `None` for no change: a cached value that held its own key would never be collected.
_Cached: TypeAlias = tuple[AnyJaxpr | None, tuple[Note, ...]]
Cache: TypeAlias = weakref.WeakKeyDictionary[AnyJaxpr, dict[Hashable, _Cached]]


class Walk:
    """Call it on a jaxpr and its place.

    Args:
      passes: what to do with each jaxpr, in order.
      resume: restores the context of tracing, since JAX traces derivative rules only later.
      cache: lets equal calls share their jaxprs, and so their compiled programs.
    """

    def __init__(self, passes: Sequence[Pass], resume: Context, cache: Cache | None = None) -> None:
        self.resume = resume
        self._passes = tuple(passes)
        self._cache = weakref.WeakKeyDictionary() if cache is None else cache

    def __call__(self, jaxpr: AnyJaxpr, place: Place) -> Rewritten:
        known, key = self._cache.setdefault(jaxpr, {}), (self._passes, place)
        if key not in known:
            known[key] = self._rewrite(jaxpr, Graph.of(normal_form.of(jaxpr, place.region), place))
        new, notes = known[key]
        return Rewritten(jaxpr if new is None else new, notes)

    def _rewrite(self, jaxpr: AnyJaxpr, original: Graph) -> _Cached:
        graph, notes = original, list[Note]()
        may_optimise = any(
            region.origin is not None and not region.is_minimal
            for eqn in graph.eqns
            for region in calls.regions_in(graph.region(eqn), eqn)
        )
        for run in self._passes:
            is_essential = getattr(run, "is_essential", False)
            if not (is_essential or may_optimise):
                continue
            name = run.__module__.rpartition(".")[2]
            editor = Editor(name, graph, self, is_essential=is_essential)
            run(graph, editor)
            graph = editor.finish()
            notes += editor.notes
        new = None if graph is original else jax_internals.with_body(jaxpr, graph.jaxpr)
        return new, tuple(notes)
