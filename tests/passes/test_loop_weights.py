"""Weight gradients that are taken after their loop."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.engine import BF16, FP16, KEY, W, outcomes, without
from support.helpers import (
    matmul_lines,
    normal,
    relative_error,
    residuals,
)

import mpjax


def recurrent(w, xs, **options):
    def turn(state, x):
        count, h = state
        h = jnp.tanh(h @ jnp.concatenate(w[:2], 1) + (w[2] @ x.T).T)
        return (count + 1, h), h

    (_, last), ys = lax.scan(turn, (0, jnp.zeros_like(xs[0])), jnp.tanh(xs @ w[2]), **options)
    return ys + last


WEIGHTS, SEQUENCE = [W[:, :8], W[:, 8:], W.T], normal(4, 7, 5, 16)


def test_a_recurrent_weights_gradient_is_one_matmul_after_the_loop():
    def in_every_turn():
        step = jax.grad(lambda w: mpjax.autocast(recurrent, BF16)(w, SEQUENCE).sum())
        lines = matmul_lines(step, WEIGHTS, platform="tpu")
        lines = [line for line in lines if "-> tensor<16x16xf32>" in line]
        return [line for line in lines if "7x" not in line], len(lines)

    assert in_every_turn() == ([], 3)
    with without("loop_weights"):
        assert len(in_every_turn()[0]) == 2


def summed(fn):
    return lambda w, xs: jnp.sum(fn(w, xs) ** 2)


TRANSFORMS = {
    "grad": lambda f: jax.grad(summed(f), (0, 1)),
    "of-one-weight": lambda f: lambda w, xs: jax.grad(lambda a: summed(f)([a, *w[1:]], xs))(w[0]),
    "of-the-inputs": lambda f: jax.grad(summed(f), 1),
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "hessian-product": lambda f: lambda *a: jax.jvp(jax.grad(summed(f), (0, 1)), a, a),
    "grad-of-grad": lambda f: jax.grad(lambda *a: summed(jax.grad(summed(f), 1))(*a), (0, 1)),
    "per-example": lambda f: (
        lambda w, xs: jax.vmap(jax.grad(summed(f)), (None, 1))(w, xs[:, :, None])
    ),
    "ensemble": lambda f: jax.grad(
        summed(lambda w, xs: jax.vmap(f, (0, None))([jnp.stack([a, -a]) for a in w], xs))
    ),
    "remat": lambda f: jax.grad(summed(jax.checkpoint(f))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.sampled(3)
def test_deferred_gradients_under_transformations(name):
    def fn(w, xs):
        return recurrent(w, xs, **({"reverse": True, "unroll": 2} if name == "grad" else {}))

    converted = mpjax.autocast(fn, FP16)
    assert outcomes("loop_weights", converted, WEIGHTS, SEQUENCE) == [None]
    actual, expected = (jax.jit(TRANSFORMS[name](f))(WEIGHTS, SEQUENCE) for f in (converted, fn))
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert relative_error(*pair) < 5e-3


def test_a_carry_that_is_also_an_unused_output():
    def fn(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(x + h @ w),) * 2, xs[0], xs)[0].sum()

    args = W, normal(1, 9, 4, len(W))
    gradient = jax.jit(jax.grad(mpjax.autocast(fn, BF16)))(*args)
    assert relative_error(gradient, jax.grad(fn)(*args)) < 0.03


def test_a_cell_saves_only_its_inputs():
    cell = nn.RNN(nn.OptimizedLSTMCell(16))
    apply, variables = mpjax.with_policy(cell, BF16).apply, cell.init(KEY, SEQUENCE)

    def copies():
        stacked = [x for x in residuals(apply, variables, SEQUENCE) if x.ndim == 3]
        return sum(x.size * x.dtype.itemsize for x in stacked) / (2 * SEQUENCE.size)

    assert copies() <= 7  # x, h and c in fp32, and h in half
    with without("loop_weights"):
        assert copies() > 7


def test_a_cell_that_runs_again_has_no_barriers():
    """They would keep XLA from fusing the slices of its merged matmuls."""
    cell = nn.RNN(nn.GRUCell(16))
    apply, variables = mpjax.with_policy(cell, BF16).apply, cell.init(KEY, SEQUENCE)
    step = jax.jit(jax.grad(lambda v: apply(v, SEQUENCE).sum())).trace(variables)
    assert "optimization_barrier" not in step.lower(lowering_platforms=("cuda",)).as_text()


def printing(w, xs):
    return lax.scan(lambda h, x: (jax.debug.print("") or jnp.tanh(h @ w[2] + x), None), xs[0], xs)[
        0
    ]


def changing(w, xs):
    return lax.scan(lambda c, x: ((c[0] @ c[1] + x, 0.9 * c[1]), None), (xs[0], w[2]), xs)[0][0]


@pytest.mark.parametrize(
    ("fn", "xs", "expected"),
    [
        (recurrent, normal(0, 3, 64, 16), ["each iteration's output is larger than the weight"]),
        (printing, SEQUENCE, ["the loop has side effects, or holds hijax values"]),
        (changing, SEQUENCE, []),
    ],
)
def test_look_alikes_of_recurrent_weights(fn, xs, expected):
    assert outcomes("loop_weights", mpjax.autocast(fn, BF16), WEIGHTS, xs) == expected


def test_a_recurrent_layer_exports_with_a_symbolic_length():
    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("turns, 5, 16"), jnp.float32)
    exported = jax.export.export(jax.jit(mpjax.autocast(recurrent, FP16)))(WEIGHTS, xs)
    assert relative_error(exported.call(WEIGHTS, SEQUENCE), recurrent(WEIGHTS, SEQUENCE)) < 5e-3
