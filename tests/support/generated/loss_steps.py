"""The steps with an output layer, whose vocabulary is then summed away."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

from support.generated.steps import add, multiply, project

LEAST_LOGITS = 256  # in place of 2^24


def _logits(draw, x, vocabulary):
    logits = project(draw, x, draw.weight((x.shape[-1], vocabulary), x.shape[-1] ** -0.5))
    for _ in range(draw.choice(0, 1, 1, 2, label="stages")):
        match draw.choice("bias", "temperature", "capped", "banned", "centred", "over-time"):
            case "bias":
                logits = add(draw, logits, draw.weight((vocabulary,), 0.5))
            case "temperature":
                logits = multiply(draw, logits, 1 + draw.weight((), 0.1))
            case "capped":
                logits = 3 * jnp.tanh(logits / 3)
            case "banned":
                logits = logits.at[..., -1].set(-5.0)
            case "centred":
                logits = logits - logits.mean(-1, keepdims=True) / 2
            case "over-time" if draw.flag("mixed"):
                logits = logits - jnp.roll(logits, 1, 1) / 2
    return logits


def _of_each_token(draw, logits, labels):
    targets = jax.nn.one_hot(labels, logits.shape[-1])
    match draw.choice("integer", "smoothed", "safe", "taken", "entropy", "z-loss", "mapped"):
        case "integer":
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        case "smoothed":
            return optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, 0.1))
        case "safe":
            return optax.safe_softmax_cross_entropy(logits, targets)
        case "taken":
            chances = draw.joint(draw.helper(jax.nn.log_softmax)(logits), "log_softmax")
            return -jnp.take_along_axis(chances, labels[..., None], -1)[..., 0]
        case "entropy":
            return -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)
        case "z-loss":
            return jax.nn.logsumexp(logits, -1) ** 2 / 4
    chances = jax.nn.log_softmax(logits).reshape(labels.size, -1)
    return -chances[jnp.arange(labels.size), labels.ravel()].reshape(labels.shape)


def token_loss(draw, x, y):
    vocabulary = draw.choice(21, 24, 40, label="vocabulary") * max(x.shape[1] // 8, 1)
    labels = (abs(draw.data).sum(-1) * 2).astype(int) % (vocabulary - 1)
    logits = _logits(draw, x, vocabulary)
    if draw.flag("distilled"):
        teacher = _logits(draw, y, vocabulary)
        logits = logits + jax.nn.softmax(
            lax.stop_gradient(teacher) if draw.flag("stopped") else teacher
        )
    match draw.choice("whole", "shifted", "flattened", "time-first"):
        case "whole":
            losses = _of_each_token(draw, logits, labels)
        case "shifted":
            losses = jnp.pad(_of_each_token(draw, logits[:, :-1], labels[:, 1:]), ((0, 0), (1, 0)))
        case "flattened":
            flat = logits.reshape(-1, vocabulary)
            losses = _of_each_token(draw, flat, labels.ravel()).reshape(labels.shape)
        case _:
            losses = _of_each_token(draw, logits.swapaxes(0, 1), labels.T).T
    losses = draw.joint(losses, "losses") / 4
    match draw.choice("each", "mean", "masked", "by-example", label="total"):
        case "mean":
            losses = losses.mean()
        case "masked":
            is_token = draw.data[..., 0] > -1
            losses = jnp.where(is_token, losses, 0).sum() / (1 + is_token.sum())
        case "by-example":
            losses = jnp.tanh(losses.mean(1, keepdims=True))
    return x * losses[..., None]
