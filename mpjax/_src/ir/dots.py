"""The dimensions and sizes of matmuls: `dot_general`, `ragged_dot` and convolutions."""

from jax import lax
from jax.extend.core import JaxprEqn

from mpjax._src.ir import equations


def is_convolution(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.conv_general_dilated_p


def dot_dimensions(eqn: JaxprEqn) -> lax.DotDimensionNumbers:
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    return ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]


def is_batched(eqn: JaxprEqn) -> bool:
    return not is_convolution(eqn) and bool(dot_dimensions(eqn)[1][0])


def contraction_length(eqn: JaxprEqn) -> int:
    """How many products are summed for each element of a matmul's result."""
    if is_convolution(eqn):
        axes = eqn.params["dimension_numbers"].rhs_spec[1:]
    else:
        (_, axes), _ = dot_dimensions(eqn)
    return equations.count(equations.shape(eqn.invars[1])[axis] for axis in axes)


def flops(eqn: JaxprEqn) -> int:
    return 2 * equations.size(eqn.outvars[0]) * contraction_length(eqn)


def only_sums(eqn: JaxprEqn, side: int) -> bool:
    """Whether a matmul adds no axis to an operand, as in `losses @ weights`."""
    if eqn.primitive.name != "dot_general":
        return False
    summed, batch = dot_dimensions(eqn)
    return equations.rank(eqn.invars[1 - side]) == len(summed[0]) + len(batch[0])


def free_axes(dimensions: lax.DotDimensionNumbers, side: int, rank: int) -> list[int]:
    """The axes of a dot's operand that are neither contracted nor batched. `side` 0 is the left."""
    summed, batch = dimensions
    return [n for n in range(rank) if n not in (*summed[side], *batch[side])]


def result_axes(dimensions: lax.DotDimensionNumbers, *ranks: int) -> list[dict[int, int]]:
    """For each operand of a dot, a map from its uncontracted axes to the axes of the result."""
    (lhs, rhs), batch = [free_axes(dimensions, *each) for each in enumerate(ranks)], dimensions[1]
    orders = [*batch[0], *lhs], [*batch[1], *[None] * len(lhs), *rhs]
    return [{n: place for place, n in enumerate(order) if n is not None} for order in orders]
