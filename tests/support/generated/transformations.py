"""What a user may put around a policy. Each keeps the arguments, `(weights, inputs)`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.oracle.comparison import on_grid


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


def _grad(fn):
    def both(*args):
        value, pull_back = jax.vjp(fn, *args)
        return {"value": value, "gradient": pull_back(_directions(value))}

    return both


def _jvp(fn):
    def both(*args):
        # Small, as the weights are.
        tangents = jax.tree.map(lambda x: jnp.asarray(x / 4, x.dtype), _directions(args))
        return dict(zip(("value", "tangent"), jax.jvp(fn, args, tangents), strict=True))

    return both


DERIVATIVES = {"grad": _grad, "jvp": _jvp}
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
