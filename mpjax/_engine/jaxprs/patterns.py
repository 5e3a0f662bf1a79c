"""Matching a tree of equations, from its last one backwards.

    Op("exp", Op("sub", "logits", "shift"), bind="exp")

matches `exp(logits - shift)`. A string matches any value, and must be the same value wherever it
stands. A pattern says nothing of parameters or shapes: the pass must check all that it replaces.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from jax.extend.core import JaxprEqn, Var

from mpjax._engine.jaxprs import kinds, normal_form
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.view import View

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
            if pattern.primitive in normal_form.COMMUTATIVE:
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
