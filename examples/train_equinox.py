"""An Equinox network with BatchNorm, trained on scikit-learn's handwritten digits in fp16."""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from digits import batches, load

import mpjax


class ConvNet(eqx.Module):
    """It knows nothing of mixed precision."""

    features: eqx.nn.Sequential
    head: eqx.nn.Linear

    def __init__(self, key):
        *keys, last = jax.random.split(key, 4)
        layers = []
        for key, inputs, outputs, stride in zip(
            keys, (1, 16, 32), (16, 32, 32), (1, 2, 1), strict=True
        ):
            layers += [
                eqx.nn.Conv2d(inputs, outputs, 3, stride, 1, use_bias=False, key=key),
                eqx.nn.BatchNorm(outputs, "batch", momentum=0.9, mode="batch"),
                eqx.nn.Lambda(jax.nn.relu),
            ]
        self.features, self.head = eqx.nn.Sequential(layers), eqx.nn.Linear(32, 10, key=last)

    def __call__(self, image, state):
        x, state = self.features(jnp.moveaxis(image, -1, 0), state)
        return self.head(x.mean((1, 2))), state


def predict(model, state, images):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(images, state)


def loss_fn(model, state, images, labels):
    logits, state = predict(model, state, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state


def train(policy, epochs):
    (x, y), (test_x, test_y) = load()
    model, state = eqx.nn.make_with_state(ConvNet)(jax.random.key(0))
    model = mpjax.with_policy(model, policy, rules={"head": "float32"})
    tx = mpjax.with_loss_scaling(optax.adamw(3e-3))
    opt_state = tx.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def train_step(model, state, opt_state, images, labels):
        grads, state = mpjax.grad(loss_fn, opt_state, has_aux=True)(model, state, images, labels)
        updates, opt_state = tx.update(grads, opt_state, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), state, opt_state

    for epoch in range(epochs):
        for batch in batches(x, y, epoch):
            model, state, opt_state = train_step(model, state, opt_state, *batch)

    weights = eqx.nn.inference_mode(model), state
    frozen = mpjax.for_inference(lambda w, x: predict(*w, x)[0], weights, test_x, policy=policy)
    accuracy = (frozen(test_x).argmax(-1) == test_y).mean()
    skipped = mpjax.scaling_metrics(opt_state).skipped_steps
    print(f"{policy} {accuracy:.1%} of held-out digits right, {skipped} steps skipped. {frozen}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", nargs="+", default=["float32", "mixed_float16"])
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()
    for policy in options.policy:
        train(policy, options.epochs)
