"""Finding each softmax that has a matmul on either side, with only elementwise steps between."""

from collections.abc import Iterator
from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn

from mpjax._engine.jaxprs import equations, kinds, softmaxes
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.softmaxes import Softmax
from mpjax._engine.jaxprs.view import View

_MOST_STEPS = 24


class Link(NamedTuple):
    eqn: JaxprEqn
    side: int  # the operand that holds the scores or the weights


class Candidate(NamedTuple):
    """The two matmuls, with the steps from the first to the logits, and from the weights on."""

    before: list[Link]
    softmax: Softmax
    after: list[Link]
    scores: JaxprEqn
    result: Link


def find(graph: Graph) -> Iterator[Candidate]:
    """The last first, since a softmax with `where` has a plain one inside it, and that an `exp`."""
    seen = set()
    for eqn in reversed(graph.eqns):
        if not graph.region(eqn).policy.fused_attention:
            continue
        if (softmax := softmaxes.ending_in(graph, eqn)) is None:
            if not _may_be_softmax(graph, eqn):
                continue
            softmax = Softmax(eqn.invars[0], [], (), [])
        before = _from_scores(with_body(graph, softmax), softmax.logits)
        after = _to_result(graph, eqn.outvars[0])
        if before and after and before[0].eqn not in seen:
            seen.add(before[0].eqn)
            yield Candidate(before[1:], softmax, after[:-1], before[0].eqn, after[-1])


def _may_be_softmax(graph: Graph, eqn: JaxprEqn) -> bool:
    """For one that cannot be read, so that it is at least reported."""
    if eqn.primitive.name != "exp":
        return softmaxes.is_call(eqn)
    made, readers = graph.producer(eqn.invars[0]), graph.readers(eqn.outvars[0])
    is_shifted = made is not None and made.primitive.name == "sub"
    return is_shifted or any(kinds.is_a(reader, Kind.REDUCTION) for reader in readers)


def with_body(graph: Graph, softmax: Softmax) -> View:
    return _Joined(graph, softmax.body) if softmax.body else graph


class _Joined(View):
    def __init__(self, outer: View, body: list[JaxprEqn]) -> None:
        super().__init__(body, [])
        self._outer = outer

    def producer(self, atom: Atom) -> JaxprEqn | None:
        return super().producer(atom) or self._outer.producer(atom)


def _passes_on(eqn: JaxprEqn, atom: Atom) -> bool:
    if eqn.primitive.name in ("concatenate", "slice", "scatter"):  # to be reported, not followed
        return atom is eqn.invars[0]
    is_plain = kinds.is_a(eqn, Kind.ELEMENTWISE | Kind.LAYOUT) and len(eqn.outvars) == 1
    keeps_size = is_plain and equations.size(atom) == equations.size(eqn.outvars[0])
    return keeps_size and equations.is_inexact(atom)


def _from_scores(view: View, atom: Atom) -> list[Link] | None:
    """The shortest way from a matmul to a value."""
    todo: list[tuple[Atom, list[Link]]] = [(atom, [])]
    seen = set()
    for value, steps in todo:
        if (eqn := view.producer(value)) is None or eqn in seen or len(steps) > _MOST_STEPS:
            continue
        if eqn.primitive is lax.dot_general_p:
            return [Link(eqn, 0), *steps]
        seen.add(eqn)
        todo += [
            (x, [Link(eqn, n), *steps]) for n, x in enumerate(eqn.invars) if _passes_on(eqn, x)
        ]
    return None


def _to_result(graph: Graph, atom: Atom) -> list[Link] | None:
    todo: list[tuple[Atom, list[Link]]] = [(atom, [])]
    seen = set()
    for value, steps in todo:
        for eqn in filter(None, graph.readers(value)):
            way = [*steps, Link(eqn, next(n for n, x in enumerate(eqn.invars) if x is value))]
            if eqn.primitive is lax.dot_general_p:
                return way
            if _passes_on(eqn, value) and eqn not in seen and len(steps) < _MOST_STEPS:
                seen.add(eqn)
                todo.append((eqn.outvars[0], way))
    return None
