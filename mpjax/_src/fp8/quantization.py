"""Quantising tensors to fp8, and the primitive that runs a matmul and both its gradients in fp8.

A scale is a power of two that is taken from the tensor itself. So scaling rounds nothing, and a
tensor's elements round alike however it is batched or sharded, except for those that underflow.

The operands of `quantized_matmul` are

    lhs, rhs, lhs_values, rhs_values, lhs_exponent, rhs_exponent

As with `half_matmul`, values come from the quantised copies, and derivatives flow through `lhs` and
`rhs`. The tangent is a second primitive, `quantized_tangent`, which takes tangents in place of
`lhs` and `rhs`. Its transpose gives both gradients, and its only residuals are the quantised
copies.

The result of `quantized_matmul` is still without the operands' scales, which `rescale` must apply
next. So the backward pass can save the matmul kernel's own output, and needs no scaled copy. The
tangent already includes the scales, since a row of zeros has a tangent but no useful scale.

Inputs and weights are e4m3, and cotangents e5m2. The forward product uses fast accumulation, and
gives bf16. Both gradients accumulate at full precision: the input's gives bf16, and the weight's
fp32. Each token of an input or a cotangent has its own scale, so no token's result depends on
another's, and no history or loss scaling is needed. An inf becomes a NaN, so a bad step is still
skipped.
"""

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AxisData
from mpjax._src.fp16 import EXPONENT_BIAS, MANTISSA_BITS, power_of_two
from mpjax._src.ir import define, equations
from mpjax._src.ir.define import Dims, Tangent, pinned, to
from mpjax._src.ir.equations import free_axes, result_axes
from mpjax._src.passes import half_matmul
from mpjax._src.passes.half_matmul import Matmul
from mpjax._src.util.devices import Device
from mpjax._src.util.dtypes import BFLOAT16, FLOAT32, DType

ZERO_EXPONENT = -EXPONENT_BIAS  # marks a row of zeros; no other row has this exponent

Axes: TypeAlias = tuple[int, ...]

TILE = 16  # cuBLASLt needs sizes that are multiples of this, and XLA would copy others to pad them
# The smallest harmonic mean of a weight's two sizes at which fp8 is used. The gain grows with the
# product of the sizes, and the memory traffic of quantising with their sum.
MIN_WIDTH = 1600


class Scaled(NamedTuple):
    """A quantised tensor, which stands for `values * 2**exponent`."""

    values: Array
    exponent: Array  # has the rank of `values`, with size 1 wherever elements share a scale


class Encoding(NamedTuple):
    """An fp8 dtype, and how much of its range is used."""

    dtype: DType
    largest: float  # the largest magnitude that quantising may produce

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def quantize(self, x: Array, axes: Axes) -> Scaled:
        """Quantises with one scale for each index along these axes. It has no derivative."""
        x = to(lax.stop_gradient(x), FLOAT32)
        others = [axis for axis in range(x.ndim) if axis not in axes]
        largest = jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(others, keepdims=True, initial=0)
        # The smallest exponent at which the values fit is log2(largest / self.largest), rounded up.
        bits = lax.bitcast_convert_type(largest / self.largest, jnp.int32)
        exponent = jnp.maximum((bits + (2**MANTISSA_BITS - 1)) >> MANTISSA_BITS, 1) - EXPONENT_BIAS
        exponent = jnp.where(largest > 0, exponent, ZERO_EXPONENT)
        return Scaled(self.values(x, exponent), exponent)

    def values(self, x: Array, exponent: Array) -> Array:
        """`x / 2**exponent`, in fp8."""
        x = to(lax.stop_gradient(x), FLOAT32) * power_of_two(-exponent)
        # `x - x` turns an inf, which a device might saturate, into a NaN. A `where` costs more.
        return to(x + (x - x), self.dtype)


class Quantizer(NamedTuple):
    """How one tensor is quantised: its encoding, and the axes along which its scales differ."""

    encoding: Encoding
    axes: Axes

    def __call__(self, x: Array) -> Scaled:
        return self.encoding.quantize(x, self.axes)

    def rounded(self, x: Array) -> Array:
        """`x` with fp8's rounding error, in fp32."""
        return dequantize(*self(x))


def rescaled(product: Array, exponent: Array) -> Array:
    """`product * 2**exponent`, in two steps, as the whole factor may not fit fp32."""
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        product *= to(power_of_two(part), product.dtype)
    return product


def dequantize(values: Array, exponent: Array, dtype: DType = FLOAT32) -> Array:
    return to(to(values, FLOAT32) * power_of_two(exponent), dtype)


# Dequantises a weight that is stored in fp8. An fp8 matmul reads this equation's operands directly,
# and not its result.
dequantize_p = define.define(
    "dequantize", lambda _, values, exponent, dtype: dequantize(values, exponent, dtype)
)
define.batch_in_front(dequantize_p)
ad.primitive_jvps[dequantize_p] = ad.primitive_transposes[dequantize_p] = define.refusal(
    "A kernel that for_inference has quantised has no derivative. Differentiate with respect "
    "to the inputs alone, or differentiate the original model."
)

# e4m3fn reaches 448, but `jax.checkpoint` rounds residuals to the IEEE range of those bits: 240.
OPERANDS = Encoding(jnp.dtype(jnp.float8_e4m3fn), 240.0)
COTANGENTS = Encoding(jnp.dtype(jnp.float8_e5m2), 57344.0)


def has_units(device: Device) -> bool:
    """Whether a device multiplies our two fp8 dtypes natively. Most AMD GPUs have only variants."""
    if device.platform == "tpu":
        return not re.match("TPU v[2-6]", device.kind)
    return device.platform == "cuda" and device.compute_capability >= 8.9


def operand_quantizer(eqn: JaxprEqn, side: int, *, is_weight: bool) -> Quantizer:
    """The quantizer for a matmul's operand.

    An input has a scale for each token, and a weight has one for each matrix of a stack. The
    weight's longest free axis is assumed to be the output features, which share a scale.
    """
    dimensions, shape = eqn.params["dimension_numbers"], equations.shape(eqn.invars[side])
    free = free_axes(dimensions, side, len(shape))
    if is_weight and free:
        free.remove(max(reversed(free), key=shape.__getitem__))
    axes = *dimensions[1][side], *free
    return Quantizer(OPERANDS, tuple(sorted(axes)))


def cotangent_quantizer(eqn: JaxprEqn, weight: int) -> Quantizer:
    """The quantizer for a matmul's cotangent. It has a scale wherever an operand has one."""
    places = result_axes(eqn.params["dimension_numbers"], *map(equations.rank, eqn.invars))
    owns = (operand_quantizer(eqn, side, is_weight=side == weight).axes for side in (0, 1))
    axes = {places[side][n] for side, own in enumerate(owns) for n in own}
    return Quantizer(COTANGENTS, tuple(sorted(axes)))


_TRITON_HEEDS_PRECISION = jax.__version_info__ >= (0, 12, 1)

Sides = tuple[int, ...]  # 0 is the left operand
_refuse = define.refusal(
    "A quantised matmul has no second derivative. mpjax uses bf16 where it sees both derivatives, "
    "but here a jit, scan or checkpoint around the model hides one. Move that outside both, "
    "or use the policy 'mixed_bfloat16'."
)
_refuse_transpose = define.refusal(
    "A quantised matmul cannot be transposed, and nor can its gradient: quantising is not linear. "
    "Use jax.vjp or jax.jvp, or the policy 'mixed_bfloat16'."
)


def exponent_of_product(matmul: Matmul, product: ShapedArray, lhs: Array, rhs: Array) -> Array:
    """The exponent of a matmul's result, from the exponents of its operands."""
    places = _Places(dict(matmul.params)["dimension_numbers"], (lhs.ndim, rhs.ndim))
    lhs, rhs = (_sharded_like(places.in_result(x, n), product) for n, x in enumerate((lhs, rhs)))
    return lhs + rhs


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)  # so that each is traced once
def _gradients(
    matmul: Matmul,
    avals: Sequence[tuple[int, ShapedArray]],
    cotangent: Array,
    copies: Sequence[Scaled],
) -> list[Array]:
    """The gradients of an fp8 matmul. `avals` has the side and type of each gradient wanted."""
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
            # The gradient sums over tokens or experts that have different scales, so the cotangent
            # is quantised again to put all terms on one scale. An all-zero term must not set that
            # scale.
            is_zero = (shared.exponent == ZERO_EXPONENT) | (other == ZERO_EXPONENT)
            each = jnp.where(is_zero, 4 * ZERO_EXPONENT, exponent)
            exponent = each.max(summed, keepdims=True, initial=2 * ZERO_EXPONENT)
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

    # Triton accumulates fp8 operands in fewer bits, whatever precision is requested, so it gets the
    # same values in bf16. If XLA chooses cuBLASLt instead, it removes these casts.
    def wide(*values: Array) -> Array:
        return direct(*(x.astype(BFLOAT16) for x in values))

    return lax.platform_dependent(*values, cuda=wide, default=direct)


class _Places:
    """Moves arrays of exponents between the axes of a dot's operands and those of its result."""

    def __init__(self, dimensions: lax.DotDimensionNumbers, ranks: Sequence[int]) -> None:
        (self._summed, self._batch), self.of = dimensions, result_axes(dimensions, *ranks)

    def free(self, side: int) -> tuple[int, ...]:
        """The axes of the result that come from one operand alone."""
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


def _sharded_like(exponent: Array, scaled: ShapedArray) -> Array:
    """Shards exponents like the array that they scale, whose sharding may not be its operands'."""
    pairs = zip(scaled.sharding.spec, exponent.shape, strict=True)
    spec = jax.P(*(None if size == 1 else axis for axis, size in pairs))
    if tuple(spec) == tuple(jax.typeof(exponent).sharding.spec):
        return exponent
    return jax.reshard(exponent, scaled.sharding.update(spec=spec))


def _copies(operands: Sequence[Array]) -> tuple[Scaled, Scaled]:
    """The two quantised operands, from the last four operands of either primitive."""
    return Scaled(*operands[-4::2]), Scaled(*operands[-3::2])


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, matmul: Matmul, sides: Sides
) -> tuple[Array, Tangent]:
    exponents = list(map(_last_derivative_p.bind, primals[4:], primals[:2]))
    copies = *primals[2:4], *exponents
    # The product uses JAX's own primitive, so that checkpoint policies recognise it.
    out = functools.reduce(_last_derivative_p.bind, primals[:2], matmul(*copies[:2]))
    if not (active := tuple(n for n in sides if not isinstance(tangents[n], ad.Zero))):
        return out, define.no_tangent(out)
    changes = [tangents[n] for n in active]
    return out, _tangent_p.bind(*changes, *copies, matmul=matmul, sides=active)


def _tangent(_platform: str, *operands: Array, matmul: Matmul, sides: Sides) -> Array:
    """The lowering for forward mode. It runs in bf16, which keeps it linear."""
    known = [dequantize(*each, BFLOAT16) for each in _copies(operands)]
    terms = [
        matmul(*known[:side], to(tangent, BFLOAT16), *known[side + 1 :])
        for side, tangent in zip(sides, operands, strict=False)
    ]
    return functools.reduce(operator.add, terms)


def _transpose(cotangent: Tangent, *args: Any, matmul: Matmul, sides: Sides) -> list[Array | None]:
    """The gradients of both operands at once, since they share the quantised cotangent."""
    if any(map(ad.is_undefined_primal, args[-4:])):
        _refuse_transpose()
    if isinstance(cotangent, ad.Zero):
        return [None] * len(args)
    avals = tuple((sides[n], x.aval) for n, x in enumerate(args) if ad.is_undefined_primal(x))
    gradients = iter(_gradients(matmul, avals, stored := pinned(cotangent), _copies(args)))
    return [
        _last_derivative_p.bind(next(gradients), stored) if ad.is_undefined_primal(x) else None
        for x in args
    ]


def _batch(
    op: Primitive, axis: AxisData, args: Sequence[Array], dims: Dims, matmul: Matmul, sides: Sides
) -> tuple[Array, int]:
    """The batching rule. If an operand is mapped, so are its quantised values and exponents."""
    owners = (*sides, 0, 1, 0, 1)
    mapped = {side for side, dim in zip(owners, dims, strict=True) if dim is not None}
    args = [
        jax_internals.batched_in_front(axis, arg, dim) if side in mapped else arg
        for side, arg, dim in zip(owners, args, dims, strict=True)
    ]
    (summed, batch), lhs = dict(matmul.params)["dimension_numbers"], args[-4]
    # The axis goes where JAX's own rule puts it, so that the trace below is a single equation.
    place = 0 if len(mapped) == 2 else len(batch[0]) if 0 in mapped else lhs.ndim - len(summed[0])
    in_axes = tuple(0 if side in mapped else None for side in (0, 1))
    (eqn,) = jax.make_jaxpr(jax.vmap(matmul, in_axes, place))(*args[-4:-2]).eqns
    return op.bind(*args, matmul=matmul.with_params(**eqn.params), sides=sides), place


def _abstract_eval(*avals: ShapedArray, matmul: Matmul, sides: Sides) -> ShapedArray:
    return matmul.op.abstract_eval(*avals[-4:-2], **dict(matmul.params))[0]


quantized_matmul_p = define.define(
    "quantized_matmul", lambda _, *args, matmul, sides: matmul(*args[2:4]), _abstract_eval
)
_tangent_p = define.define("quantized_tangent", _tangent, _abstract_eval)
ad.primitive_jvps[quantized_matmul_p] = _jvp
ad.primitive_transposes[quantized_matmul_p] = _refuse_transpose
ad.primitive_jvps[_tangent_p] = _refuse
ad.primitive_transposes[_tangent_p] = _transpose
for _each in (quantized_matmul_p, _tangent_p):
    define.batch_with(_each, functools.partial(_batch, _each))


rescale_p = define.define(
    "rescale", lambda _, x, exponent, dtype: to(rescaled(to(x, FLOAT32), exponent), dtype)
)
ad.defjvp(rescale_p, lambda tangent, *_, dtype: to(tangent, dtype), None)
ad.primitive_transposes[rescale_p] = _refuse_transpose
define.batch_in_front(rescale_p)

# `last_derivative(x, source)` returns `x`, which comes from quantising `source`, and raises if it
# is differentiated. Quantised values carry no tangent, so a second derivative would otherwise
# silently lack a term.
_last_derivative_p = define.define("last_derivative", lambda _, x, __: x)
ad.primitive_jvps[_last_derivative_p] = _refuse
ad.primitive_transposes[_last_derivative_p] = _refuse_transpose
define.batch_with(
    _last_derivative_p, lambda _, args, dims: (_last_derivative_p.bind(*args), dims[0])
)
