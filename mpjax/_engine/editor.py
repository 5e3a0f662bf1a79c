"""How a pass changes a graph, and records what it did."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from jax import Array
from jax.core import AbstractValue
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, primitives

from mpjax._compat import jax_internals
from mpjax._compat.jax_dtypes import STORED_FLOAT16
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._dtypes import DType
from mpjax._engine import refusals
from mpjax._engine.jaxprs import equations, inlining
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.regions import Region

if TYPE_CHECKING:
    from mpjax._engine.walk import Walk

PassT = TypeVar("PassT", bound=Callable[..., None])


def essential(run: PassT) -> PassT:
    """Marks a pass that is no optimisation, and so runs under `passes=minimal` too."""
    vars(run)["is_essential"] = True
    return run


class Note(NamedTuple):
    """A place where a pass fired, or where it declined and why."""

    name: str
    eqn: JaxprEqn
    region: Region
    reason: str | None
    details: tuple[str, ...] = ()  # of how it fired, in the pass's own terms


class Replacement:
    """The equations that take one equation's place. They must make all of its variables."""

    def __init__(
        self, graph: Graph, original: JaxprEqn, absorbs: Iterable[JaxprEqn], ignores: Iterable[Atom]
    ) -> None:
        self.original, self.ignores = original, list(ignores)
        self.absorbs = [eqn for eqn in dict.fromkeys(absorbs) if eqn is not original]
        self.eqns: list[JaxprEqn] = []
        self.copies: set[Var] = set()
        self.twins: dict[tuple[Atom, DType], Atom] = {}
        self._graph = graph

    def add(self, *eqns: JaxprEqn) -> None:
        self.eqns += eqns

    def emit(self, primitive: Primitive, inputs: Sequence[Atom], out: Var, **params: object) -> Var:
        self.add(equations.beside(self.original, primitive, inputs, out, **params))
        return out

    def like(self, atom: Atom, dtype: DType | None = None) -> Var:
        """A new variable that stands for `atom`, in its dtype or another."""
        var = Var(atom.aval) if dtype is None else equations.retyped(atom, dtype)
        self._graph.share_facts(var, atom)
        return var

    def copy(self, atom: Atom, dtype: DType) -> Atom:
        """In that dtype. A value gets one such copy at most, and none if it was just widened."""
        if equations.aval(atom).dtype == dtype:
            return atom
        if isinstance(atom, Literal) and dtype is not STORED_FLOAT16:
            return Literal(np.asarray(atom.val).astype(dtype), equations.retyped(atom, dtype).aval)
        self.add(equations.conversion(self.original, atom, copy := self.like(atom, dtype)))
        self.copies.add(copy)
        return copy

    def operand(self, atom: Atom, dtype: DType) -> Atom:
        """A copy that derivatives pass through, shared only if that sums two cotangents at most.

        One addition in half gives what adding in fp32 and rounding gives. More would lose terms.
        """
        readers = self._graph.readers(atom)
        if sum(eqn.invars.count(atom) if eqn else 1 for eqn in readers) <= 2:
            return self.copy(atom, dtype)
        self.convert(atom, own := self.like(atom, dtype))
        return own

    def offer(self, twin: Var, out: Var) -> None:
        """Lets `twin` serve as every copy of `out` in its dtype."""
        self.twins[out, equations.aval(twin).dtype] = twin

    def convert(self, source: Atom, out: Var) -> None:
        self.add(equations.conversion(self.original, source, out))

    def splice(
        self, traced: AnyJaxpr, inputs: Sequence[Atom], outs: Sequence[Var] = ()
    ) -> list[Atom]:
        """Adds the equations of a jaxpr, and returns its results. They are `outs`, if given."""
        eqns, results = inlining.expand(self.original.replace(invars=list(inputs)), traced)
        made, renamed = equations.producers(eqns), dict[Var, Var]()
        for result, out in zip(results, outs, strict=False):
            if isinstance(result, Var) and result in made and result not in renamed:
                renamed[result] = out
            else:
                eqns.append(equations.beside(self.original, primitives.copy_p, [result], out))
        for eqn in eqns:
            outvars = [renamed.get(var, var) for var in eqn.outvars]
            self.add(equations.substituted(eqn, renamed).replace(outvars=outvars))
        return list(outs) or results


class Editor:
    """Collects one pass's changes, so that the graph stays as it was while the pass reads it.

    A change that no pass may make is left out, and its note then gives the reason.
    """

    def __init__(self, name: str, graph: Graph, walk: Walk, *, is_essential: bool = False) -> None:
        self.graph, self.walk = graph, walk
        self.notes: list[Note] = []
        self._name, self._is_essential = name, is_essential
        self._proposed: dict[Replacement, int] = {}  # with the place of its note
        self._eqns = graph.eqns

    def note(self, eqn: JaxprEqn, reason: str | None = None) -> None:
        """Records that the pass fired at an equation, or the reason that it declined."""
        self.notes.append(Note(self._name, eqn, self.graph.region(eqn), reason))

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
        self.note(noted or eqn)
        self.notes[-1] = self.notes[-1]._replace(details=details)
        return new

    def replace_all(self, eqns: Sequence[JaxprEqn], rebuilt: Collection[JaxprEqn] = ()) -> None:
        """For a pass that reorders or regroups equations. It makes its own notes.

        The `rebuilt` ones may go though they have custom rules, since it has traced those rules,
        found no effect in them, and given them to the new equations.
        """
        if len(eqns) == len(self._eqns) and all(map(lambda a, b: a is b, eqns, self._eqns)):
            return
        if reason := refusals.of_new_order(
            self.graph, eqns, rebuilt, is_essential=self._is_essential
        ):
            self.notes = [note._replace(reason=note.reason or reason) for note in self.notes]
        else:
            self._eqns = eqns

    def trace(
        self, fn: Callable[..., Sequence[Array]], avals: Sequence[AbstractValue], site: JaxprEqn
    ) -> AnyJaxpr:
        """A jaxpr to splice in at `site`, traced as that was."""
        with jax_internals.as_when_traced(site):
            return jax_internals.trace_on_types(fn, avals, self.graph.original)

    def finish(self) -> Graph:
        accepted = self._accepted()
        if not accepted:
            is_same = self._eqns is self.graph.eqns
            return self.graph if is_same else self.graph.with_eqns(self._eqns)
        eqns = [e for eqn in self._eqns for e in (accepted[eqn].eqns if eqn in accepted else [eqn])]
        absorbed = {var for new in accepted.values() for e in new.absorbs for var in e.outvars}
        eqns = _with_shared_copies(eqns, accepted.values())
        return self.graph.with_eqns(equations.live(eqns, self.graph.outvars, absorbed))

    def _accepted(self) -> dict[JaxprEqn, Replacement]:
        accepted: dict[JaxprEqn, Replacement] = {}
        absorbed: set[JaxprEqn] = set()
        for new in self._proposed:
            taken = new.original, *new.absorbs
            is_claimed = new.original in absorbed or not accepted.keys().isdisjoint(taken)
            reason = refusals.of_replacement(self.graph, new, is_essential=self._is_essential)
            if is_claimed or reason:
                self._refuse(new, reason or refusals.CLAIMED)
            else:
                accepted[new.original] = new
                absorbed.update(new.absorbs)
        made: set[Atom] = {*self.graph.invars, *self.graph.original.constvars}
        for eqn in self._eqns if accepted else ():
            if eqn in accepted and not made.issuperset(equations.inputs_of(accepted[eqn].eqns)):
                self._refuse(accepted.pop(eqn), refusals.UNMADE)
            made.update(equations.producers(accepted[eqn].eqns) if eqn in accepted else eqn.outvars)
        return accepted

    def _refuse(self, new: Replacement, reason: str) -> None:
        place = self._proposed[new]
        self.notes[place] = self.notes[place]._replace(reason=reason)


def _with_shared_copies(eqns: list[JaxprEqn], changes: Iterable[Replacement]) -> list[JaxprEqn]:
    known: dict[tuple[Atom, DType], Atom] = {}
    copies: set[Var] = set()
    for new in changes:
        known.update(new.twins)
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
