"""Which equations are matmuls, and which of them a policy converts."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from mpjax._dtypes import FLOAT32, HALF
from mpjax._engine import equations
from mpjax._engine.regions import Region

ALREADY_HALF = "the model casts its operands to half"
_PLAIN_PRECISIONS = (
    None,
    lax.Precision.DEFAULT,
    lax.Precision.HIGH,
    lax.DotAlgorithmPreset.DEFAULT,
)


def is_matmul(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("dot_general", "conv_general_dilated", "ragged_dot_general")


def is_convolution(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.conv_general_dilated_p


def converts(eqn: JaxprEqn, region: Region) -> bool:
    return is_matmul(eqn) and reason_left_alone(eqn, region) is None


def reason_left_alone(eqn: JaxprEqn, region: Region) -> str | None:
    """Why a matmul runs as it was written, or `None` if the policy converts it."""
    dtypes = [equations.dtype(atom) for atom in (*eqn.invars[:2], eqn.outvars[0])]
    if all(dtype in HALF for dtype in dtypes[:2]):
        return ALREADY_HALF
    for dtype in dtypes:
        if dtype not in (*HALF, FLOAT32):
            return f"it works in {jnp.dtype(dtype).name}"
    if not region.is_half:
        return "no half policy applies"
    precision = eqn.params["precision"]
    for each in precision if type(precision) is tuple else (precision,):
        if each not in _PLAIN_PRECISIONS:
            return f"it asks for precision={getattr(each, 'name', 'an algorithm')}"
    if contraction_length(eqn) == 1:
        return "it is an outer product"
    return None


def dot_dimensions(eqn: JaxprEqn) -> Any:
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    return ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]


def contraction_length(eqn: JaxprEqn) -> Any:
    rhs: Any = eqn.invars[1].aval
    if is_convolution(eqn):
        axes = eqn.params["dimension_numbers"].rhs_spec[1:]
    else:
        (_, axes), _ = dot_dimensions(eqn)
    return math.prod(rhs.shape[axis] for axis in axes)


def flops(eqn: JaxprEqn) -> int:
    return 2 * equations.size(eqn.outvars[0]) * contraction_length(eqn)


def weight_operands(eqn: JaxprEqn, known: set[Var]) -> tuple[bool, bool]:
    """Which operands may be weights, given what descends from a matmul or a table look-up."""
    activations = [isinstance(atom, Var) and atom in known for atom in eqn.invars[:2]]
    if not all(activations):
        return not activations[0], not activations[1]
    if not is_convolution(eqn) and dot_dimensions(eqn)[1][0]:
        return False, False  # batched, as in attention
    # A computed kernel (LoRA, spectral norm), or one that a loop carries.
    lhs, rhs = (len(getattr(atom.aval, "shape", ())) for atom in eqn.invars[:2])
    return lhs < rhs, True
