"""Who makes and who reads each variable of some equations.

Matching a tree of equations, from its last one backwards.

    Op("exp", Op("sub", "logits", "shift"), bind="exp")

matches `exp(logits - shift)`. A string matches any value, and must be the same value wherever it
stands. A pattern says nothing of parameters or shapes: the pass must check all that it replaces.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import equations, kinds
from mpjax._src.ir.kinds import Kind

_SCALAR_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "convert_element_type": float,
    "div": operator.truediv,
    "mul": operator.mul,
    "neg": operator.neg,
    "pow": math.pow,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "sqrt": math.sqrt,
    "sub": operator.sub,
}


class View:
    """Equations in order, and who makes and reads each variable."""

    def __init__(
        self, eqns: Sequence[JaxprEqn], outvars: Sequence[Atom], outer: "View | None" = None
    ) -> None:
        self.eqns, self.outvars, self._outer = eqns, outvars, outer
        self._producers = equations.producers(eqns)
        self._readers = equations.readers(eqns, outvars)
        self._sources: dict[Atom, Atom] = {}

    def producer(self, atom: Atom) -> JaxprEqn | None:
        found = None if isinstance(atom, Literal) else self._producers.get(atom)
        return self._outer.producer(atom) if self._outer and not found else found

    def readers(self, atom: Atom) -> list[JaxprEqn | None]:
        """`None` stands for the caller of the jaxpr."""
        return [] if isinstance(atom, Literal) else self._readers.get(atom, [])

    def ancestors(self, atoms: Sequence[Atom]) -> list[JaxprEqn]:
        """The equations that these values are computed by, in order."""
        found, todo = set(), list(atoms)
        while todo:
            if (eqn := self.producer(todo.pop())) is not None and eqn not in found:
                found.add(eqn)
                todo += eqn.invars
        return [eqn for eqn in self.eqns if eqn in found]

    def source(self, atom: Atom) -> Atom:
        """The value that `atom` is a broadcast, reshape or transpose of."""
        passed = []
        while (eqn := self.producer(atom)) is not None and atom not in self._sources:
            if len(eqn.invars) != 1 or not kinds.is_a(eqn, Kind.LAYOUT):
                break
            if equations.size(eqn.invars[0]) > equations.size(atom):
                break
            passed.append(atom)
            atom = eqn.invars[0]
        found = atom if isinstance(atom, Literal) else self._sources.get(atom, atom)
        self._sources.update(dict.fromkeys(passed, found))
        return found

    def constant(self, atom: Atom, depth: int = 6) -> float | None:
        """The number that fills a value, if a few steps on literals decide it."""
        atom = self.source(atom)
        if isinstance(atom, Literal):
            is_number = equations.shape(atom) == () and np.isrealobj(atom.val)
            return float(atom.val) if is_number else None
        eqn = self.producer(atom)
        if eqn is None or eqn.primitive.name not in _SCALAR_ARITHMETIC:
            return None
        if not (depth and equations.is_float32(atom)):
            return None
        operands = [self.constant(operand, depth - 1) for operand in eqn.invars]
        try:
            return None if None in operands else _SCALAR_ARITHMETIC[eqn.primitive.name](*operands)
        except (ArithmeticError, ValueError):
            return None

    def is_near_one(self, atom: Atom) -> bool:
        """Whether it is a constant within a factor of 4 of 1 or -1, which makes no step small."""
        return 0.25 <= abs(self.constant(atom) or 0) <= 4


Pattern: TypeAlias = "Op | Either | str"
# Values by their strings, equations by their `bind`, and all the equations under "steps".
Match: TypeAlias = dict[str, Any]


class Op:
    def __init__(self, primitive: str, *operands: Pattern, bind: str | None = None) -> None:
        self.primitive, self.operands, self.bind = primitive, operands, bind


class Either:
    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices


def match(view: View, atom: Atom, pattern: Pattern) -> Match | None:
    return next(_matches(view, atom, pattern, {"steps": ()}), None)


def _matches(view: View, atom: Atom, pattern: Pattern, found: Match) -> Iterator[Match]:
    if isinstance(pattern, str):
        if pattern not in found:
            yield {**found, pattern: atom}
        elif (steps := _steps_to_one_value(view, found[pattern], atom)) is not None:
            yield {**found, "steps": (*found["steps"], *steps)}
    elif isinstance(pattern, Either):
        for choice in pattern.choices:
            yield from _matches(view, atom, choice, found)
    elif (eqn := view.producer(atom)) is not None and eqn.primitive.name == pattern.primitive:
        found = {**found, "steps": (*found["steps"], eqn)}
        if pattern.bind is not None:
            if found.get(pattern.bind, eqn) is not eqn:
                return
            found = {**found, pattern.bind: eqn}
        if len(eqn.invars) == len(pattern.operands):
            yield from _all(view, eqn.invars, pattern.operands, found)
            if pattern.primitive in kinds.COMMUTATIVE:
                yield from _all(view, eqn.invars[::-1], pattern.operands, found)


def _all(
    view: View, atoms: Sequence[Atom], patterns: Sequence[Pattern], found: Match
) -> Iterator[Match]:
    if not atoms:
        yield found
        return
    for more in _matches(view, atoms[0], patterns[0], found):
        yield from _all(view, atoms[1:], patterns[1:], more)


def _steps_to_one_value(view: View, first: Atom, second: Atom) -> list[JaxprEqn] | None:
    """`None` unless they are one variable, or one variable laid out twice in the same way."""
    steps = []
    while first is not second:
        a, b = view.producer(first), view.producer(second)
        if a is None or b is None or (a.primitive, a.params) != (b.primitive, b.params):
            return None
        if not kinds.is_a(a, Kind.LAYOUT) or {len(a.invars), len(b.invars), len(a.outvars)} != {1}:
            return None
        steps += [a, b]
        first, second = a.invars[0], b.invars[0]
    return steps if isinstance(first, Var) else None
