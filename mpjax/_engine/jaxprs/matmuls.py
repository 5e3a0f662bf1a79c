"""The shapes of matmuls and convolutions."""

from jax import lax
from jax.extend.core import JaxprEqn

from mpjax._engine.jaxprs import equations


def is_convolution(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.conv_general_dilated_p


def dot_dimensions(eqn: JaxprEqn) -> lax.DotDimensionNumbers:
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    return ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]


def is_batched(eqn: JaxprEqn) -> bool:
    return not is_convolution(eqn) and bool(dot_dimensions(eqn)[1][0])


def contraction_length(eqn: JaxprEqn) -> int:
    if is_convolution(eqn):
        axes = eqn.params["dimension_numbers"].rhs_spec[1:]
    else:
        (_, axes), _ = dot_dimensions(eqn)
    return equations.count(equations.shape(eqn.invars[1])[axis] for axis in axes)


def flops(eqn: JaxprEqn) -> int:
    return 2 * equations.size(eqn.outvars[0]) * contraction_length(eqn)


def is_weighted_sum(eqn: JaxprEqn) -> bool:
    """Whether it has no axis but those that both operands have, as `losses @ weights` has none."""
    if eqn.primitive.name != "dot_general":
        return False
    return len(equations.shape(eqn.outvars[0])) == len(dot_dimensions(eqn)[1][0])
