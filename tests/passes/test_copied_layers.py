"""What is rounded depends on what a layer computes, and not on the file that it was written in."""

import importlib.util
import inspect
import shutil
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax
from support.engine import BF16, KEY
from support.helpers import assert_identical, normal, saved_bytes

import mpjax

X = normal(0, 2, 16, 8)
# The arguments of each layer in Linen, and in NNX.
LAYERS = {
    "GroupNorm": ((2,), (8, 2)),
    "LayerNorm": ((), (8,)),
    "RMSNorm": ((), (8,)),
    "Dense": ((8,), (8, 8)),
}
BRANCHES = {
    "added": lambda layer, y: layer(y),
    "gate": lambda layer, y: y * nn.sigmoid(layer(y)),
    "activated": lambda layer, y: nn.silu(layer(y)),
}


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    def load(layer):
        path = shutil.copy(inspect.getfile(layer), tmp_path)
        spec = importlib.util.spec_from_file_location(f"{layer.__module__}_copy", path)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return getattr(module, layer.__name__)

    return load


def in_linen(make, branch):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(8, 3)(x)
            for _ in range(2):
                x += branch(make(), nn.Conv(8, 3)(nn.silu(x)))
            return nn.Conv(4, 3)(nn.silu(x))

    model = mpjax.with_policy(Net(), BF16)
    # Random streams follow the names of classes, which a hand-written layer does not share.
    leaves, tree = jax.tree.flatten(jax.eval_shape(model.init, KEY, X))
    variables = tree.unflatten([normal(n, *x.shape, std=0.3) for n, x in enumerate(leaves)])
    return saved_bytes(model.apply, variables, X), jax.jit(model.apply)(variables, X)


def in_nnx(make, branch):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.convs = nnx.List([nnx.Conv(8, 8, 3, rngs=rngs) for _ in range(4)])
            self.layers = nnx.List([make(rngs) for _ in range(2)])

        def __call__(self, x):
            x = self.convs[0](x)
            for layer, conv in zip(self.layers, self.convs[1:3], strict=True):
                x += branch(layer, conv(nn.silu(x)))
            return self.convs[3](nn.silu(x))

    graph, state = nnx.split(mpjax.with_policy(Net(nnx.Rngs(0)), BF16))

    def apply(state, x):
        return nnx.merge(graph, state)(x)

    return saved_bytes(apply, state, X), jax.jit(apply)(state, X)


def branch_for(name):
    """A bias changes what is rounded only in a gate, and a scale wherever it is."""
    return BRANCHES["gate" if name == "Dense" else "added"]


@pytest.mark.parametrize("name", LAYERS)
def test_a_copy_of_a_linen_layer_is_converted_as_the_original(name, copy_of):
    def converted(layer):
        return in_linen(lambda: layer(*LAYERS[name][0]), branch_for(name))

    assert_identical(converted(copy_of(getattr(nn, name))), converted(getattr(nn, name)))


@pytest.mark.parametrize("name", LAYERS)
def test_a_copy_of_an_nnx_layer_is_converted_as_the_original(name, copy_of):
    def converted(layer):
        return in_nnx(lambda rngs: layer(*LAYERS[name][1], rngs=rngs), branch_for(name))

    layer = nnx.Linear if name == "Dense" else getattr(nnx, name)
    assert_identical(converted(copy_of(layer)), converted(layer))


class Norm(nn.Module):
    @nn.compact
    def __call__(self, x):
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return x * (lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale)


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_hand_written_norm_is_converted_as_the_stock_one(branch):
    assert_identical(in_linen(Norm, BRANCHES[branch])[1], in_linen(nn.RMSNorm, BRANCHES[branch])[1])
