"""What can be proved of an array's values while tracing, without building the array.

Masks and indices are mostly computed from `iota` and literals. Such an array is described by a
`Fact`: a `Ramp` (linear in its indices) or `Diagonals` (constant along each diagonal, as a causal
mask is). For an array without a `Fact`, it may still be known that its elements take only a few
values. The cost is linear in the length of a mask's side.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from numpy.typing import ArrayLike

from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import axes, equations, kinds
from mpjax._src.ir.graph import Graph
from mpjax._src.ir.view import View

_ARITHMETIC: dict[str, Callable[..., object]] = {
    **{name: getattr(operator, name) for name in ("abs", "add", "sub", "mul", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"max": np.maximum, "min": np.minimum, "log": np.log, "not": np.invert},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    "div": operator.truediv,
    "convert_element_type": lambda x: x,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,)}
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
MAX_STEPS, _MAX_VALUES, _EXACT_INTEGERS = 64, 4, 2**24


class Ramp(NamedTuple):
    """An array equal to `start + sum(slope * index)`. `slopes` has (dimension, slope) pairs.

    Without slopes, the array is constant.
    """

    start: float
    slopes: tuple[tuple[int, float], ...] = ()


class Diagonals(NamedTuple):
    """An array whose elements depend only on the `row` index minus the `column` index."""

    row: int
    column: int
    distances: np.ndarray  # every value of that difference, in rising order
    values: np.ndarray  # the array's value at each of those distances

    def transposed(self) -> "Diagonals":
        """The same array, with the roles of its two dimensions exchanged."""
        return Diagonals(self.column, self.row, -self.distances[::-1], self.values[::-1])


Fact: TypeAlias = Ramp | Diagonals | None


class Constants(View):
    """Infers what is known of a graph's values while tracing.

    `body` holds further equations to look through, taken from inside one of the graph's calls.
    """

    def __init__(self, graph: Graph, body: Sequence[JaxprEqn] = ()) -> None:
        super().__init__(body, [])
        self._graph = graph
        self._facts: dict[Var, Fact] = {}
        self._values: dict[Var, frozenset[float] | None] = {}

    def producer(self, atom: Atom) -> JaxprEqn | None:
        eqn = self._graph.producer(atom)
        if eqn is None:
            return super().producer(atom)
        # `audit` also traces the code outside the policy. A real call sees only that code's
        # results, so its equations are ignored.
        is_seen = self._graph.region(eqn).origin is not None or equations.is_upcast(eqn)
        return eqn if is_seen and not equations.changes_mesh(eqn) else None

    def fact(self, atom: Atom, depth: int = MAX_STEPS) -> Fact:
        """A description of all the elements of a value, if one can be proved."""
        if isinstance(atom, Literal):
            return _fact_of_array(atom.val)
        if atom not in self._facts:
            eqn = self.producer(atom)
            if eqn is None or not depth or len(eqn.outvars) != 1:
                return self._facts.setdefault(atom, _fact_of_array(self._graph.consts.get(atom)))
            self._facts[atom] = self._result_fact(eqn, depth - 1)
        return self._facts[atom]

    def few_values(self, atom: Atom, depth: int = MAX_STEPS) -> frozenset[float] | None:
        """All the values that the elements of an array may have, if there are only a few."""
        fact = self.fact(atom)
        if isinstance(fact, Diagonals):
            return _if_few(fact.values)
        if fact is not None and not fact.slopes:
            return frozenset([fact.start])
        if equations.dtype(atom) == jnp.bool_:
            return frozenset([0.0, 1.0])
        if isinstance(atom, Literal) or (eqn := self.producer(atom)) is None or not depth:
            return None
        if atom not in self._values:
            self._values[atom] = self._result_values(eqn, depth - 1)
        return self._values[atom]

    def _result_values(self, eqn: JaxprEqn, depth: int) -> frozenset[float] | None:
        if kinds.is_a(eqn, kinds.Kind.LAYOUT) and len(eqn.invars) == 1:
            return self.few_values(eqn.invars[0], depth)
        if not is_arithmetic(eqn):
            return None
        operands = _if_all_known(self.few_values, eqn, depth)
        return None if operands is None else _if_few(tabulate(eqn, operands)[1])

    def _result_fact(self, eqn: JaxprEqn, depth: int) -> Fact:
        name = eqn.primitive.name
        if name == "iota":
            return _exact(Ramp(0, ((eqn.params["dimension"], 1),)), eqn.outvars[0])
        if not is_arithmetic(eqn) and not kinds.is_a(eqn, kinds.Kind.LAYOUT):
            return None
        if (operands := _if_all_known(self.fact, eqn, depth)) is None:
            return None
        return _elementwise(eqn, operands) if name in _ARITHMETIC else _moved(eqn, *operands)


def _if_all_known(infer: Callable[[Atom, int], Any], eqn: JaxprEqn, depth: int) -> list[Any] | None:
    """What `infer` finds for each operand. It gives up, with `None`, at the first unknown one."""
    known = list(itertools.takewhile(bool, (infer(atom, depth) for atom in eqn.invars)))
    return known if len(known) == len(eqn.invars) else None


def is_arithmetic(eqn: JaxprEqn) -> bool:
    """Whether an equation is elementwise arithmetic that `tabulate` can do in NumPy."""
    dtypes = map(equations.dtype, (*eqn.invars, *eqn.outvars))
    name = eqn.primitive.name
    if name not in _ARITHMETIC or (name == "div" and not equations.is_inexact(eqn.outvars[0])):
        return False
    return all(map(_is_real, dtypes))


def _computed(eqn: JaxprEqn, operands: Iterable[ArrayLike]) -> np.ndarray | None:
    """Runs an elementwise equation in NumPy, in its own dtypes. `None` if XLA might differ."""
    pairs = [
        (np.asarray(x), equations.dtype(atom)) for x, atom in zip(operands, eqn.invars, strict=True)
    ]
    if not all(_is_held(*pair) for pair in pairs):
        return None
    with np.errstate(all="ignore"):
        result = _ARITHMETIC[eqn.primitive.name](*(x.astype(dtype) for x, dtype in pairs))
        result, dtype = np.asarray(result), equations.dtype(eqn.outvars[0])
        return result.astype(dtype).astype(float) if _is_held(result, dtype) else None


def _is_held(values: np.ndarray, dtype: Any) -> bool:
    """Whether values fit an integer dtype, and also the float64 in which this module keeps them.

    Beyond a dtype's range, NumPy wraps where XLA saturates. Any other dtype gives `True`.
    """
    if not jnp.issubdtype(dtype, jnp.integer):
        return True
    limits, wide = jnp.iinfo(dtype), values.astype(float)
    return bool(((wide >= limits.min) & (wide <= limits.max) & (abs(wide) < 2**53)).all())


def tabulate(eqn: JaxprEqn, operands: Iterable[Iterable[float]]) -> tuple[np.ndarray, Any]:
    """Runs an elementwise equation on every combination of its operands' possible values.

    Returns the combinations, with a row for each operand, and their results or `None`.
    """
    cases = np.array(list(itertools.product(*operands)), float).T
    return cases, _computed(eqn, cases)


def _if_few(values: np.ndarray | None) -> frozenset[float] | None:
    found = [] if values is None else np.unique(values).tolist()
    return frozenset(found) if 0 < len(found) <= _MAX_VALUES else None


def _is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating))


def _exact(ramp: Ramp, atom: Atom) -> Fact:
    """Returns the ramp if the dtype of `atom` holds it exactly, and otherwise `None`.

    Positions that are computed in bf16, for example, are rounded, and so are not a ramp.
    """
    shape, dtype = equations.shape(atom), equations.dtype(atom)
    slopes = tuple(sorted((n, slope) for n, slope in ramp.slopes if slope and shape[n] != 1))
    largest = abs(ramp.start) + sum(abs(slope) * equations.count([shape[n]]) for n, slope in slopes)
    is_wide = dtype in (jnp.int32, jnp.int64, jnp.float32, jnp.float64)
    is_exact = is_wide and _is_integral(ramp) and largest < _EXACT_INTEGERS
    return Ramp(ramp.start, slopes) if is_exact else None


def _elementwise(eqn: JaxprEqn, operands: list[Ramp | Diagonals]) -> Fact:
    """The fact of an elementwise equation's result, from the facts of its operands."""
    name, out = eqn.primitive.name, eqn.outvars[0]
    ramps = [fact for fact in operands if isinstance(fact, Ramp)]
    if len(ramps) == len(operands) and any(ramp.slopes for ramp in ramps):
        if name in _SIGNS:
            return _exact(_summed(ramps, _SIGNS[name]), out)
        factor, *others = sorted(ramps, key=lambda ramp: len(ramp.slopes))
        if name == "mul" and not factor.slopes and factor.start >= 1 and _is_integral(factor):
            return _exact(_summed(others, [int(factor.start)]), out)
        if name in _COMPARISONS:  # comparing two ramps is comparing their difference with zero
            if name == "lt" and _is_never_negative(_summed(ramps, _SIGNS["sub"])):
                return Ramp(0)  # jnp's indexing makes this test for negative indices
            difference = _on_diagonals(_summed(ramps, _SIGNS["sub"]), out)
            if not isinstance(difference, Diagonals) or not all(map(_is_integral, ramps)):
                return None
            return _with_values(difference, getattr(operator, name)(difference.values, 0))
    if name == "select_n" and isinstance(which := operands[0], Ramp) and not which.slopes:
        return operands[1 + int(which.start)] if 0 <= which.start < len(operands) - 1 else None
    facts = [_on_diagonals(fact, out) for fact in operands]
    bands = [fact for fact in facts if isinstance(fact, Diagonals)]
    if any(fact is None for fact in facts) or len({band[:2] for band in bands}) > 1:
        return None
    values = _computed(eqn, [f.start if isinstance(f, Ramp) else f.values for f in facts if f])
    if values is None:
        return None
    return _with_values(bands[0], values) if bands else Ramp(float(values))


def _summed(ramps: list[Ramp], signs: Sequence[int]) -> Ramp:
    """The sum of some ramps, each times an integer."""
    start, slopes = 0.0, dict[int, float]()
    for ramp, sign in zip(ramps, signs, strict=True):
        start += sign * ramp.start
        for dimension, slope in ramp.slopes:
            slopes[dimension] = slopes.get(dimension, 0) + sign * slope
    return Ramp(start, tuple(sorted(each for each in slopes.items() if each[1])))


def _is_never_negative(ramp: Ramp) -> bool:
    return min(ramp.start, *(slope for _, slope in ramp.slopes), 0) == 0


def _is_integral(ramp: Ramp) -> bool:
    return all(float(x).is_integer() for x in (ramp.start, *(slope for _, slope in ramp.slopes)))


def _on_diagonals(fact: Ramp | Diagonals, atom: Atom) -> Fact:
    """Converts a fact to a constant, or to `Diagonals` with `row < column`, or returns `None`."""
    if isinstance(fact, Diagonals):
        return fact.transposed() if fact.row > fact.column else fact
    if len(fact.slopes) != 2:
        return None if fact.slopes else fact
    ((row, slope), (column, other)), shape = sorted(fact.slopes), equations.shape(atom)
    if slope != -other or not all(isinstance(n, int) for n in shape):
        return None
    distances = np.arange(1 - shape[column], shape[row])
    return Diagonals(row, column, distances, fact.start + slope * distances.astype(float))


def _with_values(fact: Diagonals, values: np.ndarray) -> Fact:
    """The same diagonals with other values, or a constant if those are all equal."""
    values = values.astype(float)
    if not values.size:
        return None
    return Ramp(float(values[0])) if (values == values[0]).all() else fact._replace(values=values)


def _moved(eqn: JaxprEqn, fact: Ramp | Diagonals, *indices: Ramp | Diagonals) -> Fact:
    """The fact of the result of a slice, transpose, reshape or broadcast."""
    name, (old, new) = eqn.primitive.name, map(equations.shape, (eqn.invars[0], eqn.outvars[0]))
    if not all(isinstance(n, int) and n for n in (*old, *new)):
        return None
    if name in kinds.VALUE_PRESERVING:
        return fact
    if name == "slice" and set(eqn.params["strides"] or [1]) == {1}:
        return _sliced(fact, eqn.params["start_indices"], new)
    if name == "dynamic_slice" and all(isinstance(index, Ramp) for index in indices):
        limits = zip(indices, old, new, strict=True)
        return _sliced(fact, [min(max(int(index[0]), 0), a - b) for index, a, b in limits], new)
    result = axes.fresh(new)
    if indices or (operand := axes.before(eqn, result)) is None:
        return None
    places = {n: result.index(held) for n, held in enumerate(operand) if held and held in result}
    if isinstance(fact, Diagonals):
        is_whole = fact.row in places and fact.column in places
        return fact._replace(row=places[fact.row], column=places[fact.column]) if is_whole else None
    if any(n not in places for n, _ in fact.slopes):
        return None
    return Ramp(fact.start, tuple((places[n], slope) for n, slope in fact.slopes))


def _sliced(fact: Ramp | Diagonals, starts: Sequence[int], shape: Sequence[int]) -> Fact:
    """The fact of a slice of this shape, which begins at `starts`."""
    if isinstance(fact, Ramp):
        start = fact.start + sum(slope * starts[n] for n, slope in fact.slopes)
        return Ramp(start, tuple((n, slope) for n, slope in fact.slopes if shape[n] != 1))
    if 1 in (shape[fact.row], shape[fact.column]):
        return None
    distances = np.arange(1 - shape[fact.column], shape[fact.row])
    places = distances + starts[fact.row] - starts[fact.column] - fact.distances[0]
    return _with_values(fact._replace(distances=distances), fact.values[places])


def _fact_of_array(value: Any) -> Fact:
    """Describes an array that was made outside the trace, by looking at its values."""
    if value is None or isinstance(value, jax.core.Tracer | jax.Ref | jax.ShapeDtypeStruct):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    dtype, shape = getattr(value, "dtype", np.dtype(float)), getattr(value, "shape", ())
    long = [n for n, size in enumerate(shape) if size != 1]
    is_square = len(long) > 1 and shape[long[-1]] == shape[long[-2]]
    if not _is_real(dtype) or 0 in shape or (len(long) > 1 and not is_square):
        return None
    if not _is_held(array := np.asarray(value), array.dtype):
        return None
    first = float(array.flat[0])
    if (array == array.flat[0]).all():
        return Ramp(first)
    if not is_square:
        is_range = (array.ravel() == first + np.arange(array.size)).all()
        return _exact(Ramp(first, ((long[0], 1),)), Var(jax.typeof(array))) if is_range else None
    length = shape[long[-1]]
    squares = array.reshape(-1, length, length)
    if not ((squares == squares[0]).all() and (squares[0, 1:, 1:] == squares[0, :-1, :-1]).all()):
        return None
    values = np.concatenate([squares[0, 0, :0:-1], squares[0, :, 0]]).astype(float)
    return Diagonals(long[-2], long[-1], np.arange(1 - length, length), values)
