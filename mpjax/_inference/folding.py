"""Finding evaluation-mode BatchNorms in a program, and the kernels that could absorb them.

Such a BatchNorm is a run of additions and multiplications by per-channel weights, one of which
holds a square root. So it is found in any library's models, and in hand-written ones.
"""

import dataclasses
import math
import operator
from collections.abc import Iterator, Mapping, Sequence

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from mpjax._compat.jax_internals import Atom
from mpjax._dtypes import FLOAT32, DType
from mpjax._engine.jaxprs import equations, matmuls
from mpjax._engine.primitives.half_matmul import free_axes
from mpjax._inference import known
from mpjax._inference.known import Known

_STEPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


@dataclasses.dataclass(frozen=True)
class Norm:
    """`source * scale + shift` along `axis`, reshaped, is the result of the last equation."""

    eqns: list[JaxprEqn]
    source: Var
    axis: int  # from the end
    scale: Known
    shift: Known
    obstacle: str | None = None  # what rules out folding, whatever the values
    matmul: JaxprEqn | None = None
    side: int = 1  # the operand of `matmul` that is the kernel
    kernel_axis: int = 0


def find_norms(
    eqns: Sequence[JaxprEqn], outvars: Sequence[Atom], values: Mapping[Var, object]
) -> Iterator[Norm]:
    """`eqns` are those that depend on the input, and `values` holds the known ones."""
    readers, producers = equations.readers(eqns, outvars), equations.producers(eqns)
    taken: set[JaxprEqn] = set()
    for eqn in eqns:
        if eqn not in taken and (norm := _norm_from(eqn, readers, values)):
            taken.update(norm.eqns)
            yield _with_kernel(norm, producers.get(norm.source), readers, values)


def _norm_from(
    first: JaxprEqn, readers: equations.Readers, values: Mapping[Var, object]
) -> Norm | None:
    inputs = [v for v in equations.variables(first.invars) if not isinstance(values.get(v), Known)]
    if len(inputs) != 1 or equations.dtype(inputs[0]) != FLOAT32:
        return None
    var, eqns, steps = inputs[0], [], []
    axes: set[int] = set()
    eqn: JaxprEqn | None = first
    while eqn is not None:
        vector = _vector_operand(eqn, var, values)
        if _keeps_last_axis(eqn):
            step_axes = {-1}
        elif vector is not None:
            step_axes = {n - len(vector.shape) for n, size in enumerate(vector.shape) if size != 1}
        else:
            break
        if len(axes | step_axes) > 1:
            break
        if vector is not None:
            steps.append((eqn.primitive.name, vector))
        axes |= step_axes
        eqns.append(eqn)
        var = eqn.outvars[0]
        eqn = readers[var][0] if len(readers[var]) == 1 else None
    if not any(name in ("mul", "div") and vector.takes_a_root for name, vector in steps):
        return None
    scaling = [step for step in steps if step[0] in ("mul", "div")]
    return Norm(eqns, inputs[0], min(axes, default=-1), _run_on(1, scaling), _run_on(0, steps))


def _keeps_last_axis(eqn: JaxprEqn) -> bool:
    return (
        eqn.primitive.name == "reshape"
        and eqn.params["dimensions"] is None
        and equations.shape(eqn.invars[0])[-1:] == equations.shape(eqn.outvars[0])[-1:]
    )


def _vector_operand(eqn: JaxprEqn, var: Var, values: Mapping[Var, object]) -> Known | None:
    name = eqn.primitive.name
    if name not in _STEPS or equations.shape(out := eqn.outvars[0]) != equations.shape(var):
        return None
    other = eqn.invars[0] if name in ("add", "mul") and eqn.invars[1] is var else eqn.invars[1]
    return _weights_in(other, values) if equations.dtype(out) == FLOAT32 else None


def _weights_in(atom: Atom, values: Mapping[Var, object]) -> Known | None:
    value = values.get(atom) if isinstance(atom, Var) else None
    return value if isinstance(value, Known) and value.weights else None


def _run_on(start: int, steps: Sequence[tuple[str, Known]]) -> Known:
    names, vectors = zip(*steps, strict=True)

    def compute(*operands: Array) -> Array:
        result = jnp.float32(start)
        for name, operand in zip(names, operands, strict=True):
            result = _STEPS[name](result, jnp.ravel(operand))
        return result

    size = max(math.prod(vector.shape) for vector in vectors)
    return known.derived("affine", (start, names), compute, vectors, (size,), FLOAT32)


def _with_kernel(
    norm: Norm, matmul: JaxprEqn | None, readers: equations.Readers, values: Mapping[Var, object]
) -> Norm:
    if len(readers[norm.source]) > 1:
        return dataclasses.replace(norm, obstacle="its input has a second reader")
    if matmul is not None and matmul.primitive.name in ("conv_general_dilated", "dot_general"):
        for side, kernel_axis in _sources_of_axis(matmul, norm.axis):
            kernel = _weights_in(matmul.invars[side], values)
            if kernel and kernel.dtype == FLOAT32:
                return dataclasses.replace(norm, matmul=matmul, side=side, kernel_axis=kernel_axis)
    obstacle = "it does not directly follow a convolution or dense layer"
    return dataclasses.replace(norm, obstacle=obstacle)


def _sources_of_axis(matmul: JaxprEqn, axis: int) -> list[tuple[int, int]]:
    """(operand, axis of it) that an axis of the result comes from."""
    if not (rank := len(equations.shape(matmul.outvars[0]))):
        return []
    axis %= rank
    if matmuls.is_convolution(matmul):
        numbers = matmul.params["dimension_numbers"]
        return [(1, numbers.rhs_spec[0])] if axis == numbers.out_spec[1] else []
    _, batch = dimensions = matmuls.dot_dimensions(matmul)
    sources = [[(1, right), (0, left)] for left, right in zip(*batch, strict=True)]
    for side, atom in enumerate(matmul.invars):
        sources += [[(side, n)] for n in free_axes(dimensions, side, len(equations.shape(atom)))]
    return sources[axis]


def scaled(kernel: Known, axis: int, factors: Known) -> Known:
    shape = [-1 if n == axis else 1 for n in range(len(kernel.shape))]

    def compute(kernel: Array, factors: Array) -> Array:
        return kernel * factors.reshape(shape)

    detail = kernel.axis_key(axis)
    return known.derived("fold", detail, compute, [kernel, factors], kernel.shape, FLOAT32)


def split_scale(kernel: Known, axis: int, scale: Known) -> tuple[Known, Known]:
    """For a fold that does not fit fp16: a power of two that the kernel can take, and the rest.

    It rounds no differently, and shrinks a result that would overflow before it is normalised.
    """

    def compute(kernel: Array, scale: Array) -> Array:
        largest = jnp.abs(jnp.moveaxis(kernel, axis, 0)).reshape(kernel.shape[axis], -1).max(1)
        largest = jnp.where(largest > 0, largest, 1)
        wanted = jnp.minimum(jnp.abs(scale), 1)
        factor = jnp.clip(wanted, jnp.minimum(2.0**-7 / largest, 2.0**60), 2.0**15 / largest)
        return jnp.ldexp(1.0, jnp.frexp(factor)[1] - 1).astype(FLOAT32)

    shape = (kernel.shape[axis],)
    power = known.derived("power", kernel.axis_key(axis), compute, [kernel, scale], shape, FLOAT32)
    return power, known.derived("rest", (), jnp.divide, [scale, power], shape, FLOAT32)


def fits(folded: Array, kernel: Array, others: tuple[int, ...], half: DType) -> bool:
    """Whether each channel keeps its digits in `half`. A channel spans the axes `others`."""
    # Weight decay leaves dead channels that vanish in fp16 with or without folding.
    is_dead = ~survives(kernel, others, half) & (jnp.abs(kernel).max(others) < 1)
    is_kept = survives(folded, others, half) | is_dead
    return bool(jnp.isfinite(folded.astype(half)).all() & is_kept.all())


def survives(exact: Array, axes: tuple[int, ...], half: DType) -> Array:
    """For each slice that spans `axes`, whether `half` only rounds it."""
    error = jnp.abs(exact.astype(half).astype(FLOAT32) - exact).sum(axes)
    return error <= float(jnp.finfo(half).eps) * jnp.abs(exact).sum(axes)
