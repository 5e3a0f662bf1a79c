"""What a user may put around a policy. Each keeps the arguments, `(weights, inputs)`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import mpjax
from support.oracle.comparison import on_grid

SCALED_SIZE = 16.0  # of a cotangent times the loss scale. fp16 holds all that follows from it


def _directions(tree):
    return jax.tree.map(lambda x: on_grid(7, x.shape, 1 / 4, 4).astype(x.dtype), tree)


def _pairs(inputs, axis=0):
    return jax.tree.map(lambda x: jnp.stack([x, -x], axis), inputs)


def _vmap(of_weights, axis):
    def transform(fn):
        def mapped(weights, inputs):
            weights = jax.tree.map(lambda w: jnp.stack([w, w]), weights) if of_weights else weights
            inputs = inputs if axis is None else _pairs(inputs, axis)
            return jax.vmap(fn, (0 if of_weights else None, axis))(weights, inputs)

        return mapped

    return transform


def _scan(fn):
    return lambda weights, inputs: lax.map(lambda each: fn(weights, each), _pairs(inputs))


def _shard_map(fn):
    """On one device, where the types still say which values vary."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("examples",))
    split = jax.P("examples")
    return jax.shard_map(fn, mesh=mesh, in_specs=(jax.P(), split), out_specs=split)


def times(tree, factor):
    return tree if factor == 1 else jax.tree.map(lambda x: x * factor, tree)


def grad(fn, outside=1.0, inside=1.0):
    """Its cotangents have the size `outside`, and `fn` has multiplied its results by `inside`.

    Both are powers of two and are divided out again, so that all leaves are judged at one size.
    """

    def both(*args):
        value, pull_back = jax.vjp(fn, *args)
        gradient = pull_back(times(_directions(value), outside))
        return {
            "value": times(value, 1 / inside),
            "gradient": times(gradient, 1 / (outside * inside)),
        }

    return both


def scaled_grad(fn, outside=1.0, inside=1.0, *, is_converted):
    """As `grad`, by `mpjax.grad`. That gives half arguments fp32 gradients."""

    def loss(*args):
        value = fn(*args)
        terms = jax.tree.map(lambda x, d: jnp.sum(x * d.astype("f4")), value, _directions(value))
        return sum(jax.tree.leaves(terms)) * outside, value

    def both(*args):
        if is_converted:
            scale = SCALED_SIZE / (outside * inside)
            state = mpjax.with_loss_scaling(optax.sgd(0.1), initial_scale=scale).init(jnp.ones(1))
            gradient, value = mpjax.grad(loss, state, argnums=(0, 1), has_aux=True)(*args)
        else:
            wide = jax.tree.map(lambda x: x.astype(jnp.float32), args)
            gradient, value = jax.grad(loss, (0, 1), has_aux=True)(*wide)
        if "gradient" in value:  # it is half if `params=keep` has made the loss see half weights
            value = optax.tree.cast(value, jnp.float32)
        return {
            "value": times(value, 1 / inside),
            "gradient": times(gradient, 1 / (outside * inside)),
        }

    return both


def _jvp(fn):
    def both(*args):
        # Small, as the weights are.
        tangents = jax.tree.map(lambda x: jnp.asarray(x / 4, x.dtype), _directions(args))
        return dict(zip(("value", "tangent"), jax.jvp(fn, args, tangents), strict=True))

    return both


DERIVATIVES = {"grad": grad, "mpjax.grad": scaled_grad, "jvp": _jvp}
OTHERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "vmap": _vmap(False, 0),
    "vmap-of-axis-2": _vmap(False, 2),
    "vmap-of-weights": _vmap(True, None),
    "vmap-of-both": _vmap(True, 0),
    "scan": _scan,
    "shard_map": _shard_map,
}
TRANSFORMATIONS = DERIVATIVES | OTHERS
