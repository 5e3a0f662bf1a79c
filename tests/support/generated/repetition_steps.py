"""Steps in which an activation's cotangent has more like terms than half precision can add.

Each activation is one that could be stored in half: a matmul makes it, and matmuls read it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.generated.steps import add, below_one, project

ROWS, TURNS, READERS, WINDOW = 2048, 200, 48, 512


def _activation(draw, x):
    h = project(draw, x)
    return jnp.tanh(h) if draw.flag("activated") else h


def repeated_rows(draw, x, y):
    """As when the padding edges of a graph all point to one node."""
    tokens = x.reshape(-1, x.shape[-1])
    nodes = _activation(
        draw, jnp.resize(tokens, (ROWS, x.shape[-1])) if draw.flag("many") else tokens
    )
    kind = draw.choice("numpy", "constant", "constant", "run-time", label="indices")
    numpy = np if kind == "numpy" else jnp
    padding = (draw.data[0, 0, 0] > 0).astype(int) if kind == "run-time" else 0
    indices = numpy.where(numpy.arange(ROWS) < len(tokens), numpy.arange(ROWS), padding)
    gathers = {
        "indexed": lambda nodes: nodes[indices],
        "taken": lambda nodes: jnp.take(nodes, indices, axis=0),
        "along-axis": lambda nodes: jnp.take_along_axis(nodes, indices[:, None], 0),
        "sliced": lambda nodes: jax.vmap(lambda n: lax.dynamic_slice_in_dim(nodes, n, 1)[0])(
            indices
        ),
    }
    gather = gathers[draw.choice("indexed", *gathers)]
    edges = draw.closed(lambda nodes: jnp.tanh(project(draw, gather(nodes))).mean(0))
    return add(draw, x, (jax.checkpoint(edges) if draw.flag("remat") else edges)(nodes))


def many_checkpoints(draw, x, y):
    """As when each layer of a decoder reads the encoder's result."""
    h, w = _activation(draw, x), draw.matrix(x.shape[-1]).astype(x.dtype)
    read = jax.checkpoint(lambda h, w: h @ w)
    return sum(read(h, w) for _ in range(READERS)) / READERS


def unchanged_carry(draw, x, y):
    h, w = _activation(draw, x), draw.matrix(x.shape[-1]).astype(x.dtype)
    is_carried = draw.choice("carried", "carried", "closed-over") == "carried"

    def turn(carry, _):
        return carry, (carry if is_carried else h) @ w

    turn = jax.checkpoint(turn) if draw.flag("remat") else turn
    return lax.scan(turn, h if is_carried else None, length=TURNS)[1].mean(0)


def conditioned_loop(draw, x, y):
    """Each turn works on the same context again, which JAX takes out of the loop."""
    context, w = _activation(draw, x), draw.matrix(x.shape[-1]).astype(x.dtype)
    joins = {
        "summed": lambda h: context @ w + h @ w.T,
        "joined": lambda h: jnp.concatenate([context, jnp.tanh(h @ w)], -1) @ jnp.vstack([w, w.T]),
        "stream": lambda h: (s := context + context @ w) / 2 + jnp.tanh(s @ w + h) @ w / 2,
    }
    join = joins[draw.choice(*joins)]
    return lax.map(lambda h: jnp.tanh(join(h)), jnp.broadcast_to(y, (TURNS, *y.shape))).mean(0)


def overlapping_pools(draw, x, y):
    """Every window holds every token, so one token of each channel wins them all."""
    z = below_one(draw, x).reshape(1, -1, x.shape[-1])
    _, tokens, features = z.shape
    winners = np.eye(tokens)[draw.numbers.randint(tokens, size=features)].T
    z = z / 4 + draw.fixed(winners)
    z = jax.nn.relu(z) if draw.flag("relu") else z
    padding = (0, 0), (WINDOW - tokens,) * 2, (0, 0)
    pooled = lax.reduce_window(z, -np.inf, lax.max, (1, WINDOW, 1), (1, 1, 1), padding)
    return add(draw, x, jnp.tanh(project(draw, pooled)).mean(1))


def resized(draw, x, y):
    """Nearest-neighbour resizing, by a whole factor or by another."""
    batch, time, features = x.shape
    length = draw.choice(2 * time, 3 * time, 2 * time + 1, label="length")
    large = jax.image.resize(_activation(draw, x), (batch, length, features), "nearest")
    return add(draw, x, jnp.tanh(project(draw, draw.joint(large, "resized")))[:, -time:])


STEPS = [
    repeated_rows,
    repeated_rows,
    many_checkpoints,
    unchanged_carry,
    conditioned_loop,
    overlapping_pools,
    resized,
]
