"""Finding each softmax that has a matmul on either side, with only elementwise steps between."""

from collections.abc import Iterator
from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Var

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


class Division(NamedTuple):
    """By a softmax's totals, where that comes after the second matmul."""

    eqn: JaxprEqn
    side: int  # the operand that holds the totals
    of_result: list[Link]  # the steps from the matmul to it
    of_total: list[JaxprEqn]  # and those from the sum
    reciprocal: JaxprEqn | None  # among these, if it is a product


class Candidate(NamedTuple):
    """The two matmuls, with the steps from the first to the logits, and from the weights on."""

    before: list[Link]
    softmax: Softmax
    after: list[Link]
    scores: JaxprEqn
    result: Link
    division: Division | None
    has_sinks: bool

    @property
    def last(self) -> JaxprEqn:
        return (self.division or self.result).eqn

    @property
    def links(self) -> list[Link]:
        """All from the first matmul on, but for the softmax."""
        late = [*self.division.of_result, Link(self.last, 0)] if self.division else []
        return [*self.before, *self.after, self.result, *late]


def find(graph: Graph) -> Iterator[Candidate]:
    """The last first, since a softmax with `where` has a plain one inside it, and that an `exp`."""
    seen = set()
    for eqn in reversed(graph.eqns):
        if not graph.region(eqn).policy.fused_attention:
            continue
        if (softmax := softmaxes.ending_in(graph, eqn)) is None and not _may_be_softmax(graph, eqn):
            continue
        if not (after := _to_result(graph, eqn.outvars[0])):
            continue
        division, has_sinks = None, False
        if eqn.primitive.name == "exp" and (late := softmaxes.undivided(graph, eqn)):
            division = _division(graph, after[-1].eqn, late[0])
            softmax, has_sinks = (
                (late[1], False) if division else (None, _is_added_to(graph, late[0]))
            )
        softmax = softmax or Softmax(eqn.invars[0], [], (), [])
        before = _from_scores(with_body(graph, softmax), softmax.logits)
        if before and before[0].eqn not in seen:
            seen.add(before[0].eqn)
            has_sinks |= any(map(_adds_keys, before)) and any(map(_drops_keys, after))
            matmuls = before[0].eqn, after[-1]
            yield Candidate(before[1:], softmax, after[:-1], *matmuls, division, has_sinks)


def _drops_keys(step: Link) -> bool:
    return step.eqn.primitive.name == "slice"


def _adds_keys(step: Link) -> bool:
    return step.eqn.primitive.name in ("concatenate", "pad")


def _onward(graph: Graph, eqn: JaxprEqn) -> Iterator[tuple[list[JaxprEqn], JaxprEqn]]:
    """Each reader of its result, or of that moved or cast, after the steps to there."""
    todo: list[list[JaxprEqn]] = [[eqn]]
    for steps in todo:
        for reader in filter(None, graph.readers(steps[-1].outvars[0])):
            yield steps[1:], reader
            moves = kinds.is_a(reader, Kind.LAYOUT) or equations.is_conversion(reader)
            if moves and len(reader.invars) == len(reader.outvars) == 1 and len(todo) < _MOST_STEPS:
                todo.append([*steps, reader])


def _division(graph: Graph, matmul: JaxprEqn, total: JaxprEqn) -> Division | None:
    divisors: dict[tuple[str, Atom], tuple[list[JaxprEqn], JaxprEqn | None]] = {}
    for steps, reader in _onward(graph, total):
        divisors["div", (total, *steps)[-1].outvars[0]] = steps, None
        for more, _ in _onward(graph, reader) if _is_reciprocal(graph, reader) else ():
            divisors["mul", (reader, *more)[-1].outvars[0]] = [*steps, reader, *more], reader
    for steps, reader in _onward(graph, matmul):
        result, name = (matmul, *steps)[-1].outvars[0], reader.primitive.name
        side = int(reader.invars[0] is result)
        if name != "mul" and (name, side) != ("div", 1):
            continue
        way = isinstance(divisor := reader.invars[side], Var) and divisors.get((name, divisor))
        if way and equations.shape(reader.outvars[0]) == equations.shape(result):
            return Division(reader, side, [Link(step, 0) for step in steps], *way)
    return None


def _is_reciprocal(graph: Graph, eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "div":
        is_as_large = equations.shape(eqn.invars[1]) == equations.shape(eqn.outvars[0])
        return is_as_large and graph.constant(eqn.invars[0]) == 1
    return eqn.primitive.name == "integer_pow" and eqn.params["y"] == -1


def _is_added_to(graph: Graph, total: JaxprEqn) -> bool:
    """Whether something other than a small constant joins the sum."""
    sums = (reader for _, reader in _onward(graph, total) if kinds.is_a(reader, Kind.SUM))
    return any(all(not 0 <= (graph.constant(x) or 1) < 1e-3 for x in eqn.invars) for eqn in sums)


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
    if eqn.primitive.name in ("concatenate", "pad", "slice", "scatter"):  # to be reported
        return atom is max(eqn.invars, key=equations.size)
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
