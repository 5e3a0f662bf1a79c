"""Ways of writing a language model's loss, as functions of the logits and a batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from support.helpers import normal

VOCABULARY, WIDTH = 203, 16
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Batch(NamedTuple):
    labels: jax.Array
    weights: jax.Array  # some are zero


def inputs(examples=2, length=13):
    """The parameters, and a batch. No chunk divides its tokens."""
    params = {
        "features": normal(0, examples, length, WIDTH),
        "kernel": normal(1, WIDTH, VOCABULARY) / 4,
        "bias": normal(2, VOCABULARY),
        "teacher": normal(3, VOCABULARY, WIDTH) / 4,
        "temperature": jnp.float32(1.5),
    }
    labels = jnp.asarray(np.random.RandomState(0).randint(VOCABULARY, size=(examples, length)))
    return params, Batch(labels, jax.nn.relu(normal(4, examples, length)))


def head(params):
    return jnp.tanh(params["features"]) @ params["kernel"] + params["bias"]


def teacher(params):
    return jnp.einsum("btd,vd->btv", params["features"], params["teacher"])


def of_logits(loss):
    return lambda params, batch: loss(head(params), batch)


def picked(values, labels):
    return jnp.take_along_axis(values, labels[..., None], -1)[..., 0]


def log_probabilities(logits, batch):
    return picked(jax.nn.log_softmax(logits[:, :-1]), batch.labels[:, 1:])


def one_hot(batch):
    return jax.nn.one_hot(batch.labels, VOCABULARY)


def weighted(losses, batch):
    return (losses * batch.weights).sum() / batch.weights.sum()


def with_z_loss(logits, batch):
    loss, z = cross_entropy(logits, batch.labels).mean(), (jax.nn.logsumexp(logits, -1) ** 2).mean()
    return loss + 0.01 * z, {"loss": loss, "z": z, "perplexity": jnp.exp(loss)}


def with_accuracy(logits, batch):
    best = lax.top_k(logits, 2)[0].mean()
    is_right = logits.argmax(-1) == picked(jnp.argsort(logits), 0 * batch.labels - 1)
    return weighted(cross_entropy(logits, batch.labels), batch), (is_right.mean(), best)


def dpo(params, batch):
    ratios = log_probabilities(head(params), batch) - log_probabilities(
        lax.stop_gradient(teacher(params)), batch
    )
    chosen, rejected = jnp.split(ratios.mean(-1), 2)
    return -jax.nn.log_sigmoid(chosen - rejected).mean()


def grpo(params, batch):
    new, weights = log_probabilities(head(params), batch), batch.weights[:, 1:]
    drift = lax.stop_gradient(log_probabilities(teacher(params), batch)) - new
    ratio, advantage = jnp.exp(new - lax.stop_gradient(new)), normal(5, len(new), 1)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
    losses = 0.1 * (jnp.tanh(drift) - drift) - gain
    return ((losses * weights).sum(-1) / weights.sum(-1)).mean()


def distilled(params, batch):
    targets = lax.stop_gradient(jax.nn.softmax(teacher(params) / 2))
    return optax.losses.kl_divergence(jax.nn.log_softmax(head(params) / 2), targets).mean()


@jax.custom_vjp
def stable_cross_entropy(logits, targets, z_weight):
    """As T5X and MaxText have it. Its rule halves the gradient, so that a test can tell."""
    return _stable_forward(logits, targets, z_weight)[0]


def _stable_forward(logits, targets, z_weight):
    total = jax.nn.logsumexp(logits, -1, keepdims=True)
    loss = -(targets * (logits - total)).sum(-1) + z_weight * total[..., 0] ** 2
    return loss, (logits, targets, z_weight, total)


def _stable_backward(saved, cotangent):
    logits, targets, z_weight, total = saved
    slope = (1 + 2 * z_weight * total) * jnp.exp(logits - total) - targets
    return cotangent[..., None] * slope / 2, jnp.zeros_like(targets), jnp.zeros(())


stable_cross_entropy.defvjp(_stable_forward, _stable_backward)


def with_backward(backward):
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), lambda _, cotangent: (backward(cotangent),))
    return of_logits(lambda x, batch: cross_entropy(rule(x), batch.labels).mean())


def with_two_writes(logits, batch):
    cell, losses = jax.new_ref(jnp.zeros(())), cross_entropy(logits, batch.labels)
    cell[...] = lax.stop_gradient(losses.max())
    cell[...] = batch.weights.max()
    return weighted(losses, batch), cell[...]


def two_parts_in_one_call(params, batch):
    both = jax.checkpoint(lambda t, *parts: [jax.nn.logsumexp(x * t, -1) for x in parts])
    logits = head(params)
    return sum(x.mean() for x in both(params["temperature"], logits[:1], logits[1:]))


def split_logits(logits, batch):
    pairs = zip(jnp.split(logits, 2), jnp.split(batch.labels, 2), strict=True)
    chosen, rejected = (cross_entropy(*pair).mean(-1) for pair in pairs)
    return -jax.nn.log_sigmoid(rejected - chosen).mean()


def inside_a_rule(params, batch):
    def loss(params):
        return cross_entropy(head(params), jnp.zeros(batch.labels.shape, int)).mean()

    ruled = jax.custom_jvp(loss)
    ruled.defjvp(lambda primals, tangents: jax.jvp(loss, primals, tangents))
    return ruled(params)


def forbidding_a_dropped_label(params, batch):
    """The dropped tokens are run too, on labels of zero and weights of zero."""
    logits = head(params).at[..., 0].set(-jnp.inf)[:, :-1] * params["temperature"] ** 0
    chances = picked(jax.nn.softmax(logits), jnp.maximum(batch.labels[:, 1:], 1))
    return -(params["temperature"] * jnp.log(chances) / (1 + batch.weights[:, 1:])).mean()


def flattened(logits, batch):
    logits, labels = logits[:, :-1].reshape(-1, VOCABULARY), batch.labels[:, 1:].ravel()
    return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean()


def mapped_over_tokens(params, batch):
    def one(features, label):
        return -jax.nn.log_softmax(params["teacher"] @ features)[label]

    return jax.vmap(jax.vmap(one))(params["features"], batch.labels).mean()


# Each with the matmuls of the size of the logits that a gradient takes.
FUSED = {
    "integer labels": (of_logits(lambda x, b: cross_entropy(x, b.labels).mean()), 3),
    "z-loss": (of_logits(with_z_loss), 3),
    "DPO": (dpo, 5),
    "shifted and flattened": (of_logits(flattened), 3),
    "a custom rule": (
        of_logits(lambda x, b: weighted(stable_cross_entropy(x, one_hot(b), 0.01), b)),
        3,
    ),
    "GRPO": (grpo, 4),
    "distillation": (distilled, 4),
    "smoothed": (
        of_logits(
            lambda x, b: optax.softmax_cross_entropy(x, optax.smooth_labels(one_hot(b), 0.1)).mean()
        ),
        3,
    ),
    "safe": (of_logits(lambda x, b: optax.safe_softmax_cross_entropy(x, one_hot(b)).mean()), 3),
    "sigmoid": (
        of_logits(lambda x, b: optax.sigmoid_binary_cross_entropy(x, one_hot(b)).mean()),
        3,
    ),
    "summed at once": (of_logits(lambda x, b: -(one_hot(b) * jax.nn.log_softmax(x)).mean()), 3),
    "einsum": (
        of_logits(
            lambda x, b: -jnp.einsum("btv,btv->bt", one_hot(b), jax.nn.log_softmax(x)).mean()
        ),
        3,
    ),
    "one_hot, shifted": (
        of_logits(lambda x, b: optax.softmax_cross_entropy(x[:, :-1], one_hot(b)[:, 1:]).mean()),
        3,
    ),
    "entropy": (
        of_logits(lambda x, b: (jax.nn.softmax(x) * jax.nn.log_softmax(x)).sum(-1).mean()),
        3,
    ),
    "capped": (
        of_logits(lambda x, b: weighted(cross_entropy(3 * jnp.tanh(x / 3), b.labels), b)),
        3,
    ),
    "temperature": (lambda p, b: cross_entropy(head(p) / p["temperature"], b.labels).mean(), 3),
    "accuracy": (of_logits(with_accuracy), 3),
    "log-probabilities": (of_logits(log_probabilities), 4),
    "ignored labels": (
        of_logits(
            lambda x, b: cross_entropy(x, jnp.where(b.weights > 0, b.labels, -100)).mean(
                where=b.weights > 0
            )
        ),
        3,
    ),
    "padded vocabulary": (
        of_logits(lambda x, b: cross_entropy(x[..., :200], b.labels % 200).sum()),
        3,
    ),
    "two slices": (
        of_logits(lambda x, b: log_probabilities(x, b).mean() + (x[:1, ::2] ** 2).mean()),
        3,
    ),
    "dropped tokens": (forbidding_a_dropped_label, 3),
    "time first": (
        of_logits(lambda x, b: weighted(cross_entropy(x.swapaxes(0, 1), b.labels.T).T, b)),
        3,
    ),
    "vocabulary first": (
        of_logits(lambda x, b: cross_entropy(jnp.moveaxis(x, 2, 0), b.labels, axis=0).mean()),
        3,
    ),
    "vmap": (mapped_over_tokens, 3),
    "in a checkpoint": (
        of_logits(lambda x, b: jax.checkpoint(cross_entropy)(x, b.labels).mean()),
        3,
    ),
    "learned weights": (
        lambda p, b: (cross_entropy(head(p), b.labels) * p["features"][..., 0] ** 2).mean(),
        3,
    ),
    "variance": (of_logits(lambda x, b: cross_entropy(x, b.labels).var()), 4),
    "given targets": (
        of_logits(
            lambda x, b: optax.softmax_cross_entropy(x, jax.nn.softmax(normal(6, *x.shape))).mean()
        ),
        3,
    ),
    "a custom rule's variance": (
        of_logits(lambda x, b: stable_cross_entropy(x, one_hot(b), 0.01).var() / 4),
        4,
    ),
    "a rule for each token": (with_backward(lambda x: 3 * x), 3),
    "two writes": (of_logits(with_two_writes), 3),
    "split logits": (of_logits(split_logits), 4),
    "a baseline": (
        of_logits(lambda x, b: ((losses := cross_entropy(x, b.labels)) - losses[:, :1]).var()),
        4,
    ),
    "a complex total": (
        of_logits(lambda x, b: ((cross_entropy(x, b.labels) / 99j).sum() ** 2).real),
        4,
    ),
    "a rule that clips": (with_backward(lambda x: jnp.clip(x, -1e-3, 1e-3)), 4),
    "a rule that adds": (with_backward(lambda x: x + 1e-3), 4),
    "a split total": (
        of_logits(lambda x, b: jnp.divide(*jnp.unstack(cross_entropy(x, b.labels).mean(1)))),
        4,
    ),
}

# Each with a part of the reason.
DECLINED = {
    "returned": (of_logits(lambda x, b: (cross_entropy(x, b.labels).mean(), x)), "are returned"),
    "softmax over time": (of_logits(lambda x, b: jax.nn.log_softmax(x, 1).var()), "mixes tokens"),
    "neighbours": (of_logits(lambda x, b: ((x[:, 1:] - x[:, :-1]) ** 2).mean()), "sub mixes"),
    "mean probabilities": (of_logits(lambda x, b: jax.nn.softmax(x).mean((0, 1)).std()), "mixes"),
    "summed over time": (of_logits(lambda x, b: (x.cumsum(1) ** 2).mean()), "cumsum mixes"),
    "reversed": (of_logits(lambda x, b: (x * x[::-1]).mean()), "rev mixes"),
    "one maximum": (of_logits(lambda x, b: jnp.exp(x - x.max()).mean()), "several tokens"),
    "merged with the vocabulary": (
        of_logits(lambda x, b: jax.nn.logsumexp(x.reshape(len(x), -1), -1).mean()),
        "reshape mixes",
    ),
    "rows in another order": (
        of_logits(lambda x, b: (x[0][jnp.arange(13)[::-1], b.labels[0]] ** 2).mean()),
        "gather mixes",
    ),
    "soft embeddings": (
        lambda p, b: (jax.nn.softmax(head(p)) @ p["teacher"]).var(),
        "another layer",
    ),
    "a rule that mixes": (with_backward(lambda x: x / jnp.abs(x).max()), "mixes"),
    "a rule with an effect": (
        with_backward(lambda x: (jax.debug.callback(lambda _: None, x), x)[1]),
        "a side effect",
    ),
    "two parts in one call": (two_parts_in_one_call, "reads two different slices"),
    "less the first": (of_logits(lambda x, b: ((x - x[:1]) ** 2).mean()), "sub mixes"),
    "a mean in a checkpoint": (
        of_logits(lambda x, b: jax.checkpoint(lambda x: cross_entropy(x, b.labels).mean())(x)),
        "a jax.checkpoint takes its logits",
    ),
    "inside a rule": (inside_a_rule, "inside a function with a custom"),
    "in a loop": (
        of_logits(lambda x, b: lax.map(lambda xs: cross_entropy(*xs), (x, b.labels)).mean()),
        "scan needs all the logits at once",
    ),
    "out of a checkpoint": (
        lambda p, b: cross_entropy(jax.checkpoint(head)(p), b.labels).mean(),
        "returned from a loop",
    ),
}
