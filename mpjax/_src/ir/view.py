"""Navigating a list of equations: producers, readers, and patterns.

A pattern matches a tree of equations, from its last one backwards:

    Op("exp", Op("sub", "logits", "shift"), bind="exp")

matches `exp(logits - shift)`. A string matches any value, but the same string must match the same
value everywhere in the pattern. A pattern checks no parameters or shapes, so the pass must check
them for every equation that it replaces.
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

Pattern: TypeAlias = "Op | Either | str"
# Maps each string of a pattern to its value, each `bind` name to its equation, and "steps" to all
# the matched equations.
Match: TypeAlias = dict[str, Any]


class View:
    """Equations in order, with the producer and the readers of each variable.

    The producer of a variable that these equations do not compute is looked up in `outer`.
    """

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

    def made_by(self, atom: Atom, *names: str) -> JaxprEqn | None:
        """The producer of a value, if its primitive has one of these names."""
        eqn = self.producer(atom)
        return eqn if eqn and eqn.primitive.name in names else None

    def upcast_from(self, atom: Atom) -> Atom | None:
        """The half value that `atom` was upcast from, or `None` if `atom` is not an upcast."""
        eqn = self.producer(atom)
        return eqn.invars[0] if eqn and equations.is_upcast(eqn) else None

    def readers(self, atom: Atom) -> list[JaxprEqn | None]:
        """The equations that read a value. `None` among them means that it is an output."""
        return [] if isinstance(atom, Literal) else self._readers.get(atom, [])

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
        """The number that fills `atom`, if at most `depth` steps compute it from literals."""
        atom = self.source(atom)
        if isinstance(atom, Literal):
            is_number = equations.shape(atom) == () and np.isrealobj(atom.val)
            return float(atom.val) if is_number else None
        eqn = self.made_by(atom, *_SCALAR_ARITHMETIC)
        if not (eqn and depth and equations.is_float32(atom)):
            return None
        operands = [self.constant(operand, depth - 1) for operand in eqn.invars]
        try:
            return None if None in operands else _SCALAR_ARITHMETIC[eqn.primitive.name](*operands)
        except (ArithmeticError, ValueError):
            return None

    def is_near_one(self, atom: Atom) -> bool:
        """Whether a value is a constant whose magnitude is between 1/4 and 4."""
        return 0.25 <= abs(self.constant(atom) or 0) <= 4


class Op:
    """A pattern for an equation of this primitive. `bind` names the equation in the match."""

    def __init__(self, primitive: str, *operands: Pattern, bind: str | None = None) -> None:
        self.primitive, self.operands, self.bind = primitive, operands, bind


class Either:
    """A pattern that matches if any of its choices does."""

    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices


def match(view: View, atom: Atom, pattern: Pattern) -> Match | None:
    """Matches the equations that compute a value against a pattern."""
    return next(_matches(view, atom, pattern, {"steps": ()}), None)


def _matches(view: View, atom: Atom, pattern: Pattern, found: Match) -> Iterator[Match]:
    """Each way in which a value matches a pattern, given what is `found` so far."""
    if isinstance(pattern, str):
        if pattern not in found:
            yield {**found, pattern: atom}
        elif (steps := _steps_to_one_value(view, found[pattern], atom)) is not None:
            yield {**found, "steps": (*found["steps"], *steps)}
    elif isinstance(pattern, Either):
        for choice in pattern.choices:
            yield from _matches(view, atom, choice, found)
    elif eqn := view.made_by(atom, pattern.primitive):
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
    """If two variables are the same layout changes of one value, returns those equations."""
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
