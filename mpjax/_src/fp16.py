"""Keeping fp16 gradients from underflowing, by scaling cotangents by powers of two.

Under plain `jax.grad`, each fp16 matmul scales its own cotangent, with the helpers in the first
half of this file. One scale for the whole backward pass is faster, and it also protects the fp16
values that a model makes itself. The second half of the file decides when `mpjax.grad` or
`gradients=scaled` may use such a scale. It reads the tangent equations of the forward pass that has
just been traced, which show everything that the backward pass will do.

A cotangent has one scale, so its elements that are 1e8 times below its largest lose digits. On a
GPU a convolution's weight gradient is an fp16 sum over all pixels, so its cotangent loses digits
once the pixels of a batch, times the largest input, pass 1e9.

The optimizer wrapper that owns and adapts the scale of `mpjax.grad` is in `optim/`.
"""

import enum
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import ad, batching

from mpjax._src.compat import jax_internals
from mpjax._src.ir import calls, equations, linearity
from mpjax._src.ir.define import computed_as, define, to, with_tangent_p
from mpjax._src.ir.regions import Region
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import FLOAT16, FLOAT32, is_inexact, upcast

EXPONENT_BIAS, MANTISSA_BITS = 127, 23  # of fp32

_LARGEST_EXPONENT = 15  # fp16 ends just below 2**16


def power_of_two(exponent: Array) -> Array:
    """`2**exponent` in fp32. Unlike `exp2` it is exact. Beyond fp32's range it is zero or inf."""
    biased = lax.clamp(jnp.int32(0), exponent + EXPONENT_BIAS, jnp.int32(2 * EXPONENT_BIAS + 1))
    return lax.bitcast_convert_type(biased << MANTISSA_BITS, FLOAT32)


def exponent_of(size: Array) -> Array:
    """The exponent of an fp32 magnitude, as `jnp.frexp` gives, but without losing its mesh."""
    biased = lax.bitcast_convert_type(size, jnp.int32) >> MANTISSA_BITS
    return jnp.where((size > 0) & jnp.isfinite(size), biased - EXPONENT_BIAS + 1, 0)


class Scaler(enum.Enum):
    """Who scales the cotangents of the backward pass that is being traced."""

    NONE = enum.auto()  # plain `jax.grad`, or no backward pass: each matmul scales for itself
    MATMULS = enum.auto()  # like `NONE`, but without the warning about unscaled values
    LOSS = enum.auto()  # `mpjax.grad` has scaled the loss, so matmuls add no scale


scaler = TraceContext(Scaler.NONE)


class LossScale(enum.Enum):
    """Whether a loss scale makes a derivative's operand fit fp16. Only `APPLIED` is truthy.

    A loss scale controls the magnitude of the loss's first derivative only, and of no other.
    """

    ABSENT = enum.auto()
    # For a tangent: it becomes `APPLIED` if it is transposed under a loss scale.
    POSSIBLE = enum.auto()
    APPLIED = enum.auto()

    def __bool__(self) -> bool:
        return self is LossScale.APPLIED

    @classmethod
    def for_tangent(cls) -> "LossScale":
        return cls.POSSIBLE if scaler.value is Scaler.NONE else cls.ABSENT

    def for_cotangent(self) -> "LossScale":
        is_applied = self is LossScale.POSSIBLE and scaler.value is Scaler.LOSS
        return LossScale.APPLIED if is_applied else LossScale.ABSENT


def magnitudes(value: Array) -> Array:
    """Absolute values, with zero for a NaN or inf, so that those do not affect the scale."""
    return jnp.where(jnp.isfinite(value), abs(value), 0)


def largest(value: Array, first: Sequence[int] = (-1,)) -> Array:
    """The largest magnitude in an array, in fp32.

    It reduces along the `first` axes first, and ignores each maximum that is not finite. XLA fuses
    that reduction into the kernel that computes the array, which it would not do for a reduction of
    the whole array.
    """
    sizes = abs(jax_internals.fully_reduced(value)).max(first if value.ndim > 1 else (), initial=0)
    return to(magnitudes(sizes).max(initial=0), FLOAT32)


def exponent_for(size: Array) -> Array:
    """The largest `e` for which `size * 2**e` is below 2**15, and so safely fits fp16.

    `e` is limited so that fp32 can hold both `2**e` and `2**-e`.
    """
    size = jnp.minimum(size, jnp.finfo(FLOAT32).max)
    return jnp.minimum(_LARGEST_EXPONENT - exponent_of(size), 126)


def in_each_lane(
    fn: Callable[..., Sequence[Array]], args: Sequence[Array], place: int, dim: int
) -> list[Array]:
    """Calls `fn(*args)` in a batching rule, with a separate scale for each lane.

    A lane is one index along the `vmap`'s axis. `fn` must be linear in the cotangent `args[place]`,
    whose mapped axis is `dim`. The results must have their mapped axis first.
    """

    def evened_out(*args: Array) -> list[Array]:
        exponents = jax.vmap(lambda x: exponent_for(largest(x)), dim)(args[place])
        cotangent = jax.vmap(times, (dim, 0), dim)(args[place], exponents)
        results = fn(*args[:place], cotangent, *args[place + 1 :])
        return [jax.vmap(times)(x, -exponents) for x in results]

    return computed_as(evened_out, fn(*args), *args)


def times(value: Array, exponent: Array) -> Array:
    """`value * 2**exponent`, in the dtype of `value`."""
    wide = upcast(value)
    factor = jax_internals.reduced_for(to(power_of_two(exponent), wide.dtype), wide)
    return to(wide * factor, value.dtype)


Flat: TypeAlias = Callable[..., list[Array]]

# Under `gradients=scaled`, the cotangents of a call's results stay this far below fp16's limit.
_HEADROOM = 2.0**11
# The headroom for the sum of those cotangents' magnitudes, since a weight's gradient is such a sum.
_HEADROOM_OF_SUM = 2.0**4
_NOT_LINEAR = (
    "mpjax cannot scale the gradients of this model's own float16 values, because {}. Small "
    "gradients may underflow. Let the model compute in float32, and leave float16 to the policy."
)
_TOO_LATE = (
    "gradients=scaled cannot protect this model's own float16 values, because {}. Small gradients "
    "may underflow. Take the gradient with mpjax.grad, or {}."
)
_HALF_RESULT = "the call's result is float16 too", "add output=float32 to the policy"
_SCALAR_RESULT = "the call computes the loss itself", "put the policy on the model alone"

_UNSCALED = (
    "This model has float16 values of its own, such as parameters, casts or outputs, and mpjax "
    "cannot scale their gradients under this grad. Small gradients may underflow. Take the "
    "gradient with mpjax.grad. Or add gradients=scaled to the policy, or gradients=off if your "
    "trainer scales its loss."
)


def may_scale_loss(*, even_without_float16: bool = False) -> bool:
    """Whether the coming backward pass holds fp16 values, and is linear in its cotangent.

    Call it at the end of a function that is being differentiated in reverse mode.
    """
    eqns = list(calls.at_any_depth(jax_internals.tangent_equations()))
    with scaler(Scaler.LOSS):
        rules = {x: linearity.backward_rule(x) for x in eqns if x.primitive.name == "custom_lin"}
    bodies = (jax_internals.body_of(x) for x in rules.values() if not isinstance(x, str))
    steps = [*eqns, *calls.at_any_depth(eqn for body in bodies for eqn in body.eqns)]
    # The model's own fp16 values would underflow without a loss scale. So if it has any, kernels
    # that cannot be inspected are assumed to be linear.
    has_own = any(map(_has_own_float16, steps))
    if not (has_own or even_without_float16 or any(map(_holds_float16, steps))):
        return False
    reasons = (linearity.obstacle(x, rules.get(x), trusts_kernels=has_own) for x in eqns)
    if (reason := next(filter(None, reasons), None)) and has_own:
        jax_internals.warn(_NOT_LINEAR.format(reason))
    return reason is None


def protected(fn: Flat, inputs: Sequence[Any], model: Jaxpr, region: Region) -> list[Array]:
    """Returns `fn(*inputs)`, and guards the gradients of fp16 values that the model makes itself.

    Under `gradients=scaled`, the call's backward pass is scaled as a whole. Otherwise the backward
    pass warns if nothing scales it.

    Args:
      fn: runs the converted model.
      inputs: the values of the constants of `model`.
      model: the jaxpr as it was traced, before any pass.
      region: the region that `model` was traced in.
    """
    inner = calls.all_regions(region, model.eqns)
    policies = {each.policy for each in inner if each.compute == FLOAT16}
    if all(policy.unscaled_gradients for policy in policies):
        return fn(*inputs)
    exposed = _reaching_float16(model.eqns)
    marked = [var in exposed and equations.is_inexact(var) for var in model.constvars]
    if not any(marked):
        return fn(*inputs)

    def warning(*arrays: Array) -> list[Array]:
        return fn(*(unscaled_p.bind(x) if m else x for x, m in zip(arrays, marked, strict=True)))

    is_asked = any(policy.scaled_gradients for policy in policies)
    if is_asked and all(map(equations.is_array, model.constvars)):
        return _with_one_scale(warning, inputs)
    return warning(*inputs)


def _with_one_scale(fn: Flat, inputs: Sequence[Array]) -> list[Array]:
    """Returns `fn(*inputs)`, with a backward pass that is scaled as a whole.

    All devices and `vmap` lanes along named axes share the scale, since a collective may combine
    their cotangents. The scale depends on the results' cotangents alone, so it leaves them room to
    grow about 4,000 times on their way down, and to shrink about a million times. If a custom rule
    is not linear, nothing is scaled, but a `vmap` around the call still applies the rule of a
    shared weight to each lane's cotangent, and not to their sum.
    """

    def twice(results: list[Array], inputs: Iterable[Array]) -> list[Array]:
        """Returns two copies of the results. Cotangents flow back through the first copies.

        `vmap` batches the first copies if it batches any input. Otherwise the cotangent of an
        unbatched result would be counted once for each lane.
        """
        return [*computed_as(lambda *x: x[: len(results)], results, *results, *inputs), *results]

    def forward(*primals: Any) -> tuple[list[Array], Any]:
        may_scale = []

        def in_active(active: dict[int, Array]) -> list[Array]:
            results = fn(*(active.get(n, x.value) for n, x in enumerate(primals)))
            may_scale.append(may_scale_loss())
            return results

        active = {n: x.value for n, x in enumerate(primals) if x.perturbed and is_inexact(x.value)}
        results, pullback = jax.vjp(in_active, active)
        rule = functools.partial(_pulled_back, len(primals), may_scale[0])
        return twice(results, (x.value for x in primals)), jax.tree_util.Partial(rule, pullback)

    scaled = jax.custom_vjp(lambda *inputs: twice(fn(*inputs), inputs))
    later = jax_internals.with_these_axes
    backward = later(lambda rule, cotangents: rule(cotangents[: len(cotangents) // 2]))
    scaled.defvjp(later(forward), backward, symbolic_zeros=True)
    both = scaled(*inputs)
    pairs = zip(both[len(both) // 2 :], both, strict=False)
    return [with_tangent_p.bind(x, y if is_inexact(y) else 0.0) for x, y in pairs]


def _pulled_back(
    count: int, may_scale: bool, pullback: Any, cotangents: list[Any]
) -> tuple[Array | None, ...]:
    """The backward rule of `_with_one_scale`: scales, calls the pullback, and unscales."""
    zeros = {n: ad.Zero(x.aval) for n, x in enumerate(cotangents) if isinstance(x, SymbolicZero)}
    given = {n: x for n, x in enumerate(cotangents) if n not in zeros and is_inexact(x)}
    exponent = None
    if may_scale and given and scaler.value is not Scaler.LOSS:
        if any(x.dtype == FLOAT16 for x in given.values()):
            jax_internals.warn(_TOO_LATE.format(*_HALF_RESULT))
        elif not any(x.ndim for x in given.values()):
            jax_internals.warn(_TOO_LATE.format(*_SCALAR_RESULT))
        sizes = [_HEADROOM * largest(x) for x in given.values() if x.ndim]
        total = sum(
            _HEADROOM_OF_SUM * magnitudes(upcast(x)).sum().astype(FLOAT32) for x in given.values()
        )
        size = lax.stop_gradient(functools.reduce(jnp.maximum, sizes, total))
        exponent = exponent_for(lax.pmax(size, jax_internals.axis_names()))
        given = {n: times(x, exponent) for n, x in given.items()}
    whole = dict(enumerate(cotangents)) | zeros | given
    with scaler(Scaler.MATMULS if scaler.value is Scaler.NONE else scaler.value):
        (gradients,) = pullback(list(map(ad.instantiate_zeros, whole.values())))
    if exponent is not None:
        gradients = {n: times(x, -exponent) for n, x in gradients.items()}
    return tuple(map(gradients.get, range(count)))


def _reaching_float16(eqns: Sequence[JaxprEqn]) -> set[Var]:
    """The variables from which an fp16 value is computed, and those that are fp16."""

    def takes(eqn: JaxprEqn, read: list[Var]) -> bool:
        reaches = bool(read) or any(map(_holds_float16, calls.at_any_depth([eqn])))
        return reaches and eqn.primitive.name != "stop_gradient"

    return equations.read_by(equations.upstream(eqns, (), takes))


def _holds_float16(eqn: JaxprEqn) -> bool:
    """Whether an equation reads or computes an fp16 value, made by mpjax or by the model."""
    return FLOAT16 in map(equations.dtype, (*eqn.invars, *eqn.outvars)) or _has_own_float16(eqn)


def _has_own_float16(eqn: JaxprEqn) -> bool:
    """Whether an equation makes plain fp16, whose cotangent is fp16 too."""
    if eqn.primitive.name == "call_exported":
        return re.search(r"[<x]f16>", eqn.params["exported"].mlir_module()) is not None
    return any(getattr(var.aval, "dtype", None) == FLOAT16 for var in eqn.outvars)


def _warn_unless_scaled(cotangent: Array, _: object) -> list[Array]:
    if scaler.value is Scaler.NONE:
        jax_internals.warn(_UNSCALED)
    return [cotangent]


# An identity whose transpose warns if the backward pass is not scaled. It marks the inputs from
# which the model computes fp16 values of its own.
unscaled_p = define("unscaled", lambda _, x: x)
ad.deflinear2(unscaled_p, _warn_unless_scaled)
batching.defvectorized(unscaled_p)
