"""Random programs against a reference that rounds at matmuls and nowhere else."""

import random

import jax
import jax.numpy as jnp
import pytest
from helpers import HALF_POLICIES, SHORT, dtypes_used, normal, relative_error
from jax import lax

import mpjax

WIDTH = 8


def rounding_matmul(half):
    def rounded(x):
        return x.astype(half).astype(jnp.float32)

    @jax.custom_vjp
    def matmul(a, b):
        return rounded(rounded(a) @ rounded(b))

    def backward(saved, g):
        a, b = map(rounded, saved)
        return rounded(rounded(g) @ b.T), a.T @ rounded(g)

    matmul.defvjp(lambda a, b: (matmul(a, b), (a, b)), backward)
    return matmul


def normalised(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-6)


# Each takes (matmul, weight, the latest value, an earlier value).
STEPS = [
    lambda mm, w, x, y: mm(x, w),
    lambda mm, w, x, y: jax.nn.gelu(mm(x, w) + w[0]),
    lambda mm, w, x, y: jax.nn.relu(mm(x, w) + w[1]),
    lambda mm, w, x, y: jax.nn.relu(mm(x, w) + y),
    lambda mm, w, x, y: jax.nn.silu(mm(x, w)) * jnp.tanh(mm(y, w.T)),
    lambda mm, w, x, y: mm(jax.nn.softmax(mm(x, y.T) / WIDTH), y),
    lambda mm, w, x, y: y + mm(normalised(x), w),
    lambda mm, w, x, y: (x + 3000.0) - (3000.0 - y),
    lambda mm, w, x, y: jnp.sin(x) + jnp.log(jax.nn.softmax(y) + 1e-12) / 4,
    lambda mm, w, x, y: jnp.cumsum(x, 0) / 4,
]
WRAPPERS = [
    lambda f: f,
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda w, x, y: lax.cond(jnp.isfinite(x).all(), f, lambda w, x, y: y, w, x, y),
    lambda f: lambda w, x, y: lax.scan(lambda c, _: (f(w, c, y), None), x, length=2)[0],
]


def generate(seed, matmul):
    rng = random.Random(seed)
    plan = [(rng.choice(STEPS), rng.choice(WRAPPERS), rng.randrange(n + 1)) for n in range(6)]

    def program(weights, x):
        values = [matmul(x, weights[-1])]
        for (step, wrapper, earlier), w in zip(plan, weights, strict=False):
            apply = wrapper(lambda w, x, y, step=step: step(matmul, w, x, y))
            values.append(apply(w, values[-1], values[earlier]))
        return jnp.sum(values[-1] * normal(1, *x.shape)), values[-1]

    return program


@pytest.mark.parametrize("seed", range(24))
def test_program_matches_the_reference(seed):
    policy = HALF_POLICIES[seed % 2]
    half = mpjax.get_policy(policy).compute_dtype
    args = (
        [normal(seed + n, WIDTH, WIDTH, std=WIDTH**-0.5) for n in range(7)],
        normal(99, 12, WIDTH),
    )
    converted = jax.grad(mpjax.autocast(generate(seed, jnp.matmul), policy), has_aux=True)
    reference = jax.grad(generate(seed, rounding_matmul(half)), has_aux=True)
    (grads, out), (expected_grads, expected) = jax.jit(converted)(*args), jax.jit(reference)(*args)
    spacing = float(jnp.finfo(half).eps)
    assert relative_error(out, expected) < spacing
    assert relative_error(grads, expected_grads) < 2 * spacing
    assert dtypes_used(converted, *args) == {SHORT[policy]}
