"""What can be proved of a mask while tracing, at a cost that does not grow with its size."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from mpjax._engine.jaxprs import equations, kinds
from mpjax._engine.jaxprs.attention import axes
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.kinds import Kind


class Ramp(NamedTuple):
    """`start` plus each index times its slope. Without slopes it is a constant."""

    start: float
    slopes: tuple[tuple[int, float], ...] = ()


class Triangle(NamedTuple):
    """`lower` where the index along `row` less that along `column` is at least `offset`."""

    row: int
    column: int
    offset: int
    lower: float
    upper: float

    def transposed(self) -> "Triangle":
        """The same array, with the roles of its two dimensions exchanged."""
        return Triangle(self.column, self.row, 1 - self.offset, self.upper, self.lower)


Fact: TypeAlias = Ramp | Triangle | None

_ARITHMETIC: dict[str, Callable[..., object]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"max": np.maximum, "min": np.minimum, "log": np.log, "not": np.invert},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    "convert_element_type": lambda x: x,
    "select_n": lambda which, *cases: cases[int(which)],
}
_MOST_STEPS, _MOST_LEVELS, _EXACT_INTEGERS = 64, 4, 2**24


class Masks:
    """`body` has more equations, from inside a call of the graph."""

    def __init__(self, graph: Graph, body: Sequence[JaxprEqn] = ()) -> None:
        self._graph, self._inner = graph, equations.producers(body)
        self._facts: dict[Var, Fact] = {}
        self._levels: dict[Var, frozenset[float] | None] = {}

    def fact(self, atom: Atom, depth: int = _MOST_STEPS) -> Fact:
        if isinstance(atom, Literal):
            return _of_array(atom.val)
        if atom not in self._facts:
            eqn = self._producer(atom)
            if eqn is None or not depth or len(eqn.outvars) != 1:
                return self._facts.setdefault(atom, _of_array(self._graph.consts.get(atom)))
            self._facts[atom] = self._of_equation(eqn, depth - 1)
        return self._facts[atom]

    def levels(self, atom: Atom, depth: int = _MOST_STEPS) -> frozenset[float] | None:
        """All the values that its elements may have, if there are only a few."""
        fact = self.fact(atom)
        if isinstance(fact, Triangle):
            return frozenset([fact.lower, fact.upper])
        if fact is not None and not fact.slopes:
            return frozenset([fact.start])
        if equations.dtype(atom) == jnp.bool_:
            return frozenset([0.0, 1.0])
        if isinstance(atom, Literal) or (eqn := self._producer(atom)) is None or not depth:
            return None
        if atom not in self._levels:
            self._levels[atom] = self._levels_of(eqn, depth - 1)
        return self._levels[atom]

    def _producer(self, var: Var) -> JaxprEqn | None:
        eqn = self._graph.producer(var)
        if eqn is None:
            return self._inner.get(var)
        # Audit traces the code around a policy too, of which a real call sees only the results.
        is_seen = self._graph.region(eqn).origin is not None or equations.is_widening(eqn)
        return eqn if is_seen else None

    def _levels_of(self, eqn: JaxprEqn, depth: int) -> frozenset[float] | None:
        if kinds.is_a(eqn, Kind.LAYOUT) and len(eqn.invars) == 1:
            return self.levels(eqn.invars[0], depth)
        if eqn.primitive.name not in _ARITHMETIC:
            return None
        operands = []
        for atom in eqn.invars:
            if (levels := self.levels(atom, depth)) is None:
                return None
            operands.append(levels)
        found = frozenset(_scalar(eqn, values) for values in itertools.product(*operands))
        return found if len(found) <= _MOST_LEVELS else None

    def _of_equation(self, eqn: JaxprEqn, depth: int) -> Fact:
        name = eqn.primitive.name
        if name == "iota":
            return _exact(Ramp(0, ((eqn.params["dimension"], 1),)), eqn.outvars[0])
        if name not in _ARITHMETIC and not kinds.is_a(eqn, Kind.LAYOUT):
            return None
        operands = []
        for atom in eqn.invars:
            if (fact := self.fact(atom, depth)) is None:
                return None
            operands.append(fact)
        return _elementwise(eqn, operands) if name in _ARITHMETIC else _moved(eqn, *operands)


def _scalar(eqn: JaxprEqn, values: Sequence[float]) -> float:
    dtypes = map(equations.dtype, eqn.invars)
    with np.errstate(all="ignore"):
        typed = (np.asarray(x).astype(dtype) for x, dtype in zip(values, dtypes, strict=True))
        result = _ARITHMETIC[eqn.primitive.name](*typed)
        return float(np.asarray(result).astype(equations.dtype(eqn.outvars[0])))


def _exact(ramp: Ramp, atom: Atom) -> Fact:
    """Positions in bf16, or in too narrow an integer, only look like a ramp."""
    shape, dtype = equations.shape(atom), equations.dtype(atom)
    slopes = tuple(sorted((n, slope) for n, slope in ramp.slopes if slope and shape[n] != 1))
    largest = abs(ramp.start) + sum(abs(slope) * equations.count([shape[n]]) for n, slope in slopes)
    is_whole = all(float(x).is_integer() for x in (ramp.start, *(slope for _, slope in slopes)))
    is_wide = dtype in (jnp.int32, jnp.int64, jnp.float32, jnp.float64)
    return Ramp(ramp.start, slopes) if is_wide and is_whole and largest < _EXACT_INTEGERS else None


def _elementwise(eqn: JaxprEqn, operands: list[Ramp | Triangle]) -> Fact:
    if any(isinstance(fact, Ramp) and fact.slopes for fact in operands):
        ramps = [fact for fact in operands if isinstance(fact, Ramp)]
        return _of_ramps(eqn, ramps) if len(ramps) == len(operands) else None
    turned = [
        f.transposed() if isinstance(f, Triangle) and f.row > f.column else f for f in operands
    ]
    edges = {fact[:3] for fact in turned if isinstance(fact, Triangle)}
    lower, upper = (
        _scalar(eqn, [fact.start if isinstance(fact, Ramp) else fact[side] for fact in turned])
        for side in (3, 4)
    )
    if len(edges) > 1:
        return None
    return Triangle(*edges.pop(), lower, upper) if edges and lower != upper else Ramp(lower)


def _of_ramps(eqn: JaxprEqn, ramps: list[Ramp]) -> Fact:
    name = eqn.primitive.name
    comparisons = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}
    sign, strictness = comparisons.get(name, (1, 0))
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,)}
    if name not in signs and name not in comparisons:
        return None
    start, slopes = 0.0, dict[int, float]()
    for ramp, factor in zip(ramps, signs.get(name, (sign, -sign)), strict=True):
        start += factor * ramp.start
        for dimension, slope in ramp.slopes:
            slopes[dimension] = slopes.get(dimension, 0) + factor * slope
    if name in signs:
        return _exact(Ramp(start, tuple(slopes.items())), eqn.outvars[0])
    if sorted(slopes.values()) != [-1, 1] or not start.is_integer():
        return None
    column, row = sorted(slopes, key=slopes.__getitem__)
    return Triangle(row, column, strictness - int(start), 1, 0)


def _moved(eqn: JaxprEqn, fact: Ramp | Triangle, *indices: Ramp | Triangle) -> Fact:
    name, (old, new) = eqn.primitive.name, map(equations.shape, (eqn.invars[0], eqn.outvars[0]))
    if not all(isinstance(n, int) for n in (*old, *new)):
        return None
    if name == "slice" and set(eqn.params["strides"] or [1]) == {1}:
        return _sliced(fact, eqn.params["start_indices"], new)
    if name == "dynamic_slice" and all(isinstance(index, Ramp) for index in indices):
        limits = zip(indices, old, new, strict=True)
        return _sliced(fact, [min(max(int(index[0]), 0), a - b) for index, a, b in limits], new)
    result = axes.fresh(new)
    if indices or (operand := axes.before(eqn, result)) is None:
        return None
    places = {n: result.index(held) for n, held in enumerate(operand) if held and held in result}
    if isinstance(fact, Triangle):
        is_whole = fact.row in places and fact.column in places
        return fact._replace(row=places[fact.row], column=places[fact.column]) if is_whole else None
    if any(n not in places for n, _ in fact.slopes):
        return None
    return Ramp(fact.start, tuple((places[n], slope) for n, slope in fact.slopes))


def _sliced(fact: Ramp | Triangle, starts: Sequence[int], shape: Sequence[int]) -> Fact:
    if isinstance(fact, Triangle):
        offset = fact.offset - starts[fact.row] + starts[fact.column]
        return None if 1 in (shape[fact.row], shape[fact.column]) else fact._replace(offset=offset)
    start = fact.start + sum(slope * starts[n] for n, slope in fact.slopes)
    return Ramp(start, tuple((n, slope) for n, slope in fact.slopes if shape[n] != 1))


def _of_array(value: Any) -> Fact:
    """One that was made outside the trace: a constant, a range, or a square causal mask."""
    if value is None or isinstance(value, jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    dtype, shape = getattr(value, "dtype", np.dtype(float)), getattr(value, "shape", ())
    is_real = any(jnp.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating))
    long = [n for n, size in enumerate(shape) if size != 1]
    is_square = len(long) > 1 and shape[long[-1]] == shape[long[-2]]
    if not is_real or 0 in shape or (len(long) > 1 and not is_square):
        return None
    array = np.asarray(value)
    first = float(array.flat[0])
    if (array == array.flat[0]).all():
        return Ramp(first)
    if not is_square:
        is_range = (array.ravel() == first + np.arange(array.size)).all()
        return _exact(Ramp(first, ((long[0], 1),)), Var(jax.typeof(array))) if is_range else None
    squares, lower = array.reshape(-1, *[shape[long[-1]]] * 2), np.tri(shape[long[-1]], dtype=bool)
    corner = squares[0, 0, -1]
    if math.isnan(first) or not (squares == np.where(lower, array.flat[0], corner)).all():
        return None
    return Triangle(long[-2], long[-1], 0, first, float(corner))
