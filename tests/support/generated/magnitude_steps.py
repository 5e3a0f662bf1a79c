"""Steps whose information lies in digits that half precision lacks, though no equation says so.

`activations=half` is documented to lose those digits, so it is never drawn with these.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.generated.steps import add, below_one, convolve, project

MEAN, SPREAD = 280.0, 5.0  # a temperature in kelvin
TURNS = 256


def _layers(draw):
    """Dense or convolutional throughout a step, since a pass may treat the two differently."""
    if draw.choice("dense", "convolved", "convolved") == "convolved":
        return lambda x, gain=1.0: convolve(draw, x, gain=gain)
    return lambda x, gain=1.0: project(draw, x, draw.matrix(x.shape[-1], gain))


def _raw(draw, layer, x):
    match draw.choice("bias", "bias", "denormalised"):
        case "bias":  # it looks like any other layer
            raw = layer(x, SPREAD) + draw.fixed(np.full(x.shape[-1], MEAN))
        case _:
            raw = SPREAD * layer(x) + MEAN
    # A branch may shrink its value by an eighth, which is many spreads here.
    return raw if "branch" in draw.setting.ingredients else draw.joint(raw, "raw")


def _standard(raw):
    return (raw - MEAN) / SPREAD


def _across(draw, fn, raw):
    """`fn(raw)`, with a boundary before `fn` or after it."""
    fn = draw.closed(fn)
    match draw.choice("", "remat", "remat", "scan", "mapped", "cond", label="across"):
        case "remat":
            return jax.checkpoint(fn)(raw)
        case "scan":
            return lax.scan(lambda raw, _: (fn(raw), None), raw, length=2)[0]
        case "mapped":
            return lax.map(fn, jnp.stack([raw, raw[::-1]])).mean(0)
        case "cond":
            return lax.cond(draw.data[0, 0, 3] > -1, fn, lambda raw: raw, raw)
    return fn(raw)


def offset(draw, x, y):
    """A forecast: each layer reads standardised values, and writes raw ones."""

    layer, is_measured = _layers(draw), draw.flag("measured-mean")

    def standard(raw):
        return (raw - raw.mean((0, 1))) / SPREAD if is_measured else _standard(raw)

    def forecast(raw):
        hidden = jnp.tanh(standard(raw))
        return raw + layer(hidden) if draw.flag("residual") else _raw(draw, layer, hidden)

    raw = _raw(draw, layer, x)
    match draw.choice("", "", "relu", "features", "history", label="through"):
        case "relu":
            raw = jax.nn.relu(raw)
        case "features":
            raw = jnp.concatenate([raw[..., :4], MEAN + 4.7 * draw.data[..., 4:]], -1)
        case "history":  # only the exact part has an offset
            raw = jnp.concatenate([MEAN + 4.7 * draw.data, layer(y)], 1)
            time = x.shape[1]

            def mixed(both):
                new = layer(jnp.tanh(_standard(both[:, :time])) + both[:, time:] / 2)
                return jnp.concatenate([both[:, :time], new], 1)

            return (_across(draw, mixed, raw)[:, time:] + x) / 2
    return standard(_across(draw, forecast, raw))


def threshold(draw, x, y):
    """A value that a matmul would round anyway also decides a choice, by its last digits."""
    signs = jnp.where(draw.data > -1, 1.0, -1.0)
    raw = MEAN + signs / 16 + below_one(draw, x) / 64

    def layer(raw):
        read = project(draw, raw) / MEAN
        match draw.choice("cond", "cond", "switch", "where"):
            case "cond":
                read = lax.cond(raw[0, 0, 0] > MEAN, jnp.tanh, jnp.cos, read)
            case "switch":
                read = lax.switch((raw[0, 0, :2] > MEAN).sum(), [jnp.cos, jnp.sin, jnp.tanh], read)
            case "where":
                read = jnp.where(raw > MEAN, jnp.tanh(read), jnp.cos(read))
        return read

    layer = draw.closed(layer)
    match draw.choice("", "remat", "remat", "mapped", label="across"):
        case "remat":
            layer = jax.checkpoint(layer)
        case "mapped":
            return (lax.map(layer, raw[None])[0] + x) / 2
    return (layer(raw) + x) / 2


def small_kernels(draw, x, y):
    layer, gain = _layers(draw), draw.choice(2**-6, 2**-9, label="gain")

    def block(x):
        return add(draw, x, layer(jnp.tanh(x), gain))

    return _across(draw, block, block(block(layer(x))))


def long_loop(draw, x, y):
    """Small steps that add up. Its body has no joints, to stay cheap."""
    x, w = project(draw, x), draw.matrix(x.shape[-1]).astype(x.dtype)
    small = w / TURNS
    turns = {
        "small-kernel": lambda h: h + jnp.tanh(h) @ small,
        "euler": lambda h: h + jnp.tanh(h @ w) / TURNS,
        "average": lambda h: h + (y - h) / TURNS,
    }
    turn = turns[draw.choice("small-kernel", *turns)]
    return lax.fori_loop(0, TURNS, lambda _, h: turn(h), x)


STEPS = [offset, offset, offset, threshold, small_kernels, small_kernels, long_loop]
