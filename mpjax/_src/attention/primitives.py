"""Attention as three primitives, so that a kernel with only a VJP supports every transformation.

    attention          query key value *mask                              -> result logsumexp
    attention_jvp      the same, result logsumexp, and their tangents     -> the result's tangent
    attention_vjp      the same, result logsumexp, the result's cotangent -> their cotangents

`attention_jvp` is the transpose of `attention_vjp`. Reverse mode runs only `attention` and
`attention_vjp`, which are kernels. Forward mode and higher derivatives run the unfused form. All
three primitives can also be transposed in `value`, in which they are linear. `signature` has the
shapes.

A kernel's backward pass reads its rounded result. So where all the keys and values of a row are
nearly alike, the query's small gradient is less accurate than without fusing.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from mpjax._src import fp16
from mpjax._src.attention import kernels, unfused
from mpjax._src.attention.kernels import Kernel
from mpjax._src.attention.partitioning import KEY, MASK, QUERY, RESULT, ROWS, VALUE, partitioned
from mpjax._src.attention.signature import Attention, KernelMask
from mpjax._src.compat import jax_internals, jax_rules
from mpjax._src.compat.jax_dtypes import STORED_FLOAT16, is_stored, plain
from mpjax._src.compat.jax_internals import AxisData
from mpjax._src.compat.jax_rules import Devices
from mpjax._src.fp16 import LossScale, exponent_for, largest, magnitudes, times
from mpjax._src.ir import define
from mpjax._src.ir.define import Dims, Linear, Tangent, to
from mpjax._src.util.devices import Device, default_device
from mpjax._src.util.dtypes import FLOAT16, FLOAT32
from mpjax._src.util.trees import partial_at

Gradients: TypeAlias = list[Array | None]
Unfused: TypeAlias = Callable[..., list[Array]]

_INPUTS = [QUERY, KEY, VALUE, *[MASK] * len(KernelMask._fields)]
_VALUE = 2  # the index of `value` among the inputs


def fused_attention(
    attention: Attention, query: Array, key: Array, value: Array, mask: KernelMask
) -> Array:
    """Attention on half arrays, in the layouts that `signature.py` describes."""
    given = {name: array for name, array in mask._asdict().items() if array is not None}
    operands = jax_internals.varying_alike(query, key, value, *given.values())
    attention = dataclasses.replace(attention, given=tuple(given))
    return attention_p.bind(*operands, attention=attention, training=False)[0]


def _kernel_for(
    platform: str | None, devices: Devices, attention: Attention, inputs: Sequence[Array]
) -> Kernel | None:
    """The kernel to lower to, or `None` for the unfused form.

    The pass has already checked the device, but a program may be lowered for a different one.
    """
    if platform is None or (devices.size > 1 and devices.mesh is None):
        return None
    # JAX does not guarantee that an exported cuDNN custom call stays compatible.
    if platform == "cuda" and devices.is_export:
        return None
    known = (x for x in (attention.device, default_device()) if x and x.platform == platform)
    device = next(known, Device(platform))
    is_refused = kernels.obstacle(device, attention, attention.inputs(inputs))
    return None if is_refused else kernels.KERNELS[platform]


@contextlib.contextmanager
def _without_settings() -> Iterator[None]:
    """Switches off the settings of JAX that the kernels cannot take."""
    with jax.default_matmul_precision(None), jax.enable_x64(False):
        yield


@_without_settings()
def _forward(
    platform: str | None, devices: Devices, *operands: Array, attention: Attention, training: bool
) -> list[Array]:
    """The lowering of `attention`."""
    if is_stored(operands[0].dtype):
        halves = map(plain, operands)
        result, logsumexp = _forward(
            platform, devices, *halves, attention=attention, training=training
        )
        return [to(result, operands[0].dtype), logsumexp]
    if (kernel := _kernel_for(platform, devices, attention, operands)) is None:
        return unfused.forward(attention, attention.inputs(operands))

    @_without_settings()  # XLA may call it only later
    def run(*inputs: Array) -> list[Array]:
        return kernels.run_forward(kernel, attention, attention.inputs(inputs), training)

    kinds = _INPUTS[: len(operands)], [RESULT, ROWS]
    return partitioned(run, devices, operands, kinds, may_ask=platform != "tpu")


@_without_settings()
def _backward(
    platform: str | None, devices: Devices, *operands: Array, attention: Attention, bias_grad: bool
) -> list[Array]:
    """Lowers `attention_vjp`. In fp16 it scales the cotangent, unless the loss is scaled."""
    if is_stored(operands[0].dtype):
        *halves, cotangent = map(plain, operands)
        if halves[0].dtype == FLOAT16 and not attention.loss_scale:
            size = _largest_in_kernel(attention, bias_grad, cotangent, *halves[:3])
            exponent = exponent_for(size)
        else:
            exponent = jnp.int32(0)
        halves.append(to(times(cotangent, exponent), halves[0].dtype))
        gradients = _backward(platform, devices, *halves, attention=attention, bias_grad=bias_grad)
        return [times(to(gradient, FLOAT32), -exponent) for gradient in gradients]
    inputs, outputs = operands[:-3], operands[-3:]
    if (kernel := _kernel_for(platform, devices, attention, inputs)) is None:
        return unfused.backward(attention, attention.inputs(inputs), bias_grad, *outputs)

    @_without_settings()  # XLA may call it only later
    def run(*arrays: Array) -> list[Array]:
        own = attention.inputs(arrays[:-3])
        return kernels.run_backward(kernel, attention, own, bias_grad, *arrays[-3:])

    kinds = [*_INPUTS[: len(inputs)], RESULT, ROWS, RESULT], _INPUTS[: 3 + bias_grad]
    return partitioned(run, devices, operands, kinds, may_ask=platform != "tpu")


def _largest_in_kernel(
    attention: Attention, bias_grad: bool, cotangent: Array, query: Array, key: Array, value: Array
) -> Array:
    """A bound on the gradients and on the scores' cotangent, all of which a kernel rounds to fp16.

    The bound is reached if all queries attend to two keys, and have the same cotangent.
    """

    def length(x: Array) -> Array:
        return jnp.linalg.norm(to(x, FLOAT32), axis=-1)

    # Without this scale, the squares may leave the range of fp32.
    unit = exponent_for(largest(cotangent))
    lengths = length(times(cotangent, unit))
    total = largest(magnitudes(lengths).sum(None if bias_grad else (-3, -1)))
    operand = abs(attention.scale) * jnp.maximum(largest(query), largest(key))
    return times(
        total * jnp.maximum(largest(length(value)) * jnp.maximum(operand, 1) / 2, 1), -unit
    )


def _result_of(attention: Attention, inputs: Sequence[Array], count: int) -> Callable[..., Array]:
    """The unfused result, as a function of the first `count` inputs."""
    rest = inputs[count:]
    return lambda *varied: unfused.forward(attention, attention.inputs((*varied, *rest)))[0]


def _unfused_jvp(*operands: Array, attention: Attention, bias_grad: bool) -> list[Array]:
    count = 3 + bias_grad
    inputs, tangents = operands[: -count - 2], operands[-count:]
    return [jax.jvp(_result_of(attention, inputs, count), inputs[:count], tangents)[1]]


def _unfused_vjp(*operands: Array, attention: Attention, bias_grad: bool) -> list[Array]:
    count, inputs = 3 + bias_grad, operands[:-3]
    return list(jax.vjp(_result_of(attention, inputs, count), *inputs[:count])[1](operands[-1]))


def _forward_types(*inputs: ShapedArray, **_: object) -> list[ShapedArray]:
    """The types of the result and of the logsumexp."""
    query, spec = inputs[0], list(inputs[0].sharding.spec)
    rows = *range(query.ndim - 4), -3, -2, -4
    sharding = query.sharding.update(spec=jax.P(*(spec[n] for n in rows)))
    return [
        query.update(shape=(*query.shape[:-1], inputs[_VALUE].shape[-1])),
        query.update(shape=tuple(query.shape[n] for n in rows), sharding=sharding, dtype=FLOAT32),
    ]


def _forward_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, attention: Attention, training: bool
) -> tuple[list[Array], list[Tangent]]:
    result, logsumexp = attention_p.bind(*primals, attention=attention, training=True)
    bias_grad = 3 in define.nonzero(tangents)
    varied = map(ad.instantiate_zeros, tangents[: 3 + bias_grad])
    operands = *primals, result, logsumexp, *varied
    attention = dataclasses.replace(attention, loss_scale=LossScale.for_tangent())
    (tangent,) = _jvp_p.bind(*operands, attention=attention, bias_grad=bias_grad)
    # The logsumexp needs no tangent: the other two primitives read it only in their kernels, which
    # are never differentiated.
    return [result, logsumexp], [tangent, define.no_tangent(logsumexp)]


def _jvp_through(
    form: Unfused, primals: Sequence[Array], tangents: Sequence[Tangent], **params: object
) -> tuple[list[Array], list[Array]]:
    """The JVP rule of `attention_jvp` and `attention_vjp`: differentiates the unfused `form`."""
    active = list(define.nonzero(tangents))
    fn = partial_at(functools.partial(form, **params), primals, active)
    return jax.jvp(fn, [primals[n] for n in active], [tangents[n] for n in active])


def _with_zeros(operands: Sequence[Linear], linear: Sequence[int]) -> list[Array]:
    """Replaces the operands to be transposed with zeros. Raises unless `linear` lists them all."""
    if any(ad.is_undefined_primal(x) for n, x in enumerate(operands) if n not in linear):
        raise NotImplementedError(
            "Attention cannot be transposed in its queries, keys or bias: it is not linear in "
            "them. Use jax.vjp."
        )
    known = (ad.Zero(x.aval) if isinstance(x, ad.UndefinedPrimal) else x for x in operands)
    return list(map(ad.instantiate_zeros, known))


def _forward_transpose(
    cotangents: Sequence[Tangent], *operands: Linear, attention: Attention, training: bool
) -> Gradients:
    """Transposes `attention` in `value`, whose gradient does not depend on it, so zeros will do."""
    inputs = _with_zeros(operands, [_VALUE])
    inputs[_VALUE] = to(inputs[_VALUE], inputs[0].dtype)  # stored fp16 has fp32 tangents
    saved = attention_p.bind(*inputs, attention=attention, training=True)
    cotangent = ad.instantiate_zeros(cotangents[0])
    gradients = _vjp_p.bind(*inputs, *saved, cotangent, attention=attention, bias_grad=False)
    return [gradients[n] if n == _VALUE else None for n in range(len(operands))]


def _transposed_in_values(
    unfused_form: Unfused, cotangents: Sequence[Tangent], operands: Sequence[Linear], count: int
) -> Gradients:
    """Transposes a derivative primitive in the values, by way of its unfused form.

    The first `count` operands are the attention's inputs. The next two, the result and the
    logsumexp, are not read by the unfused form.
    """
    tangent = count + 2 + _VALUE
    known = _with_zeros(operands, [_VALUE, count, count + 1, tangent])
    wanted = [n for n, x in enumerate(operands) if ad.is_undefined_primal(x)]
    _, pullback = jax.vjp(partial_at(unfused_form, known, wanted), *(known[n] for n in wanted))
    gradients = dict(zip(wanted, pullback([*map(ad.instantiate_zeros, cotangents)]), strict=True))
    return [None if n in (count, count + 1) else gradients.get(n) for n in range(len(operands))]


def _jvp_transpose(
    cotangents: Sequence[Tangent], *operands: Linear, attention: Attention, bias_grad: bool
) -> Gradients:
    fixed, tangents = operands[: -3 - bias_grad], operands[-3 - bias_grad :]
    if any(map(ad.is_undefined_primal, fixed)):
        form = functools.partial(_unfused_jvp, attention=attention, bias_grad=bias_grad)
        return _transposed_in_values(form, cotangents, operands, len(fixed) - 2)
    cotangent = ad.instantiate_zeros(cotangents[0])
    attention = dataclasses.replace(attention, loss_scale=attention.loss_scale.for_cotangent())
    gradients = _vjp_p.bind(*fixed, cotangent, attention=attention, bias_grad=bias_grad)
    wanted = zip(gradients, tangents, strict=True)
    return [*[None] * len(fixed), *(g if ad.is_undefined_primal(t) else None for g, t in wanted)]


def _vjp_transpose(cotangents: Sequence[Tangent], *operands: Linear, **params: Any) -> Gradients:
    if any(map(ad.is_undefined_primal, operands[:-1])):
        form = functools.partial(_unfused_vjp, **params)
        return _transposed_in_values(form, cotangents, operands, len(operands) - 3)
    (tangent,) = _jvp_p.bind(*operands[:-1], *map(ad.instantiate_zeros, cotangents), **params)
    return [*[None] * (len(operands) - 1), tangent]


def _batch(
    primitive: Primitive, axis: AxisData, args: Sequence[Array], dims: Dims, **params: Any
) -> tuple[list[Array], list[int]]:
    """The batching rule. The mapped axis becomes the first batch dimension."""
    # A trained bias needs a gradient for each example. The rest of a mask can be shared.
    shared = range(3 + params.get("bias_grad", 0), 3 + len(params["attention"].given))
    args = [
        x[None] if n in shared and dim is None else jax_internals.batched_in_front(axis, x, dim)
        for n, (x, dim) in enumerate(zip(args, dims, strict=True))
    ]
    mapped = functools.partial(primitive.bind, **params)
    is_scaled = args[0].dtype is STORED_FLOAT16 and not params["attention"].loss_scale
    if primitive is _vjp_p and is_scaled:
        results = fp16.in_each_lane(mapped, args, len(args) - 1, 0)
    else:
        results = mapped(*args)
    return results, [0] * len(results)


def _jvp_types(*avals: ShapedArray, **_: object) -> list[ShapedArray]:
    return [_forward_types(*avals)[0].to_tangent_aval()]


def _vjp_types(*avals: ShapedArray, bias_grad: bool, **_: object) -> list[ShapedArray]:
    return [aval.to_tangent_aval() for aval in avals[: 3 + bias_grad]]


attention_p = define.declare("attention", _forward_types, multiple_results=True)
_jvp_p = define.declare("attention_jvp", _jvp_types, multiple_results=True)
_vjp_p = define.declare("attention_vjp", _vjp_types, multiple_results=True)
for _each in (attention_p, _jvp_p, _vjp_p):
    define.batch_with(_each, functools.partial(_batch, _each))
for _platform in ("cuda", "tpu", None):
    jax_rules.lower_partitioned(attention_p, functools.partial(_forward, _platform), _platform)
    jax_rules.lower_partitioned(_vjp_p, functools.partial(_backward, _platform), _platform)
mlir.register_lowering(_jvp_p, mlir.lower_fun(_unfused_jvp))
ad.primitive_jvps[attention_p] = _forward_jvp
ad.primitive_jvps[_jvp_p] = functools.partial(_jvp_through, _unfused_jvp)
ad.primitive_jvps[_vjp_p] = functools.partial(_jvp_through, _unfused_vjp)
ad.primitive_transposes[attention_p] = _forward_transpose
ad.primitive_transposes[_jvp_p] = _jvp_transpose
ad.primitive_transposes[_vjp_p] = _vjp_transpose
