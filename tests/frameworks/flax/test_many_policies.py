"""A model of many layers, each with a policy of its own, traces in linear time."""

import cProfile
import functools
import pstats

import flax.linen as nn
import jax
import pytest
from flax import nnx
from support.helpers import dense, normal

import mpjax

BF16, KEY, X, W = "mixed_bfloat16", jax.random.key(0), normal(0, 8, 8), dense(1, 8, 8)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("notes", "input", x)
        return x @ self.param("kernel", lambda _: W)


class Stack(nn.Module):
    count: int
    step: callable

    @nn.compact
    def __call__(self, x):
        for _ in range(self.count):
            x = self.step(self, x)
        return x


def wrapped(_, x):
    return mpjax.with_policy(Layer, BF16)()(x)


def autocast(parent, x):
    return mpjax.autocast(lambda x: Layer(parent=parent)(x), BF16)(x)


def applying(count, step=wrapped, mutable=False):
    variables = {"params": {f"Layer_{n}": {"kernel": W} for n in range(count)}}
    return functools.partial(Stack(count, step).apply, variables, mutable=mutable)


def in_nnx(count, wrap):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(*(wrap(nnx.Linear(8, 8, rngs=rngs), BF16) for _ in range(count)))


MODELS = {
    "mutable": functools.partial(applying, mutable=True),
    "apply": applying,
    "init": lambda count: functools.partial(Stack(count, wrapped).init, KEY),
    "autocast in Linen": functools.partial(applying, step=autocast, mutable=True),
    "NNX": functools.partial(in_nnx, wrap=mpjax.with_policy),
    "autocast in NNX": functools.partial(in_nnx, wrap=mpjax.autocast),
    "nested in NNX": lambda count: mpjax.autocast(in_nnx(count, mpjax.with_policy), BF16),
}


@pytest.mark.sampled(len(MODELS))
@pytest.mark.parametrize("model", MODELS)
def test_a_layer_costs_the_same_in_a_larger_model(model):
    def calls_per_layer(count):
        """A count that does not depend on the machine's load."""
        fn, profile = MODELS[model](count), cProfile.Profile()
        profile.runcall(jax.eval_shape, lambda x: fn(x), X)
        return pstats.Stats(profile).total_calls / count

    calls_per_layer(1)
    assert calls_per_layer(60) < 1.1 * calls_per_layer(10)
