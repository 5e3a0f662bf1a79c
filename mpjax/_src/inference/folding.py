"""Finds evaluation-mode BatchNorms in a program, and the kernels that could absorb them.

Such a BatchNorm is a chain of additions and multiplications by per-channel weights, in which a
factor is computed with a square root. That pattern finds it in any library's models, and in
hand-written ones.

It folds into a convolution or dense layer whose result it alone reads, with only transposes and
reshapes between. Otherwise it stays one fp32 scale and shift. `frozen._make_plan` also leaves it
unfolded if the kernel is shared or stored in fp8, or would no longer fit the half dtype. An
embedding table stays fp32 if one of its rows, or its look-up's fill value, does not fit.
"""

import dataclasses
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat.jax_internals import Atom
from mpjax._src.inference.expressions import ROOTS, Expression, ancestors, derived
from mpjax._src.ir import equations
from mpjax._src.ir.view import View
from mpjax._src.util.dtypes import FLOAT32, DType

Values: TypeAlias = Mapping[Var, object]

_STEPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


@dataclasses.dataclass(frozen=True)
class Norm:
    """A BatchNorm: its equations compute `source * scale + shift`, and then perhaps reshape it."""

    eqns: list[JaxprEqn]
    source: Var
    axis: int  # the channel axis of `source`, counted from the end
    scale: Expression
    shift: Expression
    obstacle: str | None = None  # why it cannot be folded, whatever the weights' values
    matmul: JaxprEqn | None = None  # the layer that makes `source`, if there is one
    side: int = 1  # the operand of `matmul` that is the kernel
    kernel_axis: int = 0  # the channel axis of the kernel

    @property
    def moves(self) -> list[JaxprEqn]:
        """The transposes and reshapes among its equations."""
        return [eqn for eqn in self.eqns if eqn.primitive.name not in _STEPS]


def find_norms(view: View, eqns: Sequence[JaxprEqn], values: Values) -> Iterator[Norm]:
    """Yields the BatchNorms among `eqns`, the equations that depend on the input.

    `values` holds the constant expression of each variable that has one.
    """
    taken: set[JaxprEqn] = set()
    for eqn in eqns:
        if eqn not in taken and (norm := _norm_from(view, eqn, values)):
            taken.update(norm.eqns)
            yield _with_kernel(view, norm, values)


def _norm_from(view: View, first: JaxprEqn, values: Values) -> Norm | None:
    """Returns the BatchNorm whose per-channel arithmetic begins at `first`, if there is one."""
    operands = equations.variables(first.invars)
    inputs = [var for var in operands if not isinstance(values.get(var), Expression)]
    if len(inputs) != 1 or equations.dtype(inputs[0]) != FLOAT32:
        return None
    var, eqns, steps = inputs[0], [], []
    # For each axis of `var`, the axis of the BatchNorm's input that it comes from.
    origins: Sequence[int | None] = range(-len(equations.shape(var)), 0)
    axes: set[int | None] = set()
    eqn: JaxprEqn | None = first
    while eqn is not None:
        if (moved := _axes_after(eqn, origins)) is not None:
            origins = moved
        elif found := _vector_operand(view, eqn, var, values):
            along = axes | {origins[n] for n in found[1]}
            if len(along) > 1 or None in along:
                break
            axes = along
            steps.append((eqn.primitive.name, found[0]))
        else:
            break
        eqns.append(eqn)
        var = eqn.outvars[0]
        eqn = view.readers(var)[0] if len(view.readers(var)) == 1 else None
    scaling = [step for step in steps if step[0] in ("mul", "div")]
    if not any(x.op in ROOTS for x in ancestors([x for _, x in scaling])):
        return None
    axis = next(iter(axes), None) or -1
    return Norm(eqns, inputs[0], axis, scale=_chained(1, scaling), shift=_chained(0, steps))


def _axes_after(eqn: JaxprEqn, origins: Sequence[int | None]) -> list[int | None] | None:
    """Returns the `origins` of the axes after a transpose or reshape, and else `None`.

    An axis that was split or merged has the origin `None`.
    """
    name = eqn.primitive.name
    if name == "transpose":
        return [origins[n] for n in eqn.params["permutation"]]
    if name != "squeeze" and (name != "reshape" or eqn.params["dimensions"] is not None):
        return None

    def strides(atom: Atom) -> list[tuple[int, int]]:
        shape = equations.shape(atom)
        return [(size, math.prod(shape[n + 1 :])) for n, size in enumerate(shape)]

    before = dict(zip(strides(eqn.invars[0]), origins, strict=True))
    return [before.get(axis) for axis in strides(eqn.outvars[0])]


def _vector_operand(
    view: View, eqn: JaxprEqn, var: Var, values: Values
) -> tuple[Expression, list[int]] | None:
    """Matches an equation that combines `var` elementwise with a vector of weights.

    Returns the vector and the axes along which it varies, or `None`.
    """
    name = eqn.primitive.name
    if name not in _STEPS or equations.shape(out := eqn.outvars[0]) != equations.shape(var):
        return None
    other = eqn.invars[0] if name in ("add", "mul") and eqn.invars[1] is var else eqn.invars[1]
    axes: Sequence[int] = range(len(equations.shape(other)))
    while (made := view.producer(other)) and made.primitive.name == "broadcast_in_dim":
        other, axes = made.invars[0], [axes[n] for n in made.params["broadcast_dimensions"]]
    if equations.dtype(out) != FLOAT32 or (vector := _weights_in(other, values)) is None:
        return None
    return vector, [axis for axis, size in zip(axes, vector.shape, strict=True) if size != 1]


def _weights_in(atom: Atom, values: Values) -> Expression | None:
    """A variable's expression, if it has one that depends on the weights."""
    value = values.get(atom) if isinstance(atom, Var) else None
    return value if isinstance(value, Expression) and value.weights else None


def _chained(start: int, steps: Sequence[tuple[str, Expression]]) -> Expression:
    """The vector that results from applying the steps to the number `start`."""
    names, vectors = zip(*steps, strict=True)

    def compute(*operands: Array) -> Array:
        result = jnp.float32(start)
        for name, operand in zip(names, operands, strict=True):
            result = _STEPS[name](result, jnp.ravel(operand))
        return result

    size = max(math.prod(vector.shape) for vector in vectors)
    return derived("affine", (start, names), compute, vectors, [size])


def _with_kernel(view: View, norm: Norm, values: Values) -> Norm:
    """Adds the layer that could absorb a BatchNorm, or the reason that there is none."""
    matmul = view.producer(norm.source)
    if len(view.readers(norm.source)) > 1:
        return dataclasses.replace(norm, obstacle="its input is also used elsewhere")
    if matmul is not None and matmul.primitive.name in ("conv_general_dilated", "dot_general"):
        for side, kernel_axis in _operand_axes(matmul, norm.axis):
            kernel = _weights_in(matmul.invars[side], values)
            if kernel and kernel.dtype == FLOAT32:
                return dataclasses.replace(norm, matmul=matmul, side=side, kernel_axis=kernel_axis)
    obstacle = "it does not directly follow a convolution or dense layer"
    return dataclasses.replace(norm, obstacle=obstacle)


def _operand_axes(matmul: JaxprEqn, axis: int) -> list[tuple[int, int]]:
    """Returns (operand index, operand axis) for each source of an axis of a matmul's result."""
    if not (rank := len(equations.shape(matmul.outvars[0]))):
        return []
    axis %= rank
    if equations.is_convolution(matmul):
        numbers = matmul.params["dimension_numbers"]
        return [(1, numbers.rhs_spec[0])] if axis == numbers.out_spec[1] else []
    ranks = (len(equations.shape(atom)) for atom in matmul.invars[:2])
    places = equations.result_axes(equations.dot_dimensions(matmul), *ranks)
    return [(side, n) for side in (1, 0) for n, place in places[side].items() if place == axis]


def scaled_kernel(kernel: Expression, axis: int, factors: Expression) -> Expression:
    """A kernel with each channel along `axis` multiplied by its factor."""
    shape = [-1 if n == axis else 1 for n in range(len(kernel.shape))]

    def compute(kernel: Array, factors: Array) -> Array:
        return kernel * factors.reshape(shape)

    return derived("fold", kernel.axis_key(axis), compute, [kernel, factors], kernel.shape)


def split_scale(kernel: Expression, axis: int, scale: Expression) -> tuple[Expression, Expression]:
    """Splits a BatchNorm's scale into a power of two for the kernel to absorb, and the rest.

    This is the fallback when the fully folded kernel does not fit fp16. A power of two does not
    change how the kernel rounds, and it shrinks a result that would overflow before it is
    normalised.
    """

    def compute(kernel: Array, scale: Array) -> Array:
        largest = jnp.abs(jnp.moveaxis(kernel, axis, 0)).reshape(kernel.shape[axis], -1).max(1)
        largest = jnp.where(largest > 0, largest, 1)
        wanted = jnp.minimum(jnp.abs(scale), 1)
        factor = jnp.clip(wanted, jnp.minimum(2.0**-7 / largest, 2.0**60), 2.0**15 / largest)
        return jnp.ldexp(1.0, jnp.frexp(factor)[1] - 1).astype(FLOAT32)

    power = derived("power", kernel.axis_key(axis), compute, [kernel, scale], [kernel.shape[axis]])
    return power, derived("rest", (), jnp.divide, [scale, power], power.shape)


def fits(folded: Array, kernel: Array, others: tuple[int, ...], half: DType) -> bool:
    """Whether each channel of a folded kernel keeps its precision in `half`.

    `others` are all of the kernel's axes except the channel axis.
    """
    # Weight decay leaves dead channels that vanish in fp16 with or without folding.
    is_dead = ~survives(kernel, others, half) & (jnp.abs(kernel).max(others) < 1)
    is_kept = survives(folded, others, half) | is_dead
    return bool(jnp.isfinite(folded.astype(half)).all() & is_kept.all())


def survives(exact: Array, axes: tuple[int, ...], half: DType) -> Array:
    """For each slice that spans `axes`, whether it neither overflows nor vanishes in `half`."""
    error = jnp.abs(exact.astype(half).astype(FLOAT32) - exact).sum(axes)
    return error <= float(jnp.finfo(half).eps) * jnp.abs(exact).sum(axes)
