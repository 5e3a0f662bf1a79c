"""Values that do not depend on the model's input, as expressions over its weights.

Each has a key that says how it is computed. The model is traced again for every input shape, when
the weights are gone, and the keys tell which stored array is which. So two expressions may share a
key only if they have the same elements. Pickles hold these keys, so how they are made is a stored
format.
"""

import dataclasses
import functools
import hashlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from mpjax._src.compat import jax_internals
from mpjax._src.fp8.quantization import Axes, Quantizer
from mpjax._src.ir import calls, equations
from mpjax._src.util.dtypes import FLOAT32, DType

_LAYOUTS = frozenset({"reshape", "rev", "squeeze", "transpose"})
_VIEWS = _LAYOUTS | {"broadcast_in_dim", "dynamic_slice", "gather", "slice", "split"}
ROOTS = frozenset({"pow", "rsqrt", "sqrt"})
_ELEMENTWISE = ROOTS | {"add", "convert_element_type", "div", "max", "mul", "neg", "sub"}
# Their results may differ from call to call, even on constant operands.
_NEVER_CONSTANT = frozenset({"platform_index", "pure_callback", "rng_uniform"})


class Scan(NamedTuple):
    """One of the scans around a value. Its `repr` goes into keys."""

    depth: int  # how many loops and branches enclose it
    length: int


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """A node in the graph of constant values. Nothing is computed until an `Evaluator` asks."""

    key: str  # it ignores axes of size 1, which come and go with the rank of the input
    shape: tuple[int, ...]
    dtype: DType
    compute: Callable[..., Array] | None = None  # from the values of `inputs`. A weight has none
    inputs: tuple["Expression", ...] = ()
    weights: frozenset[int] = frozenset()  # the indices of the weights that it depends on
    loops: frozenset[Scan] = frozenset()  # the scans whose iteration it depends on
    op: str = ""

    @property
    def is_view(self) -> bool:
        """Whether it only picks or moves elements of its first input, so is not worth storing."""
        return self.op in _VIEWS

    def axis_key(self, axis: int) -> tuple[int, bool]:
        """Names an axis for use in a key, without counting the axes of size 1 before it."""
        return sum(n != 1 for n in self.shape[:axis]), self.shape[axis] == 1

    def without_layout(self) -> "Expression":
        """The value before any reshapes, transposes and reversals."""
        return self.inputs[0].without_layout() if self.op in _LAYOUTS else self


def ancestors(
    values: Sequence[Expression], stop: Callable[[Expression], bool] = lambda _: False
) -> Iterator[Expression]:
    """These values and all that lead to them from the weights, back to where `stop` holds."""
    seen, todo = set(), list(reversed(values))
    while todo:
        if (value := todo.pop()) not in seen and value.weights:
            seen.add(value)
            yield value
            todo += () if stop(value) else value.inputs


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=10).hexdigest()


def weight(index: int, array: jax.ShapeDtypeStruct) -> Expression:
    """The expression for one leaf of the weights."""
    dtype: Any = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return Expression(_digest("weight", index), array.shape, dtype, weights=frozenset({index}))


def constant(value: Any, atom: jax_internals.Atom) -> Expression:
    """The expression for a literal or a constant of the jaxpr. Its key hashes its value."""
    aval = equations.aval(atom)
    return Expression(_constant_key(value, aval.dtype), aval.shape, aval.dtype, lambda: value)


def _constant_key(value: Any, dtype: DType) -> str:
    is_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    with jax.ensure_compile_time_eval():  # or `key_data` would give a tracer
        data = np.asarray(jax.random.key_data(value) if is_key else value)
    return _digest(dtype, data.shape, hashlib.blake2b(data.tobytes()).digest())


def can_be_folded(eqn: JaxprEqn) -> bool:
    """Whether an equation's results depend only on its operands and on what a key can say."""
    return eqn.primitive.name not in _NEVER_CONSTANT and all(map(can_be_folded, calls.held_by(eqn)))


def derived(
    op: str,
    detail: object,
    compute: Callable[..., Array],
    inputs: Sequence[Expression],
    shape: Sequence[int],
    dtype: DType = FLOAT32,
) -> Expression:
    """An expression on others. `op` and `detail` make its key, so must say all `compute` does."""
    key = _digest(op, detail, [each.key for each in inputs])
    weights = frozenset().union(*(each.weights for each in inputs))
    loops = frozenset().union(*(each.loops for each in inputs))
    return Expression(key, tuple(shape), dtype, compute, tuple(inputs), weights, loops, op)


def equation_results(eqn: JaxprEqn, inputs: Sequence[Expression]) -> list[Expression]:
    """The results of an equation whose operands are all expressions."""
    name, results = eqn.primitive.name, []
    for index, var in enumerate(eqn.outvars):
        aval = equations.aval(var)
        detail: object = index, _params_for_key(eqn), [each.shape for each in inputs]
        if name in _ELEMENTWISE:  # only the broadcasting matters, and not the rank
            axes = [axis for axis, n in enumerate(aval.shape) if n != 1]
            spans = [[each.shape[axis] for axis in axes if each.shape] for each in inputs]
            detail = aval.dtype, spans
        compute = functools.partial(_apply, eqn, index)
        result = derived(name, detail, compute, inputs, aval.shape, aval.dtype)
        if _only_changes_unit_axes(eqn):
            result = dataclasses.replace(result, key=inputs[0].key, op="reshape")
        results.append(result)
    return results


def scan_slice(stacked: Expression, loop: Scan) -> Expression:
    """What a scan's body sees of an array that it scans over."""
    item = derived("step", loop, operator.getitem, [stacked], stacked.shape[1:], stacked.dtype)
    return dataclasses.replace(item, loops=item.loops | {loop})


def in_dtype(value: Expression, dtype: DType) -> Expression:
    """Casts a value beneath its views, so that a tied table and its transpose are stored once."""
    if value.dtype == dtype:
        return value
    if value.op == "widen":
        return in_dtype(value.inputs[0], dtype)
    if not value.is_view and value.op != "step":
        return derived("cast", dtype, lambda x: x.astype(dtype), [value], value.shape, dtype)
    source = in_dtype(value.inputs[0], dtype)
    key = source.key if value.key == value.inputs[0].key else _digest(value.key, dtype)
    return dataclasses.replace(value, key=key, dtype=dtype, inputs=(source, *value.inputs[1:]))


def quantized(kernel: Expression, order: Axes, quantizer: Quantizer) -> Iterator[Expression]:
    """A kernel's fp8 values and their exponents, transposed. In a scan, each slice has its own."""

    def part(index: int, value: Array) -> Array:
        return quantizer(value)[index].transpose(order)

    long = [n for n in order if kernel.shape[n] != 1]
    axes = list(map(kernel.axis_key, long)), [kernel.shape[n] for n in long if n in quantizer.axes]
    for index in range(2):
        compute = functools.partial(part, index)
        out = jax.eval_shape(compute, jax.ShapeDtypeStruct(kernel.shape, kernel.dtype))
        detail = index, *axes, out.dtype
        yield derived("quantize", detail, compute, [kernel], out.shape, out.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluator:
    """Computes expressions, starting from a table that has arrays for some of their keys."""

    _table: Mapping[str, Array]
    _steps: Mapping[Scan, Array] = dataclasses.field(default_factory=dict)
    _done: dict[Expression, Array] = dataclasses.field(default_factory=dict)

    def inside(self, steps: Mapping[Scan, Array]) -> "Evaluator":
        """An evaluator for the body of a loop or branch, whose tracers must not escape it."""
        return Evaluator(self._table, {**self._steps, **steps}, dict(self._done))

    def __call__(self, value: Expression) -> Array:
        if value not in self._done:
            self._done[value] = self._evaluate(value)
        return self._done[value]

    def for_all_steps(self, value: Expression) -> Array:
        """Computes a value with a leading axis for each scan that it depends on."""
        loop = min(value.loops - self._steps.keys(), default=None)
        if loop is None:
            return self(value)
        steps = np.arange(loop.length)
        return jax.lax.map(lambda step: self.inside({loop: step}).for_all_steps(value), steps)

    def _evaluate(self, value: Expression) -> Array:
        if value.key in self._table:
            stored = jax.numpy.asarray(self._table[value.key])
            for loop in sorted(value.loops):
                stored = stored[self._steps[loop]]
            return stored.reshape(value.shape)
        if value.compute is None:
            raise ValueError(
                "This call needs weights that for_inference did not keep, because the example "
                "arguments took another path through the model. Call for_inference again, with "
                "example arguments like these."
            )
        inputs = [self(each) for each in value.inputs]
        if value.op == "step":
            inputs.append(self._steps[max(value.loops - value.inputs[0].loops)])
        return value.compute(*inputs)


def _apply(eqn: JaxprEqn, index: int, *operands: Array) -> Array:
    return jax_internals.apply_equation(eqn, operands)[index]


def _params_for_key(eqn: JaxprEqn) -> list[tuple[str, object]]:
    """An equation's parameters as text, without those that do not affect its results."""
    ignored = ("sharding", "out_sharding", *jax_internals.DERIVATIVE_RULES)
    params = sorted(item for item in eqn.params.items() if item[0] not in ignored)
    return [(name, (str(value), list(_constants_in(value)))) for name, value in params]


def _constants_in(param: object) -> Iterator[str]:
    """The keys of the arrays in a parameter, which its text shortens or leaves out."""
    if isinstance(param, np.ndarray):
        yield _constant_key(param, param.dtype)
    elif isinstance(param, tuple):
        for item in param:
            yield from _constants_in(item)
    elif jax_internals.is_jaxpr(param):
        body = jax_internals.body_of(param)
        for var, const in zip(body.constvars, jax_internals.consts_of(param), strict=False):
            yield _constant_key(const, equations.dtype(var))
        for atom in (*(atom for eqn in body.eqns for atom in eqn.invars), *body.outvars):
            if isinstance(atom, Literal):
                yield _constant_key(atom.val, equations.dtype(atom))
        for eqn in body.eqns:
            yield from _constants_in(tuple(eqn.params.values()))


def _only_changes_unit_axes(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in ("broadcast_in_dim", "reshape", "squeeze"):
        return False
    before, after = equations.shape(eqn.invars[0]), equations.shape(eqn.outvars[0])
    order = list(eqn.params.get("broadcast_dimensions", eqn.params.get("dimensions")) or ())
    is_permuted = eqn.primitive.name != "squeeze" and order != sorted(order)
    return not is_permuted and [n for n in before if n != 1] == [n for n in after if n != 1]
