"""Features of JAX that may stand at any joint of a pattern, or around a whole step.

Each keeps a value about as it is. The rules are no true derivatives, so one that is skipped shows,
and `soft_clip` is not linear, so it shows when two of its runs are merged.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback


def _ignore(*_):
    """The oracle counts the calls."""


def _with_pullback(pullback):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, cotangent: (pullback(x, cotangent),))
    return lambda _, x: identity(x)


def _with_tangent(tangent):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (identity(*primals), tangent(*primals, *tangents)))
    return lambda _, x: identity(x)


def _surrogate(x, change):
    return change * (1 + jnp.tanh(x) / 2)


def _effect(_, x):
    jax.debug.callback(_ignore, x)
    return x


def _branch(draw, x):
    return lax.cond(draw.data[0, 0, 0] > 0, lambda x: x, lambda x: 0.875 * x, x)


def _second_reader(draw, x):
    draw.readings.append(jnp.tanh(x.astype(jnp.float32)).mean() / 16)
    return x


INGREDIENTS = {
    "soft_clip": _with_pullback(lambda _, cotangent: jnp.tanh(cotangent)),
    "custom_vjp": _with_pullback(_surrogate),
    "custom_jvp": _with_tangent(_surrogate),
    "effect": _effect,
    "effect_in_vjp": _with_pullback(lambda _, cotangent: _effect(None, cotangent)),
    "effect_in_jvp": _with_tangent(lambda x, t: io_callback(_ignore, None, x) or t),
    "branch": _branch,
    "second_reader": _second_reader,
    "stop_gradient": lambda _, x: (x + lax.stop_gradient(x)) / 2,
    "name": lambda _, x: checkpoint_name(x, "joint"),
    "barrier": lambda _, x: lax.optimization_barrier(x),
}


def with_custom_jvp(step):
    wrapped = jax.custom_jvp(step)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(step, primals, tangents))
    return wrapped


def with_custom_vjp(step):
    wrapped = jax.custom_vjp(step)
    wrapped.defvjp(lambda *args: (step(*args), args), lambda args, g: jax.vjp(step, *args)[1](g))
    return wrapped


def _either(step):
    return lambda w, data, x, y: lax.cond(
        data[0, 0, 1] > -1, step, lambda *args: args[-1], w, data, x, y
    )


def _repeated(step):
    return lambda w, data, x, y: lax.scan(lambda x, _: (step(w, data, x, y), None), x, length=2)[0]


# Each takes a function of (weights, data, x, y).
WRAPPERS = {
    "": lambda step: step,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "remat-dots": lambda step: jax.checkpoint(step, policy=jax.checkpoint_policies.dots_saveable),
    "cond": _either,
    "repeat": _repeated,
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
}
