"""The sums in the backward pass are fp32, for half parameters too."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from support.engine import without
from support.helpers import (
    assert_identical,
    dtypes_used,
    make_mesh,
    normal,
    relative_error,
    residuals,
)
from support.oracle.interpreter import evaluate

import mpjax

KEEP, BF16 = "params=keep,compute=bfloat16", jnp.bfloat16
SCALING = mpjax.with_loss_scaling(optax.sgd(0.1), initial_scale=1.0).init(jnp.zeros(1))
TOKENS = np.arange(4096) % 2
TABLE, X = normal(0, 2, 8).astype(BF16), (1 + normal(1, 4096, 8, std=0.1)).astype(BF16)


def layer(x):
    return x @ jnp.eye(8, dtype=x.dtype)


def chunks(w, x):
    return lax.map(lambda chunk: chunk @ w.T, x.reshape(-1, 4, 8))


def carried(w, x):
    @jax.checkpoint
    def turn(w, chunk):
        return jax.jit(lambda w: (w, chunk @ w.T))(w)

    return lax.scan(turn, w, x.reshape(-1, 4, 8))[1]


READS = {
    "embedding": lambda w, x: w[TOKENS],
    "take": lambda w, x: jnp.take(w, TOKENS, axis=0),
    "bias": lambda w, x: layer(x) + w[0],
    "scale": lambda w, x: layer(x) * w[0],
    "broadcast": lambda w, x: jnp.broadcast_to(w, (4096, 2, 8)),
    "scan": chunks,
    "carried": carried,
    "positions": lambda w, x: layer(x.reshape(32, 64, 2, 8)) + w[jnp.arange(2)],
    "projected-bias": lambda w, x: layer(x.reshape(32, 128, 8)) + layer(w)[0],
    "floor": lambda w, x: jnp.maximum(w[0] + 8, x.reshape(32, 128, 8)),
    "scan-in-a-checkpoint": jax.checkpoint(chunks),
    "nested-scans": lambda w, x: lax.map(lambda x: chunks(w, x), x.reshape(512, 8, 8)),
    "fori_loop": lambda w, x: lax.fori_loop(0, 999, lambda n, s: s + w @ x[n], jnp.zeros(2)),
}


def error_of(fn, exact, gradient=jax.grad):
    def summed(fn):
        return lambda w, x: fn(w, x).astype(jnp.float32).sum()

    expected = jax.grad(summed(exact))(*optax.tree.cast((TABLE, X), jnp.float32))
    return relative_error(jax.jit(gradient(summed(fn)))(TABLE, X), expected)


@pytest.mark.parametrize("name", READS)
@pytest.mark.sampled(2)
def test_a_half_weights_gradient_is_rounded_once(name):
    fn = READS[name]
    assert error_of(mpjax.autocast(fn, KEEP), fn) < 2**-8
    assert error_of(mpjax.autocast(fn, KEEP), fn, lambda f: mpjax.grad(f, SCALING)) < 2**-8
    assert_identical(jax.jit(mpjax.autocast(fn, KEEP))(TABLE, X), jax.jit(fn)(TABLE, X))


@pytest.mark.parametrize("name", ["embedding", "scan"])
def test_without_the_pass_it_stalls(name):
    with without("sums"):
        assert error_of(mpjax.autocast(READS[name], KEEP), READS[name]) > 0.2


@pytest.mark.parametrize(
    "read", [lambda w: w @ jnp.ones(8, BF16), lambda w: w * jnp.ones(8)], ids=["half", "promoted"]
)
def test_a_weight_that_a_python_loop_reads_in_every_turn(read):
    def fn(w):
        return sum(1.0078125 * read(w).astype(jnp.float32) for _ in range(100)).sum()

    (gradient,) = evaluate(jax.make_jaxpr(jax.grad(mpjax.autocast(fn, KEEP)))(TABLE), [TABLE])
    assert (gradient == 101).all()  # the nearest to 100.78


def test_a_row_that_a_later_vmap_looks_up():
    row = jax.vmap(mpjax.autocast(lambda w, n: w[n].astype(jnp.float32), KEEP), (None, 0))
    assert (jax.grad(lambda w: row(w, jnp.asarray(TOKENS)).sum())(TABLE) == 2048).all()


def test_a_scan_of_symbolic_length():
    def fn(w, x):
        return lax.map(lambda row: w @ row, x)

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), BF16)
    exported = jax.export.export(jax.jit(mpjax.autocast(fn, KEEP)))(TABLE, rows)
    assert_identical(exported.call(TABLE, X[:5]), fn(TABLE, X[:5]))


def test_a_tied_embedding_with_explicit_shardings():
    def fn(w, tokens):
        return (w.at[tokens].get(out_sharding=jax.P("d")) @ w.T).astype(jnp.float32).sum()

    with jax.set_mesh(make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
        table, tokens = jax.reshard(TABLE, jax.P()), jax.reshard(jnp.asarray(TOKENS), jax.P("d"))
        actual = jax.jit(jax.grad(mpjax.autocast(fn, KEEP)))(table, tokens)
        expected = jax.jit(jax.grad(fn))(table.astype(jnp.float32), tokens)
    assert relative_error(actual, expected) < 2**-6


def test_a_bias_under_a_later_vmap_is_summed_in_fp32():
    mapped = jax.vmap(mpjax.autocast(READS["bias"], KEEP), (None, 0))
    step = jax.grad(lambda w: mapped(w, X).astype(jnp.float32).sum())
    sums = [x for x in jax.jit(step).lower(TABLE).as_text().splitlines() if "stablehlo.reduce" in x]
    assert [line for line in sums if "4096x" in line and "f32" in line]
    assert not [line for line in sums if "4096x" in line and "bf16" in line]


@pytest.mark.parametrize("policy", [KEEP, "bf16"])
def test_stock_embeddings(policy):
    def loss(apply):
        return lambda weights: apply(weights, TOKENS).astype(jnp.float32).sum()

    linen = mpjax.with_policy(nn.Embed(2, 8, param_dtype=BF16), policy)
    model = mpjax.with_policy(nnx.Embed(2, 8, param_dtype=BF16, rngs=nnx.Rngs(0)), policy)
    cases = [(linen.apply, {"params": {"embedding": TABLE}}), (lambda m, x: m(x), model)]
    for apply, weights in cases:
        plain_grad = nnx.grad if weights is model else jax.grad
        for grad in (plain_grad, lambda fn: mpjax.grad(fn, SCALING)):
            (gradient,) = jax.tree.leaves(grad(loss(apply))(weights))
            assert (gradient == 2048).all()


def test_no_fp32_copy_is_saved_or_computed():
    def fn(w, x):
        return chunks(w, w[TOKENS] + layer(x) * w[0])

    converted = mpjax.autocast(fn, KEEP)
    assert all(
        x.dtype != jnp.float32 for x in residuals(converted, TABLE, X) if x.size > TABLE.size
    )
    optimized = jax.jit(converted).lower(TABLE, X).compile().as_text()
    assert optimized.count(" gather(") == 1


def test_a_result_with_many_readers_is_still_saved_in_half():
    def fn(w, x):
        y = x @ w
        return sum(each(y) @ w for each in (jax.nn.gelu, jnp.tanh, jax.nn.silu))

    w, x = normal(0, 8, 8), normal(1, 64, 8)
    saved = residuals(mpjax.autocast(fn, "mixed_bfloat16"), w, x)
    assert {y.dtype for y in saved if y.size == x.size} == {jnp.dtype(BF16)}


TURNS = 1024


def _over_tokens(cell, x):
    """All turns are alike, so each adds the same term to the cotangent of what they share."""
    return lax.map(cell, jnp.broadcast_to(x, (TURNS, *x.shape))).mean(0)


def _layers(w, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, jnp.stack([w, w.T]))[0]


def _beside(context, h):
    return jnp.concatenate([context, jnp.tanh(h)], axis=-1)


_with_a_rule = jax.custom_jvp(lambda w, c: jnp.tanh(c @ w))
_with_a_rule.defjvp(lambda args, tangents: jax.jvp(_with_a_rule.fun, args, tangents))

SHARED = {
    "weight": lambda w, c, h: jnp.tanh(h @ w),
    "product": lambda w, c, h: jnp.tanh(c @ w + h) @ w,
    "result": lambda w, c, h: jax.checkpoint(jnp.matmul)(c, w),
    "stream": lambda w, c, h: jnp.tanh((s := c + c @ w) + jnp.tanh(s @ w + h) @ w) @ w,
    "rectified": lambda w, c, h: jax.nn.relu(c + 4) @ (h @ w).T / 8,
    "concatenated": lambda w, c, h: jnp.tanh(_beside(c, h @ w) @ jnp.concatenate([w, w])),
    "softmax": lambda w, c, h: jnp.tanh(jax.nn.softmax(c @ c.T / 2) @ h @ w),
    "inner loop": lambda w, c, h: jnp.tanh(_layers(w, c) * h @ w),
    "table": lambda w, c, h: jnp.tanh(jnp.tanh(jax.jit(lambda c: c + np.eye(8))(c) @ w) * h @ w),
    "rule": lambda w, c, h: jnp.tanh(_with_a_rule(w, c) * h @ w),
    "attention": lambda w, c, h: jax.nn.softmax((h @ w) @ c.T / 8) @ c,
    "stack": lambda w, c, h: _layers(w, h),
}


def _penalty_error(model, converted):
    def gradient(fn):
        def penalty(w, x):
            return jnp.sum(jax.grad(lambda x: jnp.sum(fn(w, x) ** 2))(x) ** 2)

        return jax.jit(jax.grad(penalty))(normal(2, 8, 8, std=0.3), normal(3, 8, 8))

    return relative_error(gradient(converted), gradient(model))


@pytest.mark.parametrize(
    "policy", ["mixed_bfloat16", "mixed_bfloat16,activations=half,attention=fused"]
)
@pytest.mark.parametrize("name", SHARED)
@pytest.mark.filterwarnings("ignore:mpjax found (no )?attention")
def test_a_second_derivative_of_what_all_turns_of_a_loop_share(name, policy):
    def model(w, x):
        context = x @ w
        return _over_tokens(lambda h: SHARED[name](w, context, h), x) @ w

    assert _penalty_error(model, mpjax.autocast(model, policy)) < 0.03


def _projecting(name):
    """A cell that projects its context itself, which JAX then hoists out of the loop."""
    return lambda w, x, h: SHARED[name](w, jnp.tanh(x @ w), h) @ w


@pytest.mark.sampled(7)
@pytest.mark.parametrize(
    ("policy", "between"), [("mixed_bfloat16", jax.jit), ("fast_bfloat16", lambda fn: fn)]
)
@pytest.mark.parametrize("name", SHARED)
def test_a_second_derivative_of_a_loop_around_the_policy(name, policy, between):
    def model(cell):
        return between(lambda w, x: _over_tokens(lambda h: cell(w, x, h), x))

    converted = model(between(mpjax.autocast(_projecting(name), policy)))
    jax.eval_shape(converted, normal(2, 8, 8), normal(3, 8, 8))  # a trace for `jit` to reuse
    assert _penalty_error(model(_projecting(name)), converted) < 0.03


@pytest.mark.parametrize("order", ["grad, loop", "loop, grad"])
def test_a_gradient_in_or_of_a_loop_keeps_its_matmuls_and_residuals_in_bfloat16(order):
    fn = mpjax.autocast(lambda x: (jnp.tanh(x @ x.T) @ x).sum(), "mixed_bfloat16")
    around = {
        "grad": lambda fn: lambda x: jax.grad(fn)(x).sum(),
        "loop": lambda fn: lambda x: lax.map(fn, jnp.stack([x, x])).sum(),
    }
    for name in reversed(order.split(", ")):
        fn = around[name](fn)
    x = normal(0, 32, 8)
    assert dtypes_used(fn, x) == {"bf16"}
    text = jax.jit(fn).lower(x).as_text()
    assert "tensor<2x32x32xf32>" not in text and "stablehlo.abs" not in text  # nothing is scaled
