"""Softmax and attention, whose axes `vmap` moves."""

import jax
import jax.numpy as jnp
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


def test_the_gradients_of_a_rows_scores_cancel():
    """Or a large bias that all keys share would get a gradient of noise."""
    scores, v, y = 3 * normal(0, 4, 256, 256), normal(1, 4, 256, 32), normal(2, 4, 256, 32)
    attend = half(lambda scores, v: jax.nn.softmax(scores) @ v)
    gradient = jax.jit(jax.grad(lambda scores, v, y: jnp.vdot(attend(scores, v), y)))(scores, v, y)
    assert abs(gradient.sum(-1)).max() < 1e-4
