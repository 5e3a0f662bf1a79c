"""One change that a pass proposes: building its equations, and checking that it is allowed.

The checks hold for every pass, so that a mistake in a matcher costs an optimisation and changes no
result. Each returns the reason for a refusal, which `audit` shows, or `None`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, primitives

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import STORED_FLOAT16
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.ir import analysis, calls, equations, kinds, normal_form, rounding
from mpjax._src.ir.graph import Graph
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.primitives import scale_p, with_tangent_p
from mpjax._src.ir.regions import MINIMAL
from mpjax._src.util.dtypes import HALF, DType

IMMOVABLE = "a custom rule or an effect would be moved, repeated or dropped"
CLAIMED = "another rewrite has taken one of its steps"
UNACCOUNTED = "a step would be dropped that the rewrite does not account for"
OTHER_READERS = "a value would be rounded that others read in fp32"
BETWEEN_MESHES = "it moves a value to another mesh"
UNMADE = "it needs a value that nothing makes"


class Replacement:
    """The equations that take one equation's place. They must make all of its variables."""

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
        self.add(equations.beside(self.original, primitive, inputs, out, **params))
        return out

    def like(self, atom: Atom, dtype: DType | None = None) -> Var:
        """A new variable that stands for `atom`, in its dtype or another."""
        var = Var(atom.aval) if dtype is None else equations.retyped(atom, dtype)
        self._graph.share_facts(var, atom)
        return var

    def copy(self, atom: Atom, dtype: DType) -> Atom:
        """A value cast to a dtype. All replacements share one such copy of it."""
        if equations.aval(atom).dtype == dtype:
            return atom
        if isinstance(atom, Literal) and dtype is not STORED_FLOAT16:
            return Literal(np.asarray(atom.val).astype(dtype), equations.retyped(atom, dtype).aval)
        self.add(equations.conversion(self.original, atom, copy := self.like(atom, dtype)))
        self.copies.add(copy)
        return copy

    def operand(self, atom: Atom, dtype: DType) -> Atom:
        """As `copy`, for a value that derivatives pass through.

        It is shared only if that sums two cotangents at most. One addition in half gives what
        adding in fp32 and rounding gives. More would lose terms.
        """
        readers = self._graph.readers(atom)
        if sum(eqn.invars.count(atom) if eqn else 1 for eqn in readers) <= 2:
            return self.copy(atom, dtype)
        self.convert(atom, own := self.like(atom, dtype))
        return own

    def offer(self, half: Var, out: Var) -> None:
        """Lets `half` serve as every copy of `out` in its dtype."""
        self.given_copies[out, equations.aval(half).dtype] = half

    def convert(self, source: Atom, out: Var) -> None:
        """Adds a cast from `source` to `out`."""
        self.add(equations.conversion(self.original, source, out))

    def call(
        self, fn: Callable[..., Any], inputs: Sequence[Atom], outs: Sequence[Var] = ()
    ) -> list[Atom]:
        """Traces `fn` on the types of the inputs, and splices it in. Returns its leaves."""
        avals = [x.aval for x in inputs]
        traced = jax_internals.trace_like(self.original, lambda *x: jax.tree.leaves(fn(*x)), avals)
        return self.splice(traced, inputs, outs)

    def scale(self, atom: Atom, factor: float) -> Atom:
        return atom if factor == 1 else self.emit(scale_p, [atom], self.like(atom), factor=factor)

    def splice(
        self, traced: AnyJaxpr, inputs: Sequence[Atom], outs: Sequence[Var] = ()
    ) -> list[Atom]:
        """Adds the equations of a jaxpr, and returns its results. They are `outs`, if given."""
        eqns, results = normal_form.expand(self.original.replace(invars=list(inputs)), traced)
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


def check_replacement(graph: Graph, new: Replacement, *, is_essential: bool) -> str | None:
    """Why the replacement of one equation is refused, if it is."""
    if not is_essential and any(map(graph.is_minimal, (new.original, *new.absorbs))):
        return MINIMAL
    if _changes_mesh(new.original):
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
        return IMMOVABLE  # two of one name have changed places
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


def _changes_mesh(eqn: JaxprEqn) -> bool:
    """Whether an equation is a `reshard` between meshes. New equations would take the wrong one."""
    atoms = *eqn.invars, *eqn.outvars
    is_reshard = eqn.primitive.name == "reshard"
    return is_reshard and len({equations.aval(atom).sharding.mesh for atom in atoms}) > 1


def _halves(eqns: Iterable[JaxprEqn]) -> set[Var]:
    """The half values that are computed from values of other dtypes."""
    steps = (s for eqn in eqns for s in calls.steps(eqn) if s.primitive is not with_tangent_p)
    narrowing = (s for s in steps if not all(equations.dtype(atom) in HALF for atom in s.invars))
    return {var for step in narrowing for var in step.outvars if equations.dtype(var) in HALF}


def _made_only_for(graph: Graph, new: Replacement) -> list[JaxprEqn]:
    """The equations behind a replacement's ignored values, which nothing else needs."""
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
    """Whether all that the replaced equations read is still read, constant, or ignored."""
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
            continue  # it returns a half value of the model's own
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
    """For each operand or result of a call whose dtype has changed, whether it may."""
    dtypes = [equations.dtype(atom) for atom in (*new.invars, *new.outvars)]
    if dtypes != [equations.dtype(atom) for atom in (*old.invars, *old.outvars)]:
        operands, results = analysis.ports(graph, old)
        for port, dtype in zip((*operands, *results), dtypes, strict=True):
            if dtype != equations.dtype(port.atom):
                yield rounding.may_cross_in(graph, old, port, dtype)
