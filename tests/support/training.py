"""A small Linen network with BatchNorm, and its train step."""

import flax.linen as nn
import jax
import optax
from flax.training import train_state

import mpjax
from support.helpers import normal

X, Y = normal(0, 16, 4, 4, 4), normal(1, 16, 4)


class Net(nn.Module):
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x, train=True):
        x = nn.Conv(8, (3, 3), use_bias=False, dtype="float32")(x)
        x = nn.BatchNorm(not train, momentum=0.5, axis_name=self.axis_name)(x)
        return nn.Dense(4, dtype="float32")(nn.gelu(nn.Dense(8)(nn.relu(x).mean((1, 2)))))


class TrainState(train_state.TrainState):
    batch_stats: dict


def new_state(policy="mixed_float16", axis_name=None):
    model = mpjax.with_policy(Net(axis_name), policy)
    tx = mpjax.with_loss_scaling(optax.adam(1e-2), initial_scale=2.0**10, axis_name=axis_name)
    return TrainState.create(
        apply_fn=model.apply, tx=tx, **jax.jit(model.init)(jax.random.key(0), X)
    )


def loss_and_grads(state, x, y, reduce=lambda loss: loss):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        out, new = state.apply_fn(variables, x, mutable="batch_stats")
        return reduce(optax.l2_loss(out, y).mean()), new["batch_stats"]

    return mpjax.value_and_grad(loss_fn, state, has_aux=True)(state.params)


def updated(state, grads, stats):
    return state.apply_gradients(grads=grads, batch_stats=stats)


def train_step(state, x, y):
    (loss, stats), grads = loss_and_grads(state, x, y)
    return updated(state, grads, stats), grads, loss
