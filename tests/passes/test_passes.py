"""Each pass misses a budget when it is off, and helpers change nothing."""

import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.engine import (
    ALL_HALF,
    BF16,
    CAUSAL,
    FP16,
    IMAGES,
    KERNEL,
    KEY,
    W,
    X,
    attention,
    checkpointed_stream,
    conv_stream,
    dense_stream,
    gradients,
    mlp,
    outcomes,
    pooled,
    relu_layers,
    scanned_stream,
    without,
)
from support.helpers import (
    counting_compilations,
    make_mesh,
    relative_error,
    saved_bytes,
)

import mpjax
from mpjax._src import pipeline
from mpjax._src.rewrite.editor import Pass

SCORES = 512 * 512 / X.size
# The pass, the policy, the program, its arguments, and a budget in half copies of its input.
BUDGETS = {
    "gelu": ("remat", BF16, mlp, (W, X), 3.1),
    "gelu-in-a-loop": (
        "remat",
        BF16,
        lambda w, x: lax.scan(lambda x, _: (mlp(w, x), None), x, length=2)[0],
        (W, X),
        6.1,
    ),
    "relu": ("selections", FP16, relu_layers, (W, X), 3.1),
    "max-pool": ("pools", BF16, pooled, (KERNEL, IMAGES), 2.4),
    "softmax": ("softmax", BF16, attention(jax.nn.softmax), (W, X), SCORES + 3.1),
    "jitted-softmax": ("softmax", FP16, attention(jax.jit(jax.nn.softmax)), (W, X), SCORES + 3.1),
    "softmax-under-vmap": (
        "softmax",
        BF16,
        attention(lambda s: jax.vmap(jax.nn.softmax, 1)(s.T)),
        (W, X),
        SCORES + 3.1,
    ),
    "softmax-where": (
        "softmax",
        BF16,
        attention(lambda s: jax.nn.softmax(s, where=CAUSAL)),
        (W, X),
        1.5 * SCORES + 3.1,
    ),
    "convolutional-stream": ("streams", ALL_HALF, conv_stream, (KERNEL, IMAGES), 12.5),
    "dense-stream": ("streams", ALL_HALF, dense_stream, (W, X), 11.8),
    "scanned-stream": ("boundaries", ALL_HALF, scanned_stream, (W, X), 9.7),
    "checkpointed-stream": ("boundaries", ALL_HALF, checkpointed_stream, (W, X), 6.2),
}


@pytest.mark.parametrize(("name", "policy", "fn", "args", "budget"), BUDGETS.values(), ids=BUDGETS)
def test_budget_of_saved_bytes(name, policy, fn, args, budget):
    def copies():
        return saved_bytes(mpjax.autocast(fn, policy), *args) / (2 * args[1].size)

    assert copies() <= budget
    with without(name):
        assert copies() > budget
    tolerance = 0.04 if policy == FP16 else 0.1  # ReLU's kinks move, and whole gradients with them
    assert (
        relative_error(gradients(mpjax.autocast(fn, policy), *args), gradients(fn, *args))
        < tolerance
    )


@pytest.mark.parametrize(
    "layers",
    [
        lambda w, x: jax.jit(jnp.matmul)(jax.nn.gelu(jax.jit(lambda a, b: a @ b)(x, w) + w[0]), w),
        lambda w, x: jax.jit(lambda w, x: jax.nn.gelu(w[0] + x @ w))(w, x) @ w,
        lambda w, x: jax.jit(mlp)(w, x),
    ],
)
def test_helpers_and_the_order_of_operands_change_nothing(layers):
    def lowered(fn):
        step = jax.grad(lambda *a: mpjax.autocast(fn, BF16)(*a).sum())
        return jax.jit(step).lower(W, X).as_text().count("stablehlo.reduce_precision")

    converted, plain = (mpjax.autocast(fn, BF16) for fn in (layers, mlp))
    assert saved_bytes(converted, W, X) == saved_bytes(plain, W, X)
    assert lowered(layers) == lowered(mlp) == 1


def test_a_jitted_model_runs_as_one_program_when_called_eagerly():
    model = mpjax.autocast(jax.jit(lambda w, x, t: t * mlp(w[:7, :7], x[:3, :7])), BF16)
    with counting_compilations() as compilations:
        first = model(W, X, 1.0)
    assert len(compilations) == 1
    with counting_compilations() as compilations:
        second = model(W, X, 3.0)
    assert not compilations
    assert relative_error(second, 3 * first) < 1e-6


def test_a_jitted_helper_keeps_its_constants_and_shardings():
    mesh = make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("d"))
    helper, placed = jax.jit(lambda x: x @ W), jax.jit(lambda x: x @ W, out_shardings=sharding)

    def fn(x):
        return placed(lax.map(helper, x.reshape(2, -1, 16)).reshape(x.shape))

    assert mpjax.autocast(fn, BF16)(X).sharding == sharding
    assert relative_error(gradients(mpjax.autocast(fn, BF16), X), gradients(fn, X)) < 0.01


def test_remat_leaves_effects_and_random_numbers_alone():
    calls = []

    def fn(w, x):
        hidden = jnp.tanh(x @ w) * jax.random.normal(KEY, x.shape)
        jax.debug.callback(lambda: calls.append(None))
        return (jnp.exp(hidden) @ w).sum()

    step = jax.jit(jax.grad(mpjax.autocast(fn, BF16)))
    jax.block_until_ready(step(W, X))
    jax.effects_barrier()
    assert len(calls) == 1
    assert str(jax.make_jaxpr(step)(W, X)).count("name=_normal_real") == 1


def test_the_manuals_pass_needs_one_file_and_one_line(monkeypatch):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    exec(
        re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], module := {"__name__": "passes.log"}
    )
    fn = mpjax.autocast(lambda x: jnp.log(jnp.exp(x)), BF16)
    assert jnp.isinf(fn(jnp.array(100.0)))
    monkeypatch.setattr(pipeline, "PASSES", (Pass("log", module["run"]), *pipeline.PASSES))
    assert fn(jnp.array(100.0)) == 100
    assert outcomes("log", fn, X) == [None]
