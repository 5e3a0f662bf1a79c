"""Equinox's BatchNorm, and the other state that a model passes along."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.helpers import TOLERANCE, assert_identical, leaf_dtypes, normal, relative_error

import mpjax

KEY, X = jax.random.key(0), normal(0, 16, 4, 6, 6)
MODES = pytest.mark.parametrize("mode", ["ema", "batch"])


def convolving(mode, dtype=None):
    conv = eqx.nn.Conv2d(4, 8, 3, dtype=dtype, key=KEY)
    norm = eqx.nn.BatchNorm(8, "batch", momentum=0.5, dtype=dtype, mode=mode)
    return eqx.nn.Sequential([conv, norm, eqx.nn.Lambda(jnp.tanh)])


def run(model, state, x):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)


def fresh(state):
    return jax.tree.map(jnp.copy, state)


def statistics(state):
    return [leaf for leaf in jax.tree.leaves(state) if eqx.is_inexact_array(leaf)]


@MODES
@pytest.mark.parametrize("policy", ["bfloat16", "params=keep,compute=bfloat16"])
@pytest.mark.parametrize("state_first", [False, True])
@pytest.mark.sampled(3)
def test_a_half_batch_norm_becomes_float32(mode, policy, state_first):
    plain, x = convolving(mode, jnp.bfloat16), X.astype(jnp.bfloat16)
    model = mpjax.with_policy(plain, policy)
    state = eqx.nn.State(plain if state_first else model)
    y, state = eqx.filter_jit(run)(model, state, x)
    assert y.dtype == model.layers[0].weight.dtype == jnp.bfloat16
    assert leaf_dtypes((model.layers[1].weight, statistics(state))) == {"float32"}
    assert any((each.astype(jnp.bfloat16) != each).any() for each in statistics(state))


@MODES
def test_its_statistics_hold_what_float16_cannot(mode):
    norm, x = eqx.nn.BatchNorm(4, "batch", dtype=jnp.float16, mode=mode), 400 * X
    model, exact = mpjax.with_policy(norm, "float16"), eqx.nn.BatchNorm(4, "batch", mode=mode)
    y, state = run(model, eqx.nn.State(norm), x.astype(jnp.float16))
    expected, expected_state = run(exact, eqx.nn.State(exact), x)
    assert relative_error(y, expected) < 1e-3
    assert relative_error(statistics(state), statistics(expected_state)) < 1e-3


@MODES
@pytest.mark.parametrize("good_steps", [0, 2])
@pytest.mark.sampled(3)
def test_a_bad_batch_leaves_no_mark(mode, good_steps):
    model, state = eqx.nn.make_with_state(mpjax.with_policy(eqx.nn.Sequential, "mixed_float16"))(
        convolving(mode).layers
    )
    for _ in range(good_steps):
        _, state = run(model, state, X)
    y, after = run(model, fresh(state), X.at[0].set(1e6))
    assert not jnp.isfinite(y).any()
    assert_identical(after, state)


@MODES
def test_good_channels_go_on_beside_a_bad_one(mode):
    model = mpjax.with_policy(plain := eqx.nn.BatchNorm(4, "batch", mode=mode), "mixed_bfloat16")
    x = X.at[0, 1].set(jnp.inf)
    ours, theirs = (statistics(run(m, eqx.nn.State(m), x)[1]) for m in (model, plain))
    for new, unguarded, old in zip(ours, theirs, statistics(eqx.nn.State(plain)), strict=True):
        np.testing.assert_allclose(new, unguarded.at[1].set(old[1]), rtol=1e-6)


def test_a_batch_norm_that_is_put_in_later_or_wrapped_is_guarded():
    model = mpjax.with_policy(convolving("batch"), "mixed_float16")
    for norm in (convolving("ema").layers[1], mpjax.full_precision(convolving("ema").layers[1])):
        edited = eqx.tree_at(lambda m: m.layers[1], model, norm)
        _, state = run(edited, eqx.nn.State(edited), X.at[0].set(1e6))
        assert_identical(state, eqx.nn.State(edited))


@MODES
def test_for_inference_folds_it(mode):
    model, state = eqx.nn.make_with_state(convolving)(mode)
    model, state = eqx.nn.inference_mode(model), run(model, state, 3 * X + 1)[1]

    def serve(weights, x):
        return run(*weights, x)[0]

    frozen = mpjax.for_inference(serve, (model, state), X, policy="mixed_float16")
    assert [each.folded for each in frozen.batch_norms] == [True]
    for x in (X, X[:1]):
        assert 0 < relative_error(frozen(x), serve((model, state), x)) < TOLERANCE["mixed_float16"]


class Caching(eqx.Module):
    project: eqx.nn.Linear
    cache: eqx.nn.StateIndex
    casts: bool

    def __init__(self, dtype, cache_dtype, casts=False):
        self.project = eqx.nn.Linear(6, 6, dtype=dtype, key=KEY)
        self.cache, self.casts = eqx.nn.StateIndex(jnp.zeros((3, 6), cache_dtype)), casts

    def __call__(self, x, state):
        keys, key = state.get(self.cache), self.project(x)[None]
        keys = jnp.concatenate([keys[1:], key.astype(jnp.bfloat16) if self.casts else key])
        return keys @ x, state.set(self.cache, keys)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("policy", "dtype", "cache_dtype", "casts"),
    [
        ("mixed_bfloat16", jnp.bfloat16, jnp.bfloat16, False),
        ("mixed_bfloat16", jnp.float32, jnp.bfloat16, True),
        ("bfloat16", jnp.float32, jnp.float32, False),
    ],
)
def test_other_state_keeps_its_dtype(policy, dtype, cache_dtype, casts):
    plain, state = eqx.nn.make_with_state(Caching)(dtype, cache_dtype, casts)

    def decode(model):
        xs = X[0, 0].astype(dtype)
        return jax.lax.scan(lambda state, x: model(x, state)[::-1], fresh(state), xs)

    (cache, ys), expected = decode(mpjax.with_policy(plain, policy)), decode(plain)
    assert leaf_dtypes(cache) == {jnp.dtype(cache_dtype).name}
    assert ys.dtype == mpjax.get_policy(policy).output_dtype
    assert relative_error((cache, ys), expected) < 0.02
