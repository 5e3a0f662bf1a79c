"""Who scales the cotangents of the backward pass at hand, and a warning for when nobody does."""

import enum

from jax import Array
from jax.interpreters import ad, batching

from mpjax._compat import jax_internals
from mpjax._context import TraceContext
from mpjax._engine.primitives.define import define

_UNSCALED = (
    "This model has float16 values of its own, such as parameters, casts or outputs, and mpjax "
    "cannot scale their cotangents under this grad. Small gradients may underflow. Take the "
    "gradient with mpjax.grad. Or add gradients=scaled to the policy, or gradients=off if your "
    "trainer scales its loss."
)


class Scaler(enum.Enum):
    """Who sees to the backward pass that is being traced."""

    NONE = enum.auto()  # plain `jax.grad`, or no backward pass: each matmul scales for itself
    MATMULS = enum.auto()  # they still do, but the model's own fp16 values have been seen to
    LOSS = enum.auto()  # `mpjax.grad` has scaled the loss, so no matmul need


scaler = TraceContext(Scaler.NONE)


def _warn_unless_scaled(cotangent: Array, _: object) -> list[Array]:
    if scaler.value is Scaler.NONE:
        jax_internals.warn(_UNSCALED)
    return [cotangent]


# An identity on an input from which the model computes fp16 values of its own.
unscaled_p = define("unscaled", lambda _, x: x, lambda x: x)
ad.deflinear2(unscaled_p, _warn_unless_scaled)
batching.defvectorized(unscaled_p)
