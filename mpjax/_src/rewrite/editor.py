"""Running passes over a jaxpr.

A pass is a function `run(graph, edit)`. It reads the `Graph`, and proposes changes to the `Editor`,
which applies those that break no rule. A `Rewriter` does so for each pass in order.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.ir import analysis, calls, equations, normal_form
from mpjax._src.ir.graph import Graph, Place
from mpjax._src.ir.regions import Region
from mpjax._src.rewrite import replacement
from mpjax._src.rewrite.replacement import Replacement, check_reordering
from mpjax._src.util.dtypes import DType

Context: TypeAlias = Callable[[], AbstractContextManager[object]]


class Declined(Exception):
    """Raised by a matcher whose rewrite does not apply. Its text is the reason, for the user."""


class Note(NamedTuple):
    """The record that a pass fired at an equation, or that it declined and why."""

    name: str
    eqn: JaxprEqn
    region: Region
    reason: str | None
    details: tuple[str, ...] = ()  # more about how it fired, for `audit` or a warning


class Pass(NamedTuple):
    """One rewrite, and the jaxprs that it is run on."""

    name: str  # as `audit` shows it
    run: Callable[[Graph, Editor], None]
    is_essential: bool = False  # it is no optimisation, and so runs under `passes=minimal` too
    in_rules: bool = True  # whether it runs on custom derivative rules
    when_eager: bool = True  # whether it runs on a call that nothing will differentiate

    def runs_at(self, place: Place) -> bool:
        is_ruled_out = place.in_derivative_rule and not self.in_rules
        return not is_ruled_out and (self.when_eager or not place.is_eager)


class Editor:
    """Collects one pass's changes, so that the graph stays as it was while the pass reads it.

    A change that no pass may make is left out, and its note then gives the reason.
    """

    def __init__(self, rewriter: Rewriter, running: Pass, graph: Graph) -> None:
        self.graph, self.rewriter = graph, rewriter
        self.notes: list[Note] = []
        self._name, self._is_essential = running.name, running.is_essential
        self._proposed: dict[Replacement, int] = {}  # with the place of its note
        self._eqns = graph.eqns

    def note(self, eqn: JaxprEqn, reason: str | None = None, details: tuple[str, ...] = ()) -> None:
        """Records that the pass fired at an equation, or the reason that it declined."""
        self.notes.append(Note(self._name, eqn, self.graph.region(eqn), reason, details))

    def replace(
        self,
        eqn: JaxprEqn,
        *,
        absorbs: Iterable[JaxprEqn] = (),
        ignores: Iterable[Atom] = (),
        noted: JaxprEqn | None = None,
        details: tuple[str, ...] = (),
    ) -> Replacement:
        """Begins the replacement of an equation.

        Args:
          absorbs: the earlier equations whose work it does too. Those that are then unread go.
          ignores: the values that these read, and that the pass has shown to make no difference.
          noted: the equation at which the pass is said to fire, if it is another.
          details: for its note.
        """
        new = Replacement(self.graph, eqn, absorbs, ignores)
        self._proposed[new] = len(self.notes)
        self.note(noted or eqn, details=details)
        return new

    def replace_all(self, eqns: Sequence[JaxprEqn], rebuilt: Collection[JaxprEqn] = ()) -> None:
        """Proposes a whole new list of equations, for a pass that reorders or regroups them.

        Such a pass makes its own notes. The `rebuilt` equations may go though they have custom
        rules, since the pass has traced those rules, found no effect in them, and given them to the
        new equations.
        """
        if len(eqns) == len(self._eqns) and all(map(lambda a, b: a is b, eqns, self._eqns)):
            return
        # The one essential pass that does so is `bodies`, whose changes have all been checked.
        if not self._is_essential and (reason := check_reordering(self.graph, eqns, rebuilt)):
            self.notes = [note._replace(reason=note.reason or reason) for note in self.notes]
        else:
            self._eqns = eqns

    def trace(
        self, fn: Callable[..., Any], avals: Sequence[Any], site: JaxprEqn, outs: Sequence[Var]
    ) -> AnyJaxpr | None:
        """Traces `fn` for splicing in at `site`. `None` if its results lack the types of `outs`."""
        try:
            traced = jax_internals.trace_like(site, fn, avals)
        except jax_internals.ShardingTypeError:
            return None
        found, wanted = (
            [aval.update_weak_type(False).str_short() for aval in types]
            for types in (traced.out_avals, [var.aval for var in outs])
        )
        return traced if found == wanted else None

    def finish(self) -> Graph:
        """The graph with the accepted changes, and without what they have left unread."""
        accepted = self._accepted()
        if not accepted:
            is_same = self._eqns is self.graph.eqns
            return self.graph if is_same else self.graph.with_eqns(self._eqns)
        eqns = [e for eqn in self._eqns for e in (accepted[eqn].eqns if eqn in accepted else [eqn])]
        absorbed = {var for new in accepted.values() for e in new.absorbs for var in e.outvars}
        eqns = _with_shared_copies(eqns, accepted.values())
        return self.graph.with_eqns(equations.live(eqns, self.graph.outvars, absorbed))

    def _accepted(self) -> dict[JaxprEqn, Replacement]:
        """The proposals that pass the checks. Of two that claim one equation, the first wins."""
        accepted: dict[JaxprEqn, Replacement] = {}
        absorbed: set[JaxprEqn] = set()
        for new in self._proposed:
            taken = new.original, *new.absorbs
            is_claimed = new.original in absorbed or not accepted.keys().isdisjoint(taken)
            reason = replacement.check_replacement(self.graph, new, is_essential=self._is_essential)
            if is_claimed or reason:
                self._refuse(new, reason or replacement.CLAIMED)
            else:
                accepted[new.original] = new
                absorbed.update(new.absorbs)
        made: set[Atom] = {*self.graph.invars, *self.graph.original.constvars}
        for eqn in self._eqns if accepted else ():
            if eqn in accepted and not made.issuperset(equations.inputs_of(accepted[eqn].eqns)):
                self._refuse(accepted.pop(eqn), replacement.UNMADE)
            made.update(equations.producers(accepted[eqn].eqns) if eqn in accepted else eqn.outvars)
        return accepted

    def _refuse(self, new: Replacement, reason: str) -> None:
        place = self._proposed[new]
        self.notes[place] = self.notes[place]._replace(reason=reason)


def _with_shared_copies(eqns: list[JaxprEqn], changes: Iterable[Replacement]) -> list[JaxprEqn]:
    """Merges the casts that several replacements have made of one value to one dtype."""
    known: dict[tuple[Atom, DType], Atom] = {}
    copies: set[Var] = set()
    for new in changes:
        known.update(new.given_copies)
        copies.update(new.copies)
    renamed: dict[Var, Atom] = {}
    kept = []
    for eqn in eqns:
        eqn = equations.substituted(eqn, renamed)
        if eqn.outvars and (copy := eqn.outvars[0]) in copies:
            first = known.setdefault((eqn.invars[0], equations.aval(copy).dtype), copy)
            if first is not copy:
                renamed[copy] = first
                continue
        if equations.is_widening(eqn):
            known[eqn.outvars[0], equations.aval(eqn.invars[0]).dtype] = eqn.invars[0]
        kept.append(eqn)
    return kept


class Rewritten(NamedTuple):
    jaxpr: AnyJaxpr  # in the form of the original, with the same types at its boundary
    notes: tuple[Note, ...]  # of nested jaxprs too


# With `None` for no change: a cached value that held its own key would never be collected.
_Cached: TypeAlias = tuple[AnyJaxpr | None, tuple[Note, ...]]
Cache: TypeAlias = weakref.WeakKeyDictionary[AnyJaxpr, dict[Hashable, _Cached]]


class Rewriter:
    """Runs a list of passes over a jaxpr. The pass `bodies` calls it again for nested ones.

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
            graph = analysis.analyze(normal_form.normalize(jaxpr, place.region), place)
            known[key] = self._rewrite(jaxpr, graph)
        new, notes = known[key]
        return Rewritten(jaxpr if new is None else new, notes)

    def _rewrite(self, jaxpr: AnyJaxpr, original: Graph) -> _Cached:
        graph, notes = original, list[Note]()
        may_optimise = any(
            region.origin is not None and not region.is_minimal
            for eqn in graph.eqns
            for region in calls.regions_in(graph.region(eqn), eqn)
        )
        for each in self._passes:
            if each.runs_at(original.place) and (each.is_essential or may_optimise):
                each.run(graph, editor := Editor(self, each, graph))
                graph = editor.finish()
                notes += editor.notes
        new = None if graph is original else jax_internals.with_body(jaxpr, graph.jaxpr)
        return new, tuple(notes)
