"""The judge of the stock layers and the generated programs is itself right, and can say no."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.helpers import HALF_POLICIES, normal
from support.oracle.comparison import check
from support.oracle.interpreter import evaluate

import mpjax

ARGS = normal(0, 6, 6, std=0.4), normal(1, 6, 6, 6)


def test_the_interpreter_agrees_with_xla():
    def fn(w, x):
        x = lax.conv_general_dilated(x, w.reshape(6, 3, 2), (2,), [(2, -1)], (2,), (3,), None, 2)
        x = lax.scan(lambda h, x: (jnp.tanh(w @ h + x),) * 2, x[0], x, reverse=True)[1]
        x = lax.cond(x[0, 0, 0] > 0, jax.nn.gelu, jax.nn.softmax, x[::2, ::-1])
        return jnp.sum(jnp.einsum("abc,dba->cda", x, x.T) ** 2)

    def program(w, x):
        edges = x * 10.0 ** np.arange(-7, 11, 3, dtype=np.float32)
        rounded = [lax.reduce_precision(edges, *bits) for bits in [(5, 10), (8, 7)]]
        return jax.value_and_grad(fn, (0, 1))(w, x), rounded

    results = evaluate(jax.make_jaxpr(program)(*ARGS), ARGS)
    for actual, expected in zip(results, jax.tree.leaves(jax.jit(program)(*ARGS)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6, strict=True)


def attention(softmax=jax.nn.softmax, precision=None):
    return lambda w, x: (jnp.matmul(softmax(x @ w), x, precision=precision), ())


def softmax_with_half_a_derivative(x):
    return jnp.exp(x) / lax.stop_gradient(jnp.exp(x).sum(-1, keepdims=True))


@pytest.mark.parametrize("policy", HALF_POLICIES)
@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (attention(lambda x: jax.nn.softmax(x, 1)), "off by"),
        (attention(lambda x: 1.05 * jax.nn.softmax(x)), "off by"),
        (attention(lambda x: jax.nn.softmax(x) * np.nan), "off by nan"),
        (attention(softmax_with_half_a_derivative), "gradient.*off by"),
        (attention(precision="highest"), "operands in.*f32"),
    ],
    ids=["axis", "factor", "nan", "derivative", "dtype"],
)
def test_a_wrong_conversion_is_refused(wrong, complaint, policy):
    check(attention(), mpjax.autocast(attention(), policy), ARGS, policy)
    with pytest.raises(AssertionError, match=complaint):
        check(attention(), mpjax.autocast(wrong, policy), ARGS, policy)
