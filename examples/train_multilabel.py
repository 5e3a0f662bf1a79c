"""Multi-label classification with fp16 logits and an asymmetric loss in `full_precision`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import mpjax


@mpjax.full_precision
def asymmetric_loss(logits, labels):
    """In fp16, 1e-8 is zero, and one confident mistake makes this infinite."""
    p = jax.nn.sigmoid(logits)
    positive = labels * jnp.log(jnp.maximum(p, 1e-8))
    negative = (1 - labels) * p**4 * jnp.log(jnp.maximum(1 - p, 1e-8))
    return -(positive + negative).sum(-1).mean()


@jax.jit
def train_step(state, x, labels):
    def loss_fn(params):
        return asymmetric_loss(state.apply_fn({"params": params}, x), labels)

    loss, grads = mpjax.value_and_grad(loss_fn, state)(state.params)
    return state.apply_gradients(grads=grads), loss


def main():
    digits = load_digits()
    x, n = jnp.asarray(digits.data / 16, jnp.float32), digits.target
    labels = jnp.stack([n % 2 == 0, n > 4, n % 3 == 0, n == 7], -1).astype(jnp.int32)

    model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(4)])
    model = mpjax.with_policy(model, "params=float32,compute=float16,output=float16")
    tx = mpjax.with_loss_scaling(optax.adam(1e-2))
    state = TrainState.create(apply_fn=model.apply, tx=tx, **model.init(jax.random.key(0), x))
    for _ in range(200):
        state, loss = train_step(state, x[:1400], labels[:1400])

    logits = model.apply({"params": state.params}, x[1400:])
    print(f"loss {loss:.4f} ({loss.dtype}), logits {logits.dtype}")
    print(f"held-out labels right: {((logits > 0) == labels[1400:]).mean():.1%}")


if __name__ == "__main__":
    main()
