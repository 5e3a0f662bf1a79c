"""Running passes over a jaxpr, and checking what they propose.

A pass is a function `run(graph, edit)`. It reads the `Graph`, and proposes `Replacement`s to the
`Editor`, which applies those that pass its checks. A `Rewriter` runs a list of passes in order.

The checks turn common mistakes of a matcher into a lost optimisation. Each returns the reason for a
refusal, which `audit` shows, or `None`. They do not cover every rewrite:

- `remat` and `loss` use `replace_all`, which gets only `check_reordering`. Nothing checks that they
  account for every step that they drop.
- `bodies` uses it too, and is not checked, since the passes that it runs on nested jaxprs are.
- Where a pass rebuilds the body of a call, as `masks_in_calls` and `boundaries` do, the editor sees
  the call's operands, results, custom rules and effects, but not the new body's arithmetic.
- `ir.normal_form`, `batchnorm` and `inference` change jaxprs without it.

No check can tell whether the new equations compute the same function.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, primitives

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import is_stored
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.ir import analysis, calls, equations, kinds, normal_form, rounding
from mpjax._src.ir.define import scale_p, with_tangent_p
from mpjax._src.ir.graph import Graph, Place
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.regions import MINIMAL, Region
from mpjax._src.util.dtypes import HALF, DType

IMMOVABLE = "a custom derivative rule or a side effect would be moved, repeated or dropped"
CLAIMED = "another optimisation has already replaced one of its operations"
UNACCOUNTED = "an operation that mpjax does not recognise would be dropped"
OTHER_READERS = "a value that is needed in fp32 elsewhere would be rounded"
BETWEEN_MESHES = "it moves a value to another mesh"
UNMADE = "it needs a value that has not been computed yet"


class Replacement:
    """The equations that replace one equation. They must compute all of its output variables."""

    def __init__(
        self, graph: Graph, original: JaxprEqn, absorbs: Iterable[JaxprEqn], ignores: Iterable[Atom]
    ) -> None:
        self.original, self.ignores = original, list(ignores)
        self.absorbs = [eqn for eqn in dict.fromkeys(absorbs) if eqn is not original]
        self.eqns: list[JaxprEqn] = []
        self.copies: set[Var] = set()
        self.given_copies: dict[tuple[Atom, DType], Atom] = {}
        self._graph = graph

    def add(self, *eqns: JaxprEqn) -> None:
        self.eqns += eqns

    def emit(self, primitive: Primitive, inputs: Sequence[Atom], out: Var, **params: object) -> Var:
        """Adds an equation with one result, and returns that result."""
        self.add(equations.new_eqn(self.original, primitive, inputs, out, **params))
        return out

    def like(self, atom: Atom, dtype: DType | None = None) -> Var:
        """A new variable with the shape, role and use of `atom`, in its dtype or in `dtype`."""
        var = Var(atom.aval) if dtype is None else equations.retyped(atom, dtype)
        self._graph.share_facts(var, atom)
        return var

    def copy(self, atom: Atom, dtype: DType) -> Atom:
        """Returns `atom` cast to `dtype`. All replacements of one pass share a single such cast."""
        if equations.aval(atom).dtype == dtype:
            return atom
        if isinstance(atom, Literal) and not is_stored(dtype):
            return Literal(np.asarray(atom.val).astype(dtype), equations.retyped(atom, dtype).aval)
        self.add(equations.conversion(self.original, atom, copy := self.like(atom, dtype)))
        self.copies.add(copy)
        return copy

    def operand(self, atom: Atom, dtype: DType) -> Atom:
        """Like `copy`, but for a value that derivatives pass through.

        The cast is shared only if the value is read at most twice. Adding two cotangents in half
        gives the same result as adding them in fp32 and rounding, but a longer half sum would lose
        terms.
        """
        readers = self._graph.readers(atom)
        if sum(eqn.invars.count(atom) if eqn else 1 for eqn in readers) <= 2:
            return self.copy(atom, dtype)
        self.convert(atom, own := self.like(atom, dtype))
        return own

    def offer(self, half: Var, out: Var) -> None:
        """Makes every `copy(out, half.dtype)` in this pass resolve to the variable `half`."""
        self.given_copies[out, equations.aval(half).dtype] = half

    def convert(self, source: Atom, out: Var) -> None:
        """Adds a cast from `source` to `out`."""
        self.add(equations.conversion(self.original, source, out))

    def call(
        self, fn: Callable[..., Any], inputs: Sequence[Atom], outs: Sequence[Var] = ()
    ) -> list[Atom]:
        """Traces `fn` on the inputs' types, adds its equations, and returns its results."""
        avals = [x.aval for x in inputs]
        traced = jax_internals.trace_like(self.original, lambda *x: jax.tree.leaves(fn(*x)), avals)
        return self.splice(traced, inputs, outs)

    def scale(self, atom: Atom, factor: float) -> Atom:
        return atom if factor == 1 else self.emit(scale_p, [atom], self.like(atom), factor=factor)

    def splice(
        self, traced: AnyJaxpr, inputs: Sequence[Atom], outs: Sequence[Var] = ()
    ) -> list[Atom]:
        """Adds the equations of a jaxpr and returns its results, which are `outs` if given."""
        eqns, results = normal_form.expand(self.original.replace(invars=list(inputs)), traced)
        made, renamed = equations.producers(eqns), dict[Var, Var]()
        for result, out in zip(results, outs, strict=False):
            if isinstance(result, Var) and result in made and result not in renamed:
                renamed[result] = out
            else:
                eqns.append(equations.new_eqn(self.original, primitives.copy_p, [result], out))
        for eqn in eqns:
            outvars = [renamed.get(var, var) for var in eqn.outvars]
            self.add(equations.substituted(eqn, renamed).replace(outvars=outvars))
        return list(outs) or results


def check_replacement(graph: Graph, new: Replacement, *, is_essential: bool) -> str | None:
    """Why the replacement of one equation is refused, if it is."""
    if not is_essential and any(map(graph.is_minimal, (new.original, *new.absorbs))):
        return MINIMAL
    if equations.changes_mesh(new.original):
        return BETWEEN_MESHES
    skipped = [*new.absorbs, *_made_only_for(graph, new)]
    if calls.immovable(skipped) or calls.immovable(new.eqns) != calls.immovable([new.original]):
        return IMMOVABLE
    if not equations.producers(new.eqns).keys() >= set(new.original.outvars):
        return UNMADE
    if not _accounts_for_all(graph, new):
        return UNACCOUNTED
    return None if all(_roundings_allowed(graph, new)) else OTHER_READERS


def check_reordering(
    graph: Graph, eqns: Sequence[JaxprEqn], rebuilt: Collection[JaxprEqn]
) -> str | None:
    """Why a whole new list of equations is refused, if it is."""
    gone = {eqn for eqn in rebuilt if not eqn.effects}
    if calls.immovable(eqns) != calls.immovable(eqn for eqn in graph.eqns if eqn not in gone):
        return IMMOVABLE
    places = {eqn: n for n, eqn in enumerate(graph.eqns) if eqn.effects}
    if (order := [places[eqn] for eqn in eqns if eqn in places]) != sorted(order):
        return IMMOVABLE  # two effects of the same primitive have changed places
    if any(map(graph.is_minimal, set(graph.eqns).difference(eqns))):
        return MINIMAL
    made = {*graph.invars, *graph.original.constvars}
    for eqn in eqns:
        if not made.issuperset(equations.variables(eqn.invars)):
            return UNMADE
        made.update(eqn.outvars)
    if not made.issuperset(equations.variables(graph.outvars)):
        return UNMADE
    return None if _halves(eqns) <= _halves(graph.eqns) else OTHER_READERS


def _halves(eqns: Iterable[JaxprEqn]) -> set[Var]:
    """The half values that are computed from values of other dtypes."""
    steps = (s for eqn in eqns for s in calls.steps(eqn) if s.primitive is not with_tangent_p)
    narrowing = (s for s in steps if not all(equations.dtype(atom) in HALF for atom in s.invars))
    return {var for step in narrowing for var in step.outvars if equations.dtype(var) in HALF}


def _made_only_for(graph: Graph, new: Replacement) -> list[JaxprEqn]:
    """The equations that become dead because a replacement does not read its `ignores`."""
    gone, found, todo = {new.original, *new.absorbs}, [], list(new.ignores)
    still_made = set(map(graph.producer, equations.inputs_of(new.eqns)))
    while todo:
        eqn = graph.producer(todo.pop())
        if eqn in still_made:
            continue
        if eqn and eqn not in gone and all(gone.issuperset(graph.readers(x)) for x in eqn.outvars):
            gone.add(eqn)
            found.append(eqn)
            todo += eqn.invars
    return found


def _accounts_for_all(graph: Graph, new: Replacement) -> bool:
    """Whether each value that the replaced equations read is still read, constant, or ignored."""
    kept = equations.live(new.eqns, new.original.outvars)
    known = {*equations.inputs_of(kept), *equations.variables(new.ignores)}
    known.update(var for eqn in new.absorbs for var in eqn.outvars)
    read = (var for eqn in (new.original, *new.absorbs) for var in equations.variables(eqn.invars))
    return all(var in known or graph.constant(var) is not None for var in read)


def _roundings_allowed(graph: Graph, new: Replacement) -> Iterator[bool]:
    """For each value that a replacement rounds to half, whether `rounding` allows that."""
    old, rounded = new.original, dict[Atom, DType]()
    for eqn in new.eqns:
        if eqn.primitive is lax.reduce_precision_p and old.primitive is not eqn.primitive:
            yield equations.dtype(eqn.outvars[0]) in HALF
        if eqn.primitive is with_tangent_p and eqn.invars[0] not in rounded:
            continue  # this `with_tangent` returns a half value of the model's own
        before = next((rounded[x] for x in equations.variables(eqn.invars) if x in rounded), None)
        is_call = kinds.is_a(eqn, Kind.CALL)
        for var in eqn.outvars:
            half = equations.dtype(var) if equations.dtype(var) in HALF else None
            if half := half or (None if is_call else before):
                rounded[var] = half
        if is_call and eqn.primitive is old.primitive and len(eqn.invars) == len(old.invars):
            yield from _crossings_allowed(graph, old, eqn)
            for var in eqn.outvars:
                rounded.pop(var, None)
    for index, out in enumerate(old.outvars):
        if out in rounded and equations.is_float32(out):
            origins = old, *_rescaled_matmuls(graph, new)
            yield any(rounding.may_round_result(graph, e, index, rounded[out]) for e in origins)


def _rescaled_matmuls(graph: Graph, new: Replacement) -> Iterator[JaxprEqn]:
    """The absorbed matmuls whose result the replaced equation multiplies by something.

    Rounding that product loses no more digits than rounding the matmul's result would.
    """
    for atom in new.original.invars if kinds.is_a(new.original, Kind.PRODUCT) else ():
        eqn = graph.producer(atom)
        while eqn in new.absorbs and (kinds.is_a(eqn, Kind.LAYOUT) or equations.is_conversion(eqn)):
            eqn = graph.producer(eqn.invars[0])
        if eqn in new.absorbs and graph.treatment(eqn):
            yield eqn


def _crossings_allowed(graph: Graph, old: JaxprEqn, new: JaxprEqn) -> Iterator[bool]:
    """For each operand or result of a call whose dtype has changed, whether that is allowed."""
    dtypes = [equations.dtype(atom) for atom in (*new.invars, *new.outvars)]
    if dtypes != [equations.dtype(atom) for atom in (*old.invars, *old.outvars)]:
        operands, results = analysis.ports(graph, old)
        for port, dtype in zip((*operands, *results), dtypes, strict=True):
            if dtype != equations.dtype(port.atom):
                yield rounding.may_cross_in(graph, old, port, dtype)


Context: TypeAlias = Callable[[], AbstractContextManager[object]]


class Declined(Exception):
    """Raised by a matcher whose rewrite does not apply. Its text is the reason, for the user."""


class Note(NamedTuple):
    """The record that a pass rewrote an equation, or that it declined and why."""

    name: str
    eqn: JaxprEqn
    region: Region
    reason: str | None
    details: tuple[str, ...] = ()  # more about the rewrite, for `audit` or a warning


class Pass(NamedTuple):
    """One rewrite, and the jaxprs that it is run on."""

    name: str  # as `audit` shows it
    run: Callable[[Graph, Editor], None]
    is_essential: bool = False  # not just an optimisation, so it runs under `passes=minimal` too
    in_rules: bool = True  # whether it runs on custom derivative rules
    when_eager: bool = True  # whether it runs on a call that nothing will differentiate

    def runs_at(self, place: Place) -> bool:
        is_ruled_out = place.in_derivative_rule and not self.in_rules
        return not is_ruled_out and (self.when_eager or not place.is_eager)


class Editor:
    """Collects one pass's changes, so that the graph stays as it was while the pass reads it.

    A change that fails a check is left out, and its note then gives the reason.
    """

    def __init__(self, rewriter: Rewriter, running: Pass, graph: Graph) -> None:
        self.graph, self.rewriter = graph, rewriter
        self.notes: list[Note] = []
        self._name, self._is_essential = running.name, running.is_essential
        self._proposed: dict[Replacement, int] = {}  # each with the index of its note
        self._eqns = graph.eqns

    def note(self, eqn: JaxprEqn, reason: str | None = None, details: tuple[str, ...] = ()) -> None:
        """Records that the pass rewrote an equation, or the reason that it declined."""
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
        """Proposes to replace an equation, and returns an empty `Replacement` for the pass to fill.

        Args:
          absorbs: earlier equations whose work the replacement also does. They are removed if
            nothing else reads them.
          ignores: values that the old equations read, and that the pass has shown not to matter.
          noted: the equation that the note names, if it is not `eqn`.
          details: the `details` of the note.
        """
        new = Replacement(self.graph, eqn, absorbs, ignores)
        self._proposed[new] = len(self.notes)
        self.note(noted or eqn, details=details)
        return new

    def replace_all(self, eqns: Sequence[JaxprEqn], rebuilt: Collection[JaxprEqn] = ()) -> None:
        """Proposes a whole new list of equations, for a pass that reorders or regroups them.

        Such a pass makes its own notes. The `rebuilt` equations may be dropped even if they have
        custom rules, since the pass has traced those rules, found no effect in them, and attached
        them to the new equations.
        """
        if len(eqns) == len(self._eqns) and all(map(lambda a, b: a is b, eqns, self._eqns)):
            return
        # The only essential pass that calls this is `bodies`, whose changes were already checked
        # inside each nested jaxpr.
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
        """Returns the graph with the accepted changes applied, and their dead equations removed."""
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
            reason = check_replacement(self.graph, new, is_essential=self._is_essential)
            if is_claimed or reason:
                self._refuse(new, reason or CLAIMED)
            else:
                accepted[new.original] = new
                absorbed.update(new.absorbs)
        made: set[Atom] = {*self.graph.invars, *self.graph.original.constvars}
        for eqn in self._eqns if accepted else ():
            if eqn in accepted and not made.issuperset(equations.inputs_of(accepted[eqn].eqns)):
                self._refuse(accepted.pop(eqn), UNMADE)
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
        if equations.is_upcast(eqn):
            known[eqn.outvars[0], equations.aval(eqn.invars[0]).dtype] = eqn.invars[0]
        kept.append(eqn)
    return kept


class Rewritten(NamedTuple):
    jaxpr: AnyJaxpr  # in the form of the original, with the same types at its boundary
    notes: tuple[Note, ...]  # including the notes from nested jaxprs


# An unchanged jaxpr is cached as `None`, since an entry that held its own weak key would never be
# collected.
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
        regions = calls.all_regions(graph.place.region, graph.eqns)
        may_optimise = any(each.origin is not None and not each.is_minimal for each in regions)
        for each in self._passes:
            if each.runs_at(original.place) and (each.is_essential or may_optimise):
                each.run(graph, editor := Editor(self, each, graph))
                graph = editor.finish()
                notes += editor.notes
        body = graph.original.replace(eqns=list(graph.eqns))
        return None if graph is original else jax_internals.with_body(jaxpr, body), tuple(notes)
