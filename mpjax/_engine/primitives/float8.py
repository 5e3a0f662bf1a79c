"""fp8: which layers and devices gain by it, and the scales and gradients of one layer."""

import functools
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from mpjax._dtypes import BFLOAT16, FLOAT32
from mpjax._engine.devices import Device
from mpjax._engine.primitives import half_matmul
from mpjax._engine.primitives.define import to
from mpjax._engine.primitives.half_matmul import Matmul, free_axes, result_axes
from mpjax._engine.primitives.scaled import OF_ZEROS, Encoding, Quantizer, Scaled, rescaled

# e4m3 goes on to 448. But `jax.checkpoint` rounds what it saves to IEEE's range for those bits.
OPERANDS = Encoding(jnp.dtype(jnp.float8_e4m3fn), 240.0)
COTANGENTS = Encoding(jnp.dtype(jnp.float8_e5m2), 57344.0)
TILE = 16  # cuBLASLt takes multiples of it, and XLA would copy anything else to pad it
# The least harmonic mean of a weight's two sizes. The gain grows with their product, and the
# traffic of quantising with their sum.
LEAST_WIDTH = 1600
_TRITON_HEEDS_PRECISION = jax.__version_info__ >= (0, 12, 1)


def has_units(device: Device) -> bool:
    """For these two dtypes, of which most AMD GPUs have only variants."""
    if device.platform == "tpu":
        return not re.match("TPU v[2-6]", device.kind)
    return device.platform == "cuda" and device.compute_capability >= 8.9


def of_operand(eqn: JaxprEqn, side: int, *, is_weight: bool) -> Quantizer:
    """An input has a scale for each token, and a weight one for each matrix of a stack.

    Of the axes that a weight gives to the result, the longest is taken for the features.
    """
    dimensions = eqn.params["dimension_numbers"]
    free = free_axes(dimensions, side, len(_shapes(eqn)[side]))
    if is_weight and free:
        free.remove(max(reversed(free), key=_shapes(eqn)[side].__getitem__))
    axes = *dimensions[1][side], *free
    return Quantizer(OPERANDS, tuple(sorted(axes)))


def of_cotangent(eqn: JaxprEqn, weight: int) -> Quantizer:
    """It has a scale wherever an operand has one."""
    places = _Places(eqn.params["dimension_numbers"], list(map(len, _shapes(eqn))))
    owns = (of_operand(eqn, side, is_weight=side == weight).axes for side in (0, 1))
    axes = {places.of[side][n] for side, own in enumerate(owns) for n in own}
    return Quantizer(COTANGENTS, tuple(sorted(axes)))


def exponent_of_product(matmul: Matmul, product: ShapedArray, lhs: Array, rhs: Array) -> Array:
    """From the exponents of the operands."""
    places = _Places(dict(matmul.params)["dimension_numbers"], (lhs.ndim, rhs.ndim))
    lhs, rhs = (_sharded_like(places.in_result(x, n), product) for n, x in enumerate((lhs, rhs)))
    return lhs + rhs


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)  # so that each is traced once
def gradients(
    matmul: Matmul,
    avals: Sequence[tuple[int, ShapedArray]],
    cotangent: Array,
    copies: Sequence[Scaled],
) -> list[Array]:
    """For the operands on these sides, and of these types."""
    places = _Places(dict(matmul.params)["dimension_numbers"], [x.values.ndim for x in copies])
    exponents = [
        _sharded_like(places.in_result(each.exponent, side), jax.typeof(cotangent))
        for side, each in enumerate(copies)
    ]
    axes = tuple(n for n in range(cotangent.ndim) if any(e.shape[n] != 1 for e in exponents))
    shared, gradients = COTANGENTS.quantize(cotangent, axes), []
    for side, aval in avals:
        values, other = shared.values, exponents[1 - side]
        exponent = shared.exponent + other
        if summed := [n for n in places.free(1 - side) if n in axes]:
            # The sum runs over tokens or experts with scales of their own, so those go into its
            # terms. A term of zeros must not decide their common scale.
            is_zero = (shared.exponent == OF_ZEROS) | (other == OF_ZEROS)
            each = jnp.where(is_zero, 4 * OF_ZEROS, exponent)
            exponent = each.max(summed, keepdims=True, initial=2 * OF_ZEROS)
            values = COTANGENTS.values(cotangent, shared.exponent + exponent - each)
        like = aval.update(dtype=FLOAT32 if matmul.weights[side] else BFLOAT16, weak_type=False)
        gradient = _transposed(matmul, side, like, values, copies[1 - side].values)
        exponent = _sharded_like(places.in_operand(exponent, side), aval)
        gradients.append(to(rescaled(gradient, exponent), aval.dtype))
    return gradients


def _transposed(matmul: Matmul, side: int, like: ShapedArray, *values: Array) -> Array:
    """The product of a cotangent's values and the other operand's, summed at full precision."""
    exact = matmul.with_params(precision=(lax.Precision.HIGHEST,) * 2)
    direct = functools.partial(half_matmul.jax_transpose, exact, side, like)
    if _TRITON_HEEDS_PRECISION:
        return direct(*values)

    # Triton sums fp8 operands in fewer bits, whatever it is asked. So it gets the same values in
    # bf16. For cuBLASLt, XLA takes these casts off again.
    def widened(*values: Array) -> Array:
        return direct(*(x.astype(BFLOAT16) for x in values))

    return lax.platform_dependent(*values, cuda=widened, default=direct)


class _Places:
    """Where the axes of each operand stand in the result."""

    def __init__(self, dimensions: lax.DotDimensionNumbers, ranks: Sequence[int]) -> None:
        (self._summed, self._batch), self.of = dimensions, result_axes(dimensions, *ranks)

    def free(self, side: int) -> tuple[int, ...]:
        return tuple(self.of[side].values())[len(self._batch[0]) :]

    def in_result(self, exponent: Array, side: int) -> Array:
        order, kept = self._order(side)
        own = lax.squeeze(lax.transpose(exponent, order), range(kept, len(order)))
        return lax.expand_dims(own, self.free(1 - side))

    def in_operand(self, exponent: Array, side: int) -> Array:
        order, kept = self._order(side)
        own = lax.expand_dims(lax.squeeze(exponent, self.free(1 - side)), range(kept, len(order)))
        return lax.transpose(own, np.argsort(order).tolist())

    def _order(self, side: int) -> tuple[list[int], int]:
        return [*self.of[side], *self._summed[side]], len(self.of[side])


def _shapes(eqn: JaxprEqn) -> list[tuple[int, ...]]:
    return [getattr(atom.aval, "shape", ()) for atom in eqn.invars]


def _sharded_like(exponent: Array, scaled: ShapedArray) -> Array:
    """With explicit axes, a product may be sharded otherwise than its operands."""
    pairs = zip(scaled.sharding.spec, exponent.shape, strict=True)
    spec = jax.P(*(None if size == 1 else axis for axis, size in pairs))
    if tuple(spec) == tuple(jax.typeof(exponent).sharding.spec):
        return exponent
    return jax.reshard(exponent, scaled.sharding.update(spec=spec))
