"""The steps of a program. Each maps `(draw, x, y)` to a value of their shape and about their size.

`x` is the latest value and `y` an earlier one, both (batch, time, features). `draw` makes the
step's choices and hands out its weights. Under `params=keep` those are half.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import mpjax
from support.oracle import float8
from support.oracle.comparison import WIDE

ACTIVATIONS = {
    "tanh": jnp.tanh,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "sin": jnp.sin,
    "softplus": jax.nn.softplus,
}


def add(draw, a, b):
    return draw.joint(b + a if draw.flag("commuted-sum") else a + b, "sum")


def multiply(draw, a, b):
    return draw.joint(b * a if draw.flag("commuted-product") else a * b, "product")


def project(draw, x, w=None, is_quantised=False):
    w = draw.joint(draw.matrix(x.shape[-1]) if w is None else w, "weight")
    matmul = functools.partial(_matmul, draw)
    if is_quantised:
        matmul = functools.partial(float8.layer, matmul, in_reverse=draw.setting.in_reverse)
    return draw.joint(matmul(x, w.astype(x.dtype)), "matmul")


def _matmul(draw, x, w):
    match draw.choice("x@w", "x@w", "w-first", "w-transposed", "flattened"):
        case "w-first":
            return jnp.moveaxis(lax.dot_general(w, x, (((0,), (x.ndim - 1,)), ((), ()))), 0, -1)
        case "w-transposed":
            return jnp.einsum("...i,oi->...o", x, w.T)
        case "flattened":
            return (x.reshape(-1, x.shape[-1]) @ w).reshape(*x.shape[:-1], -1)
    return x @ w


def activate(draw, x):
    return draw.joint(draw.helper(ACTIVATIONS[draw.choice(*ACTIVATIONS)])(x), "activation")


def dense(draw, x, y):
    return activate(draw, add(draw, project(draw, x), draw.weight(x.shape[-1:], 0.5)))


def gated(draw, x, y):
    return multiply(draw, activate(draw, project(draw, x)), jnp.tanh(project(draw, y)))


def convolve(draw, x, bounded=False, gain=1.0):
    features = x.shape[-1]
    groups = draw.choice(1, 1, 2, features, label="groups")
    shape = (5 if groups == features else 3, features // groups, features)
    std = gain * np.prod(shape[:2]) ** -0.5
    kernel = draw.bounded(shape) if bounded else draw.weight(shape, std)
    kernel = draw.joint(kernel, "kernel").astype(x.dtype)
    padding = draw.choice("SAME", ((shape[0] - 1, 0),), label="padding")
    options = {"window_strides": (1,), "padding": padding, "feature_group_count": groups}
    if draw.flag("channels-first"):
        return lax.conv_general_dilated(x.mT, kernel.T, **options).mT
    return lax.conv_general_dilated(x, kernel, dimension_numbers=("NWC", "WIO", "NWC"), **options)


def convolution(draw, x, y):
    return convolve(draw, x)


def below_one(draw, x):
    """A layer whose result is within (-1, 1), so that an offset decides a kink in any precision."""
    if draw.flag("convolved"):
        return convolve(draw, jnp.tanh(x), bounded=True)
    return project(draw, jnp.tanh(x), draw.bounded(x.shape[-1:] * 2))


def relu(draw, x, y):
    shape = x.shape[-1:] if draw.flag("per-channel") else x.shape
    signs = draw.numbers.permutation(np.resize(np.float32([1, -1]), np.prod(shape))).reshape(shape)
    z = add(draw, below_one(draw, x), draw.fixed(1.25 * signs))
    if draw.flag("skip"):
        z = add(draw, z, jnp.tanh(y) / 8)
    spellings = {
        "relu": jax.nn.relu,
        "max(z,0)": lambda z: jnp.maximum(z, 0),
        "max(0,z)": lambda z: jnp.maximum(0, z),
        "where": lambda z: jnp.where(z > 0, z, 0),
        "leaky": jax.nn.leaky_relu,
    }
    return project(draw, draw.joint(spellings[draw.choice(*spellings)](z), "relu"))


def _pooled(draw, z):
    if draw.flag("reshaped"):
        return z.reshape(len(z), -1, 2, z.shape[-1]).max(2)
    return lax.reduce_window(z, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID")


def global_max_pool(draw, x, y):
    winners = np.eye(x.shape[1], dtype=np.float32)[
        draw.numbers.randint(x.shape[1], size=x.shape[2])
    ]
    z = add(draw, multiply(draw, below_one(draw, x), 0.35), draw.fixed(winners.T))
    largest = z.max(1, keepdims=True)
    z = jnp.where(z >= lax.stop_gradient(largest), z, 0) if draw.flag("one-hot") else z - largest
    return project(draw, activate(draw, z))


def max_pool(draw, x, y):
    batch, time, features = x.shape
    signs = draw.numbers.choice(np.float32([1, -1]), (batch, time // 2, 1, features))
    z = below_one(draw, x) + 1.25 * np.concatenate([signs, -signs], 2).reshape(x.shape)
    z = draw.joint(_pooled(draw, jax.nn.relu(z) if draw.flag("relu") else z), "pool")
    return add(draw, jnp.repeat(project(draw, z), 2, axis=1), y) / 2


def softmax_on_any_axis(draw, x, y):
    axis = draw.choice(0, 1, 2, (0, 1), (1, 2), label="axis")
    terms = np.prod(np.take(x.shape, axis))
    return project(draw, jax.nn.softmax(jnp.tanh(project(draw, x)), axis)) * float(terms / 2)


def _normalised(draw, x):
    axes = draw.choice(2, 2, (0, 1), (1, 2), label="axes")
    if draw.flag("centred"):
        x = x - x.mean(axes, keepdims=True)
    # A large epsilon: a row that is nearly constant would amplify any rounding.
    x = multiply(draw, x, lax.rsqrt((x**2).mean(axes, keepdims=True) + 0.1))
    return multiply(draw, x, draw.fixed(1 + 0.2 * draw.numbers.randn(x.shape[-1])))


def norm(draw, x, y):
    return _normalised(draw, project(draw, x))


def activated_norm(draw, x, y):
    """A norm whose scale joins its statistic, as a library's does, before an activation."""
    x, features = project(draw, x), x.shape[-1]
    axes = draw.choice(1, 1, (0, 1), (1, 2), 2, label="axes")
    mean = x.mean(axes, keepdims=True)
    mean = lax.stop_gradient(mean) if draw.flag("fixed-mean") else mean
    factor = lax.rsqrt(((x - mean) ** 2).mean(axes, keepdims=True) + 0.1)
    factor = multiply(draw, factor, draw.fixed(1 + 0.2 * draw.numbers.randn(1, 1, features)))
    if draw.choice(*["affine"] * 5, "scaled") == "scaled":
        return activate(draw, multiply(draw, x, factor))
    shape = draw.choice(*[(features,)] * 5, x.shape[1:], label="bias")
    centred = draw.joint(x - draw.joint(mean, "mean"), "centred")
    z = add(draw, multiply(draw, centred, factor), draw.weight(shape, 0.5))
    return project(draw, ACTIVATIONS[draw.choice("tanh", "gelu", "silu")](z))


def scaled_stream(draw, x, y):
    for _ in range(2):
        layer = convolve if draw.flag("convolved") else project
        branch = add(draw, layer(draw, jnp.tanh(x)), draw.weight(x.shape[-1:], 0.5))
        x = add(draw, x, branch)
        x = x / 2**0.5 if draw.flag("divided") else multiply(draw, x, 0.5**0.5)
    return x


def _block(draw, x, w):
    branch = project(draw, activate(draw, _normalised(draw, x) if draw.flag("norm") else x), w)
    shapes = {"scalar": (), "per-example": (len(x), 1, 1), "per-channel": x.shape[-1:]}
    kind = draw.choice("none", *shapes, label="factor")
    if kind != "none":
        small = np.float32(draw.numbers.uniform(0.01, 0.05, shapes[kind]))
        branch = multiply(draw, branch, draw.fixed(small) if shapes[kind] else float(small))
    return add(draw, x, branch)


def stream(draw, x, y):
    for _ in range(2):
        x = _block(draw, x, draw.matrix(x.shape[-1], 0.5))
    return x


def stacked_scan(draw, x, y):
    @draw.closed
    def layer(x, w):
        return _block(draw, x, w) if draw.flag("residual") else jnp.tanh(project(draw, x, w)), None

    weights = draw.weight((3, x.shape[-1], x.shape[-1]), 0.7 * x.shape[-1] ** -0.5)
    return lax.scan(jax.checkpoint(layer) if draw.flag("remat") else layer, x, weights)[0]


def recurrent_scan(draw, x, y):
    w = draw.matrix(x.shape[-1], 0.7)

    @draw.closed
    def cell(h, x):
        new = jnp.tanh(add(draw, project(draw, h, w), x))
        if draw.flag("leaky"):
            rate = jax.nn.sigmoid(project(draw, x, w)) if draw.flag("gated") else 0.25
            new = add(draw, h, rate * (new - h))
        return new, new

    states = lax.scan(cell, y[:, 0], x.swapaxes(0, 1), reverse=draw.flag("reverse"))[1]
    return states.swapaxes(0, 1)


def fp32_arithmetic(draw, x, y):
    """Each would be ruined in half precision."""
    if draw.flag("offset"):
        return ((x + 300.0) - (300.0 - y)) / 2
    return jnp.sin(x) + jnp.log(jax.nn.softmax(y) * 1e-9 + 1e-12) / 4 + 5.5


def island(draw, x, y):
    w, kind = draw.matrix(x.shape[-1]), draw.choice("full_precision", "float32")
    layer = draw.closed(lambda x, w: jnp.tanh(project(draw, x, w)))
    if not draw.setting.is_converted:
        return layer(x, w)
    return (mpjax.autocast(layer, kind) if kind == "float32" else mpjax.full_precision(layer))(x, w)


def wide(draw, x, y):
    def layer(n):
        return project(draw, hidden, is_quantised=n in draw.setting.quantised)

    hidden = jnp.tanh(x @ draw.weight((x.shape[-1], WIDE), x.shape[-1] ** -0.5))
    first = activate(draw, layer(0))
    hidden = multiply(draw, first, layer(1)) if draw.flag("gated") else first
    return jnp.tanh(hidden) @ draw.weight((WIDE, x.shape[-1]), WIDE**-0.5)


def often_read(draw, x, y):
    """A weight whose gradient is a sum of more like terms than half precision can add."""
    table, count = draw.weight((2, x.shape[-1]), 1.0), 4096 if draw.setting.sums_in_float32 else 16
    # Before a second derivative, JAX hoists the weight out of the loop, and then sums it in half.
    loops = ["scanned", "carried"] if draw.setting.derivatives < 2 else []
    match draw.choice("gathered", "taken", *loops):
        case "gathered":
            rows = table[np.arange(count) % 2]
        case "taken":
            # As `jnp.take`, whose own `jit` hides from JAX a limit that docs/numerics.md has.
            rows = draw.joint(table, "table").at[np.arange(count) % 2].get(mode="fill")
        case "scanned":
            rows = lax.scan(lambda *_: (None, table[0]), None, length=count // 16)[1]
        case "carried":
            turn = jax.checkpoint(lambda table, _: (table, table[0]))
            rows = lax.scan(turn, table, length=count // 16)[1]
    return add(draw, x, rows.astype(x.dtype).mean(0))


STEPS = [
    *(dense, gated, convolution, relu, relu, max_pool, norm, stream, stream, fp32_arithmetic),
    *(softmax_on_any_axis, stacked_scan, island, often_read),
    *[recurrent_scan] * 4,
    *(global_max_pool, activated_norm, activated_norm, scaled_stream),
]


def remember(draw, x, memory):
    """Writes into an array that may be half state. Returns it, and what is read from it."""
    times = np.float32(100.3) + draw.data[:, :1]  # which no half dtype holds
    new = times if draw.flag("times") else project(draw, x[:, :1])
    moves = {
        "concatenate": lambda old, new: jnp.concatenate([old[:, 1:], new], 1),
        "update_slice": lambda old, new: lax.dynamic_update_slice(old, new, (0, 1, 0)),
        "set": lambda old, new: old.at[:, np.array([2])].set(new),
        "where": lambda old, new: jnp.where(np.arange(old.shape[1])[:, None] == 1, new, old),
    }
    readers = {
        "unread": lambda _: x,
        "sin": jnp.sin,
        "matmul": lambda memory: memory @ jnp.tanh(x.mT) / 128,
    }
    move, read = moves[draw.choice(*moves)], readers[draw.choice(*readers)]

    def update(memory):
        memory = move(memory, new)
        return memory, read(memory)

    match draw.choice("", "", "scan", "remat", "read-after-scan", label="inside"):
        case "scan":
            return lax.scan(lambda memory, _: update(memory), memory, length=2)
        case "read-after-scan":
            memory = lax.scan(lambda memory, _: (move(memory, new), None), memory, length=2)[0]
            return memory, read(memory)
        case "remat":
            return jax.checkpoint(update)(memory)
    return update(memory)
