"""Each gradient and each row is judged by itself, and those that are only noise raise no alarm."""

import re

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from support.helpers import dense, normal, relative_error

import mpjax
from mpjax._src.audit import advice
from mpjax._src.audit.comparison import Baseline
from mpjax._src.audit.program import AuditedCall

BF16, FP16, KEY = "mixed_bfloat16", "mixed_float16", jax.random.key(0)
X, W = normal(0, 32, 32), dense(1, 32, 32)
slow = pytest.mark.slow


def spoilt(w, x, offset=300.0):
    """`x @ w`, and rounding leaves little of it if the offset is large."""
    return (x + offset) @ w - offset * w.sum(0)


def stated_error(line):
    return float(re.search(r"off by ([\d,.]+)%", line)[1].replace(",", "")) / 100


def assert_sound(report):
    assert (report.advice, report.verdict[:28]) == ([], "This conversion looks sound.")


def two_branches(large, small, x=X):
    return jnp.mean((x @ large) ** 2) + 1e-4 * jnp.mean(spoilt(small, x) ** 2)


def test_a_small_wrong_gradient_is_named_with_its_error_and_its_cause():
    def loss(p):
        return two_branches(p["large"], p["<b>\x1b[2J"])

    converted, params = mpjax.autocast(loss, BF16), {"large": W, "<b>\x1b[2J": W.T}
    report = mpjax.audit(converted, params)
    (line,) = report.advice
    assert report.gradient_error < 0.02 and report.verdict.startswith("Check")
    assert line.startswith("The gradient of <b>\x1b[2J is off by")
    errors = jax.tree.map(relative_error, jax.grad(converted)(params), jax.grad(loss)(params))
    assert stated_error(line) == pytest.approx(errors["<b>\x1b[2J"], rel=0.05)
    assert f"test_parts.py:{spoilt.__code__.co_firstlineno + 2}" in line
    assert "\x1b" not in str(report) and "<b>" not in report._repr_html_()


class InLinen(nn.Module):
    @nn.compact
    def __call__(self):
        return two_branches(self.param("large", lambda _: W), self.param("small", lambda _: W.T))


class InNNX(nnx.Module):
    def __init__(self):
        self.large, self.small = nnx.Param(W), nnx.Param(W.T)

    def __call__(self):
        return two_branches(self.large[...], self.small[...])


class InEquinox(eqx.Module):
    large: jax.Array
    small: jax.Array

    def __call__(self):
        return two_branches(self.large, self.small)


def in_haiku():
    large = hk.get_parameter("large", W.shape, init=lambda *_: W)
    return two_branches(large, hk.get_parameter("small", W.shape, init=lambda *_: W.T))


@slow
@pytest.mark.parametrize("library", ["Linen", "NNX", "Equinox", "Haiku", "closure"])
def test_a_parameter_has_the_path_that_its_library_gives_it(library):
    haiku, held = hk.transform(in_haiku), mpjax.with_policy(InNNX(), BF16)
    name, *call = {
        "Linen": ("params/small", mpjax.with_policy(InLinen(), BF16).apply, InLinen().init(KEY)),
        "NNX": ("small", held),
        "Equinox": ("small", lambda m: m(), mpjax.with_policy(InEquinox(W, W.T), BF16)),
        "Haiku": ("~/small", mpjax.with_policy(haiku, BF16).apply, haiku.init(KEY), None),
        "closure": ("held/small", lambda: held()),
    }[library]
    (line,) = mpjax.audit(*call).advice
    assert line.startswith(f"The gradient of {name} is off by")


@slow
@pytest.mark.parametrize("shape", [(32, 32), ()], ids=str)
def test_a_gradient_that_is_flushed_to_zero_is_named(shape):
    def loss(p):
        inner = X * p["small"] @ W
        return jnp.mean((X @ p["large"] + 1e-14 * jnp.sin(inner) @ W) ** 2)

    converted, params = mpjax.autocast(loss, FP16), {"large": W, "small": jnp.ones(shape)}
    state = mpjax.with_loss_scaling(optax.sgd(0.1), initial_scale=1024).init(())
    assert not mpjax.grad(converted, state)(params)["small"].any()
    (line,) = mpjax.audit(converted, params).advice
    assert line.startswith("The gradient of small is zero, but is not zero in fp32.")


@slow
@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_one_small_layer_of_a_stack(axis):
    def loss(stack):
        def layer(total, each):
            w, offset, weight = each
            return total + weight * jnp.mean(spoilt(w, X, offset) ** 2), None

        is_bad = jnp.arange(4) == 2
        layers = jnp.moveaxis(stack, axis, 0), 300.0 * is_bad, jnp.where(is_bad, 1e-4, 1)
        return lax.scan(layer, 0.0, layers)[0]

    stack = jnp.stack([dense(n, 32, 32) for n in range(4)], axis)
    report = mpjax.audit(mpjax.autocast(loss, BF16), stack)
    assert report.gradient_error < 0.02
    assert report.advice[0].startswith(f"Slice [{':, ' * axis}2] of the gradient of argument 0")


@slow
@pytest.mark.parametrize("size", [1e-6, 1])
def test_one_row_among_many(size):
    is_bad = jnp.zeros((4, 1024, 1)).at[3, 17].set(1)

    def fn(w, x):
        return {"tokens": spoilt(w, x, 300 * is_bad) * jnp.where(is_bad, size, 1)}

    converted, x = mpjax.autocast(fn, BF16), normal(2, 4, 1024, 32)
    report = mpjax.audit(converted, W, x)
    assert report.output_error < 0.02
    assert report.advice[0].startswith("Row [3, 17] of the result ['tokens'] is off by")
    rows = (each(W, x)["tokens"][3, 17] for each in (converted, fn))
    assert stated_error(report.advice[0]) == pytest.approx(relative_error(*rows), rel=0.05)


@pytest.mark.exhaustive
def test_a_small_auxiliary_number():
    def loss(w):
        variance = 1e-6 * jnp.var(spoilt(w, X, 1000.0))
        return jnp.mean((X @ w) ** 2), {"logits": X @ w, "variance": variance}

    (line,) = mpjax.audit(mpjax.autocast(loss, BF16), W).advice
    assert line.startswith("The result [1]['variance'] is off by")


@pytest.mark.exhaustive
def test_a_gradient_that_only_a_rewrite_spoils():
    plain, x, y = nn.MultiHeadAttention(2), normal(0, 2, 128, 64), normal(1, 2, 128, 64)
    params = plain.init(KEY, x)["params"]
    params["key"]["bias"], params["value"]["bias"] = 10 * normal(2, 2, 32), 3 * normal(3, 2, 32)
    fused = mpjax.with_policy(plain, BF16 + ",attention=fused")

    def loss(params, model):
        return jnp.mean((model.apply({"params": params}, x) - y) ** 2)

    kernels = (jax.grad(loss)(params, model)["query"]["kernel"] for model in (fused, plain))
    named = [line for line in mpjax.audit(loss, params, fused).advice if "query/kernel" in line]
    assert bool(named) == (relative_error(*kernels) > 0.1)


def test_a_bias_that_is_centred_away_raises_no_alarm():
    def loss(p):
        y = X @ p["w"] + p["bias"]
        return jnp.mean(((y - y.mean(0)) @ W) ** 2)

    converted, params = mpjax.autocast(loss, BF16), {"w": W, "bias": X[0]}
    assert relative_error(*(jax.grad(fn)(params)["bias"] for fn in (converted, loss))) > 0.5
    assert_sound(mpjax.audit(converted, params))


@pytest.mark.exhaustive
def test_gradients_that_are_zero_in_theory_raise_no_alarm():
    def loss(p):
        x = p["table"][jnp.arange(32) % 20]  # the other rows are not used
        x = jax.nn.standardize(x @ p["w"] + p["bias"], 0)
        x = jax.nn.standardize(p["gain"] * x @ W, epsilon=1e-6)
        return jnp.mean((jax.nn.softmax(x @ (x @ W + p["key_bias"]).T / 8) @ x - X) ** 2)

    params = {"table": X, "w": W, "bias": X[0], "key_bias": X[1], "gain": jnp.ones(())}
    converted = mpjax.autocast(loss, BF16)
    errors = jax.tree.map(relative_error, jax.grad(converted)(params), jax.grad(loss)(params))
    assert min(errors["key_bias"], errors["gain"], 10 * errors["bias"]) > 1
    assert_sound(mpjax.audit(converted, params))


@slow
def test_rows_that_are_padding_or_near_zero_by_chance_raise_no_alarm():
    def fn(w, x):
        y = x.at[:100].set(0) @ w
        return y, y[:, 0], y[:, :2], y[:, :1] * w[0], jax.nn.standardize(y).mean(-1)

    converted, x = mpjax.autocast(fn, BF16), normal(2, 4096, 32)
    assert np.nanmax(np.abs(converted(W, x)[1] / fn(W, x)[1] - 1)) > 1
    assert_sound(mpjax.audit(converted, W, x))


def routed(w, x):
    return x + 0.5 * jnp.tanh(x @ w) * (jnp.argmax(x @ w[:, :2], -1)[:, None] - 0.5)


@slow
def test_a_near_tie_that_flips_is_told_and_is_no_fault():
    x = 0.1 * normal(2, 4096, 32)
    converted = mpjax.autocast(routed, BF16)
    errors = jax.vmap(lambda a, b: jnp.linalg.norm(a - b) / jnp.linalg.norm(b))
    row = int(errors(converted(W, x), routed(W, x)).argmax())
    report = mpjax.audit(converted, W, x)
    assert_sound(report)
    assert re.search(
        r"Row \[\d+\] of the result is off by \d+%, because rounding changes", report.verdict
    )
    assert relative_error(converted(W, x)[row], routed(W, x)[row]) > 0.2


@pytest.mark.exhaustive
def test_flips_are_not_blamed_where_there_are_none():
    def loss(w, x):
        q, k, v = x @ w, x + 10 * normal(2, 32), x + 3 * normal(3, 32)
        return jnp.mean((jax.nn.softmax(q @ k.T / 32**0.5) @ v - normal(4, 128, 32)) ** 2)

    report = mpjax.audit(mpjax.autocast(loss, BF16 + ",attention=fused"), W, normal(0, 128, 32))
    assert not re.search("ReLU|discrete", str(report)), report.gradient_error
    assert report.verdict.startswith("Check") or report.gradient_error < 0.18


def test_values_at_a_bound_are_not_taken_for_a_masks_fill():
    def fn(w, x):
        return jnp.clip(50 * (x @ w), -2, 2)

    converted = mpjax.autocast(fn, BF16)
    assert max(map(relative_error, converted(W, X), fn(W, X))) < 0.1
    assert_sound(mpjax.audit(converted, W, X))


@pytest.mark.parametrize("fill", [-20, -jnp.inf])
def test_a_masks_fill_hides_nothing(fill):
    def fn(w, x):
        return x @ w, jnp.where(x > 0, 1e-4 * spoilt(w, x), fill)

    (line,) = mpjax.audit(mpjax.autocast(fn, BF16), W, X).advice
    assert line.startswith("The result [1] is off by")


@pytest.mark.parametrize("w", [W, np.asarray(W)], ids=["JAX", "NumPy"])
def test_an_array_that_occurs_twice_has_two_gradients(w):
    report = mpjax.audit(mpjax.autocast(lambda p, _: two_branches(*p), BF16), [w, w], w)
    assert report.differentiated == "argument 0"
    assert report.advice[0].startswith("The gradient of argument 0/1 is off by")


def test_no_search_is_claimed_for_a_row_that_has_no_size():
    is_bad = (jnp.arange(2048) == 3)[:, None]

    def fn(w, x):
        return spoilt(w, jnp.where(is_bad, 0, x), 300.0 * is_bad)

    (line,) = mpjax.audit(mpjax.autocast(fn, BF16), W, normal(2, 2048, 32)).advice
    assert line.startswith("Row [3] of the result is near zero in fp32")
    assert "could not be traced" not in line


@pytest.mark.parametrize(
    ("options", "trial"),
    [
        ("", "passes=minimal"),
        (",loss=fused", "loss=fused left out"),
        (",attention=fused,gradients=scaled", "attention=fused and gradients=scaled left out"),
        (",passes=minimal", "some of its layers under mpjax.full_precision"),
    ],
)
def test_the_trial_to_narrow_it_down_changes_the_policy(options, trial):
    sites = Baseline(AuditedCall(mpjax.autocast(jnp.matmul, FP16 + options), (X, W), {})).sites
    assert advice.how_to_narrow_down(sites).endswith(f"audit it with {trial}.")
