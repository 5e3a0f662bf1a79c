"""Who makes and who reads each variable of some equations."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from mpjax._engine.jaxprs import equations, kinds
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.kinds import Kind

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

    def __init__(self, eqns: Sequence[JaxprEqn], outvars: Sequence[Atom]) -> None:
        self.eqns, self.outvars = eqns, outvars
        self._producers = equations.producers(eqns)
        self._readers = equations.readers(eqns, outvars)
        self._sources: dict[Atom, Atom] = {}

    def producer(self, atom: Atom) -> JaxprEqn | None:
        return None if isinstance(atom, Literal) else self._producers.get(atom)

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
