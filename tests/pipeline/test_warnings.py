"""A call warns of what stayed in fp32, and of nothing else."""

import warnings

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental import pallas
from support.helpers import dtypes_used

import mpjax

BF16, X = jnp.bfloat16, jnp.ones((16, 16))
KEY, OPTIONS = jax.random.key(0), "mixed_float8,attention=fused"


def messages(fn, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.eval_shape(lambda: fn(*args))
    return [str(each.message) for each in caught]


def product(a, b, within=lambda x: x):
    def kernel(a, b, out):
        out[...] = jnp.dot(within(a[...]), within(b[...])).astype(out.dtype)

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)(a, b)


def with_a_rule(fn):
    ruled = jax.custom_vjp(lambda a, b: fn(a, b))
    ruled.defvjp(lambda *args: (fn(*args), None), lambda _, g: (g, g))
    return ruled


@pytest.mark.parametrize(
    "kernel",
    [
        product,
        with_a_rule(product),
        jax.checkpoint(product),
        lambda a, b: product(a, b.astype(BF16)),
        lambda a, b: jax.lax.map(lambda a: product(a, b), a[None])[0],
    ],
)
def test_a_kernel_that_gets_float32_among_half_layers_is_named(kernel):
    (message,) = messages(mpjax.autocast(lambda x: kernel(x @ X, X), "mixed_bfloat16"), X)
    assert "Pallas" in message and "cast its operands to bfloat16" in message
    assert "test_warnings.py:" in message


def test_the_advice_makes_the_kernel_half():
    fn = mpjax.autocast(lambda x: product((x @ X).astype(BF16), X.astype(BF16)), "mixed_bfloat16")
    assert not messages(fn, X)
    assert dtypes_used(fn, X) == {"bf16"}


@pytest.mark.parametrize(
    "kernel",
    [
        mpjax.full_precision(product),
        lambda a, b: product(a, b, lambda x: x.astype(BF16)),
        lambda a, b: product(a.astype(BF16), b.astype(jnp.int8), lambda x: x.astype(jnp.float32)),
    ],
)
def test_a_kernel_that_has_chosen_its_dtype_is_not(kernel):
    assert not messages(mpjax.autocast(lambda x: kernel(x @ X, X), "mixed_bfloat16"), X)


class Linen(nn.Module):
    def setup(self):
        self.body, self.head = nn.Dense(16), nn.Sequential([nn.Dense(16), nn.Dense(16)])

    def __call__(self, x):
        return self.logits(self.body(x))

    def logits(self, x):
        return self.head(x)


class Layers:
    def __call__(self, x):
        return self.logits(self.body(x))

    def logits(self, x):
        return self.head(x)


class NNX(Layers, nnx.Module):
    def __init__(self):
        self.body, self.head = (nnx.Linear(16, 16, rngs=nnx.Rngs(n)) for n in range(2))


class Equinox(Layers, eqx.Module):
    body: eqx.nn.Linear
    head: eqx.nn.Linear


@pytest.mark.parametrize(
    "make",
    [
        lambda: mpjax.with_policy(Linen(), OPTIONS).bind(Linen().init(KEY, X)),
        lambda: mpjax.with_policy(NNX(), OPTIONS),
        lambda: mpjax.with_policy(Equinox(*[eqx.nn.Linear(16, 16, key=KEY)] * 2), OPTIONS),
    ],
    ids=["Linen", "NNX", "Equinox"],
)
def test_options_are_missed_in_a_model_and_not_in_its_parts(make):
    assert not messages(lambda x: make().head(x), X)
    assert not messages(lambda x: make().logits(x), X)
    attention, float8 = messages(lambda x: make()(x), X)
    assert "no attention to fuse" in attention and "no matmul of this call in fp8" in float8


def test_one_of_several_haiku_functions_is_a_part():
    def parts():
        body, head = hk.Linear(16), hk.Linear(16)
        return lambda x: head(body(x)), (body, head)

    plain = hk.multi_transform(parts)
    assert not messages(mpjax.with_policy(plain, OPTIONS).apply[1], plain.init(KEY, X), None, X)
