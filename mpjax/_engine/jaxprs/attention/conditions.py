"""Splitting a mask into the conditions under which it keeps a score, however they were combined.

No spelling is known here. Each step of the mask is run on the few values that its operands can
have. If the results to keep are just those in which each operand has certain values, the condition
falls into one for each operand.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from mpjax._engine.jaxprs import equations, kinds
from mpjax._engine.jaxprs.attention import axes, masks, reading
from mpjax._engine.jaxprs.attention.axes import Axis
from mpjax._engine.jaxprs.attention.masks import MOST_STEPS, Diagonals, Masks
from mpjax._engine.jaxprs.attention.reading import Operand
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.kinds import Kind

Keeps: TypeAlias = Callable[[np.ndarray], np.ndarray]

_GUESSED_LEVELS, _MOST_GUESSES = np.array([0.0, 1.0]), 8


class Test(NamedTuple):
    """The operand has one of these values. There are none if its levels are not known."""

    operand: Operand
    values: tuple[float, ...]


class Band(NamedTuple):
    """The index along `rows` less that along `columns` lies within these limits."""

    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    lowest: int | None
    highest: int | None
    test: Test  # that it comes from
    is_whole: bool  # the test holds all through the band
    is_proved: bool  # or else it only holds if some unknown arrays have ordinary values

    def transposed(self) -> "Band":
        lowest, highest = (None if n is None else -n for n in (self.highest, self.lowest))
        return self._replace(rows=self.columns, columns=self.rows, lowest=lowest, highest=highest)


def of(known: Masks, operand: Operand, keeps: Keeps) -> list[Band | Test]:
    """If the operand's levels are known, it `keeps` just where all the proved ones hold."""
    return list(_Splitter(known).conditions(operand, keeps, is_proved=True))


class _Splitter:
    def __init__(self, known: Masks) -> None:
        self._known, self._steps_left = known, MOST_STEPS
        self._guesses: dict[JaxprEqn, list[float]] = {}

    def conditions(self, operand: Operand, keeps: Keeps, is_proved: bool) -> Iterator[Band | Test]:
        operand, known = reading.source(self._known, operand), self._known
        levels = np.array(sorted(known.levels(operand.atom) or ()))
        if levels.size and keeps(levels).all():
            return
        test = Test(operand, tuple(levels[keeps(levels)].tolist()))
        fact, eqn = known.fact(operand.atom), known.producer(operand.atom)
        self._steps_left -= 1
        if eqn and eqn.primitive.name in masks.KEEP_VALUES and self._steps_left > 0:
            yield from self.conditions(Operand(eqn.invars[0], operand.layout), keeps, is_proved)
            return
        if isinstance(fact, Diagonals) and (kept := np.flatnonzero(keeps(fact.values))).size:
            first, last = kept[0], kept[-1]
            lowest = int(fact.distances[first]) if first else None
            highest = int(fact.distances[last]) if last + 1 < fact.values.size else None
            sides = operand.layout[fact.row], operand.layout[fact.column]
            yield Band(*sides, lowest, highest, test, kept.size == last - first + 1, is_proved)
            return
        is_split = False
        if fact is None and eqn and masks.is_arithmetic(eqn) and self._steps_left > 0:
            cases = masks.combinations(self._levels(atom, MOST_STEPS) for atom in eqn.invars)
            results = masks.computed(eqn, cases)
            good = cases[:, :0] if results is None else cases[:, keeps(results)]
            is_known = all(known.levels(atom) for atom in eqn.invars)
            is_split = is_known and 0 < good.shape[1] == np.prod([len(set(row)) for row in good])
            is_split = is_split and not np.isnan(cases).any()
            for part, every, wanted in zip(_operands(eqn, operand), cases, good, strict=True):
                if wanted.size and (refused := np.setdiff1d(every, wanted)).size:
                    found = self.conditions(part, _all_but(refused), is_proved and is_known)
                    yield from (each for each in found if is_split or isinstance(each, Band))
        if is_proved and not is_split:
            yield test

    def _levels(self, atom: Atom, depth: int) -> list[float]:
        """Those that it has, or would have if each unknown array held zeros and ones."""
        if levels := self._known.levels(atom):
            return list(levels)
        eqn = self._known.producer(self._known.source(atom))
        if eqn is None or not masks.is_arithmetic(eqn) or not depth:
            return _GUESSED_LEVELS.tolist()
        if eqn not in self._guesses:
            cases = masks.combinations(self._levels(x, depth - 1) for x in eqn.invars)
            found = masks.computed(eqn, cases)
            self._guesses[eqn] = np.unique(_GUESSED_LEVELS if found is None else found)[
                :_MOST_GUESSES
            ].tolist()
        return self._guesses[eqn]


def _all_but(refused: np.ndarray) -> Keeps:
    return lambda values: ~np.isin(values, refused)


def _operands(eqn: JaxprEqn, result: Operand) -> list[Operand]:
    return [Operand(x, axes.broadcast_from(result.layout, equations.shape(x))) for x in eqn.invars]


def varying(known: Masks, operand: Operand) -> list[Axis]:
    """The axes along which its values may differ. Along the others it is a broadcast in effect."""
    spec = equations.aval(operand.atom).sharding.spec
    # One index of a sharded dimension cannot be taken.
    found = axes.of(held for held, sharded in zip(operand.layout, spec, strict=False) if sharded)
    todo = [operand]
    for each in todo:
        eqn = known.producer((smallest := reading.source(known, each)).atom)
        keeps_values = eqn and eqn.primitive.name in masks.KEEP_VALUES
        is_plain = (keeps_values or kinds.is_a(eqn, Kind.ELEMENTWISE)) and len(todo) < MOST_STEPS
        if eqn and is_plain and eqn.invars and len(eqn.outvars) == 1 and _is_aligned(eqn):
            todo += _operands(eqn, smallest)
        elif eqn and eqn.primitive.name == "iota":
            found += smallest.layout[eqn.params["dimension"]]
        else:
            found += axes.of(smallest.layout)
    return found


def _is_aligned(eqn: JaxprEqn) -> bool:
    return {len(equations.shape(atom)) for atom in eqn.invars} <= {
        0,
        len(equations.shape(eqn.outvars[0])),
    }


def compared_ids(known: Masks, test: Test) -> list[Operand]:
    """The two sides, if the test is that integers are equal and int32 can hold them."""
    eqn = known.producer(test.operand.atom)
    if eqn is None or (eqn.primitive.name, test.values) not in [("eq", (1.0,)), ("ne", (0.0,))]:
        return []
    dtype = equations.dtype(eqn.invars[0])
    fits = dtype == jnp.bool_ or (jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize <= 4)
    return [reading.source(known, x) for x in _operands(eqn, test.operand)] if fits else []
