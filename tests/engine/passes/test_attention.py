"""Softmax and attention, whose axes `vmap` moves."""

import jax
import pytest
from flax import nnx
from support.helpers import normal, relative_error

import mpjax

half = mpjax.autocast(policy="mixed_bfloat16")


@pytest.mark.parametrize("shape", [(2, 16, 32), (4, 4, 32), (8, 8, 64)])
def test_attention_without_a_mask(shape):
    model = nnx.MultiHeadAttention(shape[-1] // 8, shape[-1], decode=False, rngs=nnx.Rngs(0))
    x = normal(0, *shape)
    assert relative_error(mpjax.with_policy(model, "mixed_bfloat16")(x), model(x)) < 0.02


@pytest.mark.parametrize("in_axes", [1, 2, (1, 0)])
def test_softmax_under_vmap(in_axes):
    fn = jax.vmap(lambda scores, v: jax.nn.softmax(scores) @ v, in_axes)
    args = normal(0, 8, 8, 8), normal(1, 8, 8, 8)
    assert relative_error(half(fn)(*args), fn(*args)) < 0.02
