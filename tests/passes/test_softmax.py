"""The softmaxes that the engine replaces, and the look-alikes that it must not."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.engine import CAUSAL, FP16, KEPT, W, X, attention, gradients, outcomes
from support.helpers import (
    relative_error,
)

import mpjax


def written_out(total):
    def softmax(s):
        weights = jnp.exp(s - lax.stop_gradient(s.max(-1, keepdims=True)))
        return weights / total(weights)

    return softmax


def masked_twice(s):
    weights = jnp.exp(s - s.max(-1, keepdims=True))
    return jnp.where(CAUSAL, weights / jnp.where(CAUSAL.T, weights, 0).sum(-1, keepdims=True), 0)


def filled(s):
    weights = jnp.exp(s - s.max(-1, keepdims=True))
    return jnp.where(CAUSAL, weights / jnp.where(CAUSAL, weights, 0).sum(-1, keepdims=True), 0.5)


def shifted_by_column(s):
    weights = jnp.exp(s - lax.stop_gradient(s.mean(0, keepdims=True) + s[:1]))
    return weights / weights.sum(-1, keepdims=True)


SOFTMAXES = {
    "written-out": (written_out(lambda e: e.sum(-1, keepdims=True)), True),
    "dropout": (lambda s: jax.nn.softmax(s) * (KEPT / 0.9), False),
    "dropout-by-where": (lambda s: jnp.where(KEPT, jax.nn.softmax(s) / 0.9, 0), False),
    "a-row-masked-whole": (lambda s: jax.nn.softmax(s, where=CAUSAL.at[3].set(False)), True),
    "sum-over-another-axis": (written_out(lambda e: e.sum(0)[:, None]), False),
    "sum-spread-along-another-axis": (written_out(lambda e: e.sum(-1)[None]), False),
    "sum-of-another-value": (written_out(lambda e: (2 * e).sum(-1, keepdims=True)), False),
    "sum-plus-one": (written_out(lambda e: 1 + e.sum(-1, keepdims=True)), False),
    "shifted-by-column": (shifted_by_column, False),
    "two-masks": (masked_twice, False),
    "another-fill": (filled, False),
    "read-by-a-logarithm": (lambda s: (p := jax.nn.softmax(s)) + 1e-3 * jnp.log(p), False),
    "in-an-island": (mpjax.full_precision(jax.nn.softmax), False),
}


@pytest.mark.parametrize(("softmax", "fires"), SOFTMAXES.values(), ids=SOFTMAXES)
def test_softmax_and_its_look_alikes(softmax, fires):
    fn, args = attention(softmax), (W / 2, X)
    converted = mpjax.autocast(fn, FP16)
    assert (None in outcomes("softmax", converted, *args)) == fires
    actual, expected = gradients(converted, *args), gradients(fn, *args)
    assert relative_error(*jax.tree.map(jnp.nan_to_num, (actual, expected))) < 5e-3
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(actual))


def test_a_rule_of_the_models_own_on_one_of_jaxs_functions_is_kept():
    custom = jax.custom_jvp(jax.nn.relu)
    custom.defjvps(lambda tangent, *_: tangent / 64)
    fn = attention(custom)
    assert (
        relative_error(gradients(mpjax.autocast(fn, FP16), W, X)[0], gradients(fn, W, X)[0]) < 5e-3
    )
