"""Programs that look like those which `for_inference` rewrites, against the function itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.helpers import normal, relative_error

import mpjax

N = 4  # all sizes are equal, so that no mix-up of axes can show as an error
W = {
    "k": normal(0, N, N),
    "stack": normal(1, N, N, N, std=0.5),
    "conv": normal(2, N, N, N, N, std=0.2),
    "var": jnp.array([0.1, 0.5, 2.0, 9.0]),
    "mean": normal(3, N),
    "vars": 0.2 + normal(4, N, N) ** 2,
}
X, CUBE, IMAGES = normal(5, N, N), normal(6, N, N, N), normal(7, N, N, N, N)
A, B = np.arange(16, dtype=np.float32).reshape(N, N), np.ones((N, N), np.float32)


def freeze(fn, weights, *args):
    return mpjax.for_inference(fn, weights, *args, policy="mixed_float16")


def norm(w, y, axis=-1):
    shape = [N if n == axis % y.ndim else 1 for n in range(y.ndim)]
    return (y - w["mean"].reshape(shape)) * lax.rsqrt(w["var"]).reshape(shape)


def layer(w, x):
    return norm(w, x @ w["k"])


def conv(x, kernel, layout=("NHWC", "HWIO", "NHWC"), **groups):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout, **groups)


def scanned(w, x, reverse):
    def step(x, weights):
        kernel, var = weights
        return (jnp.tanh((x @ kernel) * lax.rsqrt(var)),) * 2

    return lax.scan(step, x, (w["stack"], w["vars"]), reverse=reverse)[1]


def nested_scans(w, x):
    def outer(x, rows):
        return lax.scan(lambda x, row: (jnp.tanh(x * jnp.exp(row) + rows[0]), None), x, rows)[0], x

    return lax.scan(outer, x, w["stack"], reverse=True)


def with_constant(constant):
    """A call that is not inlined, whose text does not show its constant."""
    add = jax.jit(lambda k: k + constant)
    return lambda k: lax.fori_loop(0, 2, lambda _, k: add(k), k)


class Shift:
    """Callbacks that print alike."""

    def __init__(self, by):
        self.by = by

    def __repr__(self):
        return "Shift"

    def __call__(self, k):
        return np.asarray(k) + np.float32(self.by)


def until_large(w, x):
    return lax.while_loop(lambda x: x.sum() < 9, lambda x: jnp.abs(x) + w["var"] / 4, x)


PROGRAMS = {
    "kernel-first": (lambda w, x: norm(w, w["k"] @ x, 0), X),
    "kernel-first-other-axis": (lambda w, x: norm(w, w["k"] @ x), X),
    "transposed-result": (lambda w, x: norm(w, (x @ w["k"]).T), X),
    "transposing-reshape": (lambda w, x: norm(w, lax.reshape(x @ w["k"], (N, N), (1, 0))), X),
    "transposed-twice": (lambda w, x: norm(w, norm(w, x @ w["k"]).transpose(2, 0, 1), 0).T, CUBE),
    "transposed-between": (lambda w, x: norm(w, (x @ w["k"] + w["mean"]).T), X),
    "unit-axes": (lambda w, x: norm(w, (x @ w["k"]).reshape(N, 1, N, 1), 2).squeeze(1), X),
    "regrouped": (lambda w, x: norm(w, (x @ w["k"]).reshape(2, N, 2), 1), X),
    "merged-and-split": (lambda w, x: norm(w, (x @ w["k"]).reshape(-1).reshape(N, N), 0), X),
    "broadcast-rows": (lambda w, x: layer(w, x) + lax.broadcast_in_dim(w["var"], (N, N), [0]), X),
    "broadcast-bias": (lambda w, x: norm(w, x @ w["k"] + jnp.broadcast_to(w["var"], x.shape)), X),
    "commuted": (lambda w, x: w["mean"] + lax.rsqrt(w["var"]) * (w["mean"] - x @ w["k"]), X),
    "reciprocal": (lambda w, x: jnp.sqrt(w["var"]) / (20 + x @ w["k"]), X),
    "two-axes": (lambda w, x: norm(w, layer(w, x), 0), X),
    "scalar-norm": (lambda w, x: (x @ w["k"]) / jnp.sqrt(w["var"].sum()), X),
    "scalar-result": (lambda w, x: (x[0] @ w["mean"]) / jnp.sqrt(w["var"].sum()), X),
    "batch-axis": (lambda w, x: norm(w, jnp.einsum("abi,bio->bao", x, w["stack"]), 0), CUBE),
    **{f"vmap-{n}": (jax.vmap(layer, (None, n), n), CUBE) for n in range(3)},
    **{
        f"vmap-kernel-{n}": (
            lambda w, x, n=n: jax.vmap(lambda k: layer({**w, "k": k}, x), n)(w["stack"]),
            X,
        )
        for n in range(3)
    },
    "vmap-convolution": (
        lambda w, x: jax.vmap(lambda k: norm(w, conv(x, k[None])))(w["conv"]),
        IMAGES,
    ),
    "channels-first": (
        lambda w, x: norm(w, conv(x, w["conv"], ("NCHW", "IOHW", "CNHW")), 0),
        IMAGES,
    ),
    "spatial-axis": (lambda w, x: norm(w, conv(x, w["conv"], ("NCHW", "OIHW", "NCHW"))), IMAGES),
    "batch-groups": (lambda w, x: norm(w, conv(x, w["conv"], batch_group_count=2)), IMAGES),
    "input-as-kernel": (lambda w, x: norm(w, conv(w["conv"], x)), IMAGES),
    "scans-both-ways": (lambda w, x: (scanned(w, x, True), scanned(w, x, False)), X),
    "nested-scans": (nested_scans, X),
    "padded-kernel": (lambda w, x: x @ jnp.pad(w["k"][1:], ((0, 1), (0, 0)), constant_values=3), X),
    "rows-and-columns": (
        lambda w, x: (x * (w["k"] + w["var"][None]), x * (w["k"] + w["var"][:, None])),
        X,
    ),
    "fold-on-two-axes": (
        lambda w, x: (layer(w, x), norm(w, jnp.einsum("bi,uoi->buo", x, w["k"][None]))),
        X,
    ),
    "transposing-broadcast": (
        lambda w, x: (x * w["k"], x * lax.broadcast_in_dim(w["k"], (N, 1, N), (2, 0))),
        X,
    ),
    "hidden-constants": (lambda w, x: [x * with_constant(c)(w["k"]) for c in (A, B)], X),
    "callbacks": (
        lambda w, x: [x * jax.pure_callback(Shift(n), X, w["k"]) for n in (1, 2)],
        X,
    ),
    "fill-value": (
        lambda w, x: jnp.take(w["k"], x, axis=0, mode="fill", fill_value=-1e9),
        jnp.array([0, 9]),
    ),
    "vmap-while": (jax.vmap(until_large, (None, 0)), X),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_computes_what_the_function_does(name):
    fn, x = PROGRAMS[name]
    results = freeze(fn, W, x)(x), jax.jit(fn)(W, x)
    for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
        assert relative_error(actual, expected) < 2e-3


def test_a_table_whose_rows_would_vanish_stays_float32():
    def fn(table, ids):
        return table[ids] / jnp.linalg.norm(table[ids], axis=-1, keepdims=True)

    table, ids = W["k"].at[1].mul(1e-7), jnp.array([0, 1])
    assert relative_error(freeze(fn, table, ids)(ids), fn(table, ids)) < 1e-3


def test_what_fits_one_dtype_is_not_taken_to_fit_another():
    def both(fn):
        return lambda *args: (mpjax.autocast(fn, "mixed_bfloat16")(*args), fn(*args))

    def look_up(w, ids):
        return (1e6 * w["k"])[ids]

    def amplified(w, x):
        return layer({**w, "var": 1e-12 * w["var"], "mean": 0 * w["mean"]}, x)

    for fn, x in ((look_up, jnp.array([0, 1])), (amplified, 1e-3 * X)):
        assert relative_error(freeze(both(fn), W, x)(x)[1], fn(W, x)) < 2e-3


def test_the_platform_is_chosen_where_the_model_runs():
    def on_weights(w, x):
        return x * lax.platform_dependent(w["k"], cpu=jnp.sin, default=jnp.cos)

    def on_inputs(w, x):
        return lax.platform_dependent(
            cpu=lambda: jnp.sin(jnp.tanh(x @ w["k"])), tpu=lambda: jnp.cos(jnp.tanh(x @ w["k"]))
        )

    for fn in (on_weights, on_inputs):
        assert relative_error(freeze(fn, W, X)(X), fn(W, X)) < 2e-3
    stored = jax.tree.leaves(freeze(on_weights, W, X))
    assert any(np.allclose(array, np.cos(W["k"])) for array in stored)
    text = jax.jit(freeze(on_inputs, W, X)).trace(X).lower(lowering_platforms=("tpu",)).as_text()
    assert ("stablehlo.cosine" in text, "stablehlo.sine" in text) == (True, False)


def test_static_arguments_that_are_equal_but_of_other_types():
    frozen, ids = freeze(lambda w, x, n: x * n, {}, jnp.arange(3), 2), jnp.arange(3)
    assert (frozen(ids, 2).dtype, frozen(ids, 2.0).dtype) == (jnp.int32, jnp.float32)
