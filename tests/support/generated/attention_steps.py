"""The steps with a softmax between two matmuls."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.generated.steps import add, multiply, project


def _both(draw, first, second):
    match draw.choice("and", "product", "neither", "minimum", "select"):
        case "and":
            return first & second
        case "product":
            return first.astype(float) * second > 0
        case "neither":
            return ~(~first | ~second)
        case "minimum":
            return jnp.minimum(first.astype(int), second) != 0
    return jnp.where(first, second, False)


def _mask(draw, keys_first=False):
    length = draw.data.shape[1]
    causal, is_token = jnp.tri(length, dtype=bool), draw.data[:, None, :, 0] > -1
    behind = jnp.arange(length)[:, None] - jnp.arange(length)
    ids = jnp.floor(draw.data[:, None, :, 1]).astype(int)
    never_empty = {
        "causal": lambda: causal,
        "causal-in-numpy": lambda: np.tri(length, dtype=bool),
        "window": lambda: causal & (behind < 2),
        "window-both-ways": lambda: abs(behind) <= 1,
        "causal-by-its-values": lambda: behind + 0 * ids.mT >= 0,
        "segments": lambda: ids.mT == ids,
        "packed": lambda: _both(draw, causal, ids.mT == ids),
    }
    masks = {
        **never_empty,
        "padded": lambda: is_token,
        "padded-both-ways": lambda: _both(draw, is_token, is_token.mT),
        "left-padded": lambda: causal & (jnp.arange(length) > 1),
        "causal-and-padded": lambda: _both(draw, causal, is_token),
        "padded-window": lambda: _both(draw, causal & (behind < 3), is_token),
        "packed-and-padded": lambda: _both(draw, causal & is_token.mT, (ids.mT == ids) & is_token),
        "causal-or-padded": lambda: causal | is_token,
        "strictly-causal": lambda: _both(draw, behind > 0, ids.mT <= ids),
    }
    name = draw.choice("causal", *masks)
    fills = (-1e4, -np.inf) if name in never_empty else ()
    mask = masks[name]()
    return mask.mT if keys_first else mask, draw.choice(-1e9, -1e30, *fills, label="fill")


def _spread(draw, y):
    """Keys and values that are nearly all alike are a known weakness of the fused kernels."""
    return (y + 2 * draw.data) / 2


def _less_maximum(draw, scores, axis):
    top = draw.joint(scores.max(axis, keepdims=True), "maximum")
    return scores - (lax.stop_gradient(top) if draw.flag("stopped") else top)


def _adjusted(draw, scores, axis):
    """After masks, biases and the like, in any order."""
    for _ in range(draw.choice(0, 1, 1, 2, 3, label="stages")):
        match draw.choice("where", "where", "added", "added", "bias", "bias", "shift", "halved"):
            case "where":
                mask, fill = _mask(draw, axis == -2)
                scores = jnp.where(mask, scores, fill)
            case "added":
                mask, fill = _mask(draw, axis == -2)
                scores = add(draw, scores, jnp.where(mask, 0.0, fill))
            case "bias" if draw.flag("learned"):
                scores = add(draw, scores, draw.joint(draw.weight(scores.shape[1:], 1.0), "bias"))
            case "bias":
                scores = scores + draw.data[:, :, :1] * draw.data[:, None, :, 1]
            case "shift":
                scores = _less_maximum(draw, scores, axis)
            case "halved":
                scores = scores / 2
    return scores


def _softmax(draw, scores, axis):
    def by_hand(scores):
        terms = draw.joint(jnp.exp(_less_maximum(draw, scores, axis)), "exp")
        return terms / draw.joint(terms.sum(axis, keepdims=True), "total")

    match draw.choice("jax.nn", "jax.nn", "jax.nn", "by-hand", "by-hand", "where="):
        case "where=":
            kept = np.tri(scores.shape[-1], k=draw.choice(0, -1, label="diagonal"), dtype=bool)
            weights = jax.nn.softmax(scores, axis, where=kept.T if axis == -2 else kept)
        case "by-hand":
            weights = draw.helper(by_hand)(scores)
        case _:
            weights = draw.helper(lambda scores: jax.nn.softmax(scores, axis))(scores)
    return draw.joint(weights, "weights")


def attention(draw, x, y):
    y = _spread(draw, y)
    q, k, scale = project(draw, x), jnp.tanh(y), x.shape[-1] ** -0.5
    scaled = draw.choice("scores", "divided", "q", "k", label="scale")
    if not draw.setting.derivatives and draw.flag("loud"):
        # In fp16 such a projection fits only after its scale, and its gradients would not at all.
        q, k = (256 * jnp.tanh(x)) @ (256 * draw.matrix(x.shape[-1])) / 16, k / 4096
    q, k = (q * scale if scaled == "q" else q), (scale * k if scaled == "k" else k)
    axis = -2 if draw.flag("keys-first") else -1
    scores = k @ q.mT if axis == -2 else q @ k.mT
    if scaled in ("scores", "divided"):
        scores = multiply(draw, scores, scale) if scaled == "scores" else scores / (1 / scale)
    scores = _adjusted(draw, scores, axis)

    def weighted(weights, v):
        return jnp.einsum("...kf,...kq->...qf", v, weights) if axis == -2 else weights @ v

    def mix(scores, v):
        if draw.choice("before", "before", "after", label="divides") == "before":
            return weighted(_softmax(draw, scores, axis), v)
        terms = draw.joint(jnp.exp(_less_maximum(draw, scores, axis)), "exp")
        result = draw.joint(weighted(terms, v), "undivided")
        total = draw.joint(terms.sum(axis), "total")[..., None]
        return result * (1 / total) if draw.flag("reciprocal") else result / total

    if draw.flag("wide-values"):
        wide = mix(scores, jnp.concatenate([y, jnp.tanh(y)], -1))
        return sum(jnp.split(wide, 2, -1)) / 2

    return draw.mapped(mix, scores, y) if draw.flag("mapped") else mix(scores, y)


def stock_attention(draw, x, y):
    y = _spread(draw, y)
    q, k, v = (z[:, :, None] for z in (project(draw, x), jnp.tanh(y), y))
    if draw.flag("two-heads"):
        q = jnp.concatenate([q, jnp.tanh(x)[:, :, None]], 2)
    options = {
        "unmasked": {},
        "causal": {"is_causal": True},
        "mask": {"mask": np.tri(x.shape[1], dtype=bool).T[None, None]},
        "padded": {"mask": draw.data[:, None, :, :1] + draw.data[:, None, None, :, 0] > -1},
        "scale": {"scale": 0.25},
        "window": {"is_causal": True, "local_window_size": (1, 0)},
    }
    return jax.nn.dot_product_attention(q, k, v, **options[draw.choice(*options)]).mean(2)


def attention_layers(draw, x, y):
    """The mask is made outside the loop, checkpoint or branch."""
    (mask, fill), y = _mask(draw), _spread(draw, y)

    def layer(x, w, mask):
        scores = jnp.where(mask, project(draw, x, w) @ jnp.tanh(y).mT / 3, fill)
        return add(draw, x, _softmax(draw, scores, -1) @ _spread(draw, x)) / 2

    layer, weights = draw.closed(layer), draw.weight((2, x.shape[-1], x.shape[-1]), 0.35)
    match draw.choice("scan", "remat", "cond"):
        case "scan":
            return lax.scan(lambda x, w: (layer(x, w, mask), None), x, weights)[0]
        case "remat":
            return jax.checkpoint(layer)(x, weights[0], mask)
    return lax.cond(draw.data[0, 0, 2] > -1, layer, lambda x, *_: x, x, weights[0], mask)


def checkpointed_attention(draw, x, y):
    """Its mask depends on the data and can cover a row whole, so it is tested at run time."""
    y, is_token = _spread(draw, y), draw.data[:, None, :, 0] > -1
    is_made_inside = draw.flag("mask-inside")

    def masked(is_token):
        return _both(draw, jnp.tri(is_token.shape[-1], dtype=bool), is_token)

    def layer(x, w, given):
        mask = masked(given) if is_made_inside else given
        scores = jnp.where(mask, project(draw, x, w) @ jnp.tanh(y).mT / 3, -1e9)
        return add(draw, x, jax.nn.softmax(scores) @ _spread(draw, x)) / 2

    given = is_token if is_made_inside else masked(is_token)
    saved = draw.choice("nothing_saveable", "dots_with_no_batch_dims_saveable", label="saved")
    layer = jax.checkpoint(layer, policy=getattr(jax.checkpoint_policies, saved))
    weights = draw.weight((2, x.shape[-1], x.shape[-1]), 0.35)
    if draw.flag("scanned"):
        return lax.scan(lambda x, w: (layer(x, w, given), None), x, weights)[0]
    return layer(layer(x, weights[0], given), weights[1], given)


def mixture(draw, x, y):
    """Its logits are whatever came before it, which may be another attention's result."""
    x = attention(draw, x, y) if draw.flag("chained") else x
    return jax.nn.softmax(x) @ jnp.tanh(y.mT @ y / y.shape[1]) * 2


STEPS = [*[attention] * 3, stock_attention, attention_layers, checkpointed_attention, mixture]
