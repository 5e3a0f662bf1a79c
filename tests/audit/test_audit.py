import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from flax import nnx
from jax import lax
from support.helpers import assert_identical, normal, relative_error
from support.models import X

import mpjax
from mpjax._src.audit.probes import PassOutcome

matplotlib.use("agg")
KEY = jax.random.key(0)
W = normal(0, 8, 8, std=0.3)
half = mpjax.autocast(policy="mixed_float16")


class Layer(nn.Module):
    gain: float = 1.0

    @nn.compact
    def __call__(self, x, *_):
        up = nn.Dense(8, name="up")(x)
        down = nn.Dense(8, name="down", kernel_init=nn.initializers.normal(self.gain))(100 * up)
        return nn.LayerNorm()(down)


class Layers(nn.Module):
    gains: tuple
    lift: object = lambda cls: cls

    @nn.compact
    def __call__(self, x):
        for n, gain in enumerate(self.gains):
            x = self.lift(Layer)(gain, name=f"layer_{n}")(x)
        return nn.Dense(8, name="head")(x)  # whose small result is not rounded


def audit_layers(gains, rules=None, **kwargs):
    model = mpjax.with_policy(Layers(gains, **kwargs), "mixed_float16", rules=rules)
    variables = model.init(KEY, X)
    return mpjax.audit(model.apply, variables, X), model.apply(variables, X)


JITTED = nn.jit(Layer)


@pytest.mark.parametrize(
    "lift", [lambda cls: cls, nn.remat, lambda _: JITTED], ids=["plain", "remat", "jit"]
)
@pytest.mark.sampled(3)
def test_one_overflow_does_not_hide_the_next_and_the_rules_cure_both(lift):
    gains = (1, 1e3, 1, 1e3)
    report, out = audit_layers(gains, lift=lift)
    assert jnp.isnan(out).any()
    assert report.overflows == ["layer_1/down", "layer_3/down"]
    assert report.suggested_rules == {"layer_[13]/down": "float32"}
    cured, out = audit_layers(gains, report.suggested_rules, lift=lift)
    assert (cured.overflows, cured.suggested_rules, cured.half_share) == ([], {}, 7 / 9)
    plain = Layers(gains, lift)
    assert relative_error(out, plain.apply(plain.init(KEY, X), X)) < 5e-3


def test_one_pattern_serves_a_family():
    assert audit_layers((1e3,) * 3)[0].suggested_rules == {"*/down": "float32"}


@pytest.mark.slow
def test_a_rule_on_a_parent_spares_its_children():
    plain, x = nn.Sequential([nn.MultiHeadAttention(2)]), 400 * normal(1, 1, 6, 16)
    variables = plain.init(KEY, x)
    report = mpjax.audit(mpjax.with_policy(plain, "mixed_float16").apply, variables, x)
    assert report.suggested_rules == {"layers_0": "float32", "layers_0/*": "mixed_float16"}
    cured = mpjax.with_policy(plain, "mixed_float16", rules=report.suggested_rules)
    assert jnp.isfinite(cured.apply(variables, x)).all()


def test_figures_agree_with_numpy():
    x = X.at[0, :4].set(1e-9)
    (row,) = mpjax.audit(half(lambda w, x: x @ w), W, x).rows
    a, b = np.asarray(x, np.float64), np.asarray(W, np.float64)
    rounded = a.astype(np.float16).astype(np.float64) @ b.astype(np.float16)
    largest = max(np.abs(each).max() for each in (a, b))
    assert row.name.startswith("audit/test_audit.py:")
    assert (row.dtype, row.flops, row.half_share, row.underflow_share) == (
        "float16",
        512,
        1,
        4 / 128,
    )
    assert (row.largest, row.headroom) == pytest.approx((largest, 65504 / largest))
    assert row.rounding_error == pytest.approx(relative_error(rounded, a @ b), rel=1e-2)


def test_control_flow_counts_what_ran_and_gives_reasons():
    @half
    def fn(w, x):
        x = lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=5)[0]
        x = lax.cond(
            x.sum() < 99, lambda: jax.jit(jax.checkpoint(jnp.matmul))(x, w), lambda: 1e9 * x @ w
        )
        x = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ w), (0, x))[1]
        x = jnp.matmul(x, w, precision="highest")
        return mpjax.full_precision(jnp.matmul)(x, w)

    report = mpjax.audit(fn, W, X)
    assert [row.flops // 512 for row in report.rows] == [5, 1, 2, 1, 1]
    assert (report.half_share, report.overflows) == (0.8, [])
    assert [row.reasons for row in report.rows[3:]] == [
        ("it asks for precision=HIGHEST",),
        ("no bf16 or fp16 policy applies",),
    ]


def test_where_no_rule_can_help_the_line_is_named():
    def scores(x):
        return x @ x.T @ (x / 1e3)

    report = mpjax.audit(half(scores), 300 * X)
    line = f"audit/test_audit.py:{scores.__code__.co_firstlineno + 1}"
    assert (report.overflows, report.suggested_rules) == ([line], {})
    assert report.advice == [f"Wrap the matmul at {line} in mpjax.full_precision."]


def test_casts_and_faults_that_are_not_the_policys():
    assert (
        "make it float32" in mpjax.audit(half(lambda x: x.astype(jnp.float16)), 1e5 * X).advice[0]
    )
    report = mpjax.audit(half(lambda w, x: jnp.log(x) @ w), W, X)
    assert not report.overflows
    assert "not finite in fp32 either" in report.advice[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"]
)
def test_the_range_of_loss_scales_is_tight(wrap):
    def loss(w, x):
        return 1e-6 * jnp.sum(lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=2)[0] ** 2)

    converted = half(wrap(loss))
    lowest, highest = mpjax.audit(converted, W, X).loss_scales

    def error(scale):
        unscaled = mpjax.autocast(wrap(loss), "mixed_float16,gradients=off")
        grads = jax.grad(lambda w: scale * unscaled(w, X))(W) / scale
        return relative_error(grads, jax.grad(loss)(W, X))

    assert max(error(lowest), error(highest)) < 3e-3
    assert np.isnan(error(2 * highest)) or np.isinf(error(2 * highest))
    assert error(lowest / 2**8) > 3e-3
    assert mpjax.audit(half(jnp.matmul), X, W).loss_scales is None


@pytest.mark.parametrize("style", ["argument", "closure", "callable", "autocast"])
def test_nnx_paths_and_no_side_effects(style):
    rngs = nnx.Rngs(0)
    plain = nnx.Sequential(
        nnx.Linear(8, 8, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(8, 8, rngs=rngs),
    )
    model, x, before = mpjax.with_policy(plain, "mixed_float16"), 1e5 * X, jax.tree.leaves(plain)
    arguments = {
        "argument": (lambda m, x: m(x).sum(), model, x),
        "closure": (lambda: model(x),),
        "callable": (model, x),
        "autocast": (half(lambda m, x: m(x)), plain, x),
    }[style]
    report = mpjax.audit(*arguments)
    assert [row.name for row in report.rows] == ["layers/0", "layers/3"]
    assert report.suggested_rules == {"layers/0": "float32"}
    assert_identical(jax.tree.leaves(model), before)
    assert jnp.isfinite(
        mpjax.with_policy(plain, "mixed_float16", rules=report.suggested_rules)(x)
    ).all()


def test_nnx_modules_that_share_a_jitted_function_keep_their_own_paths():
    apply = nnx.jit(lambda layer, x: layer(x))
    model = mpjax.with_policy(
        nnx.Sequential(*(nnx.Linear(8, 8, rngs=nnx.Rngs(n)) for n in range(2))), "mixed_float16"
    )
    report = mpjax.audit(lambda m: apply(m.layers[1], apply(m.layers[0], X)), model)
    assert [row.name for row in report.rows] == ["layers/0", "layers/1"]


def test_bound_linen_state_and_refs_are_not_changed():
    layer = mpjax.with_policy(nn.BatchNorm(False), "mixed_float16")
    bound, total = layer.bind(layer.init(KEY, X), mutable="batch_stats"), jax.new_ref(jnp.zeros(()))

    def fn(x):
        total[...] += 1
        return bound(x)

    mpjax.audit(fn, X)
    assert_identical(bound.variables["batch_stats"], layer.init(KEY, X)["batch_stats"])
    assert total[...] == 0


@pytest.mark.slow
def test_a_large_report_stays_short_and_names_stay_text(tmp_path):
    name = "<b>$x_$\x1b[2J"

    class Wide(nn.Module):
        @nn.compact
        def __call__(self, x):
            init = nn.initializers.ones
            return [
                nn.Dense(8, False, kernel_init=init, name=f"{name}{n}")(x * (1e5 if n == 70 else 1))
                for n in range(100)
            ]

    model = mpjax.with_policy(Wide(), "mixed_float16")
    report = mpjax.audit(model.apply, model.init(KEY, X), X)
    lines = str(report).splitlines()
    assert len(lines) < 30
    assert lines[4].startswith("<b>$x_$\\x1b[2J70")
    assert "\x1b" not in str(report)
    assert "<b>" not in report._repr_html_()
    assert len(report.table(max_rows=None).splitlines()) > 100
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["overflows"], len(data["rows"])) == ([f"{name}70"], 100)
    report.plot().savefig(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 10_000


def test_refuses_to_run_under_jit():
    with pytest.raises(TypeError, match="Call it outside"):
        jax.jit(lambda x: mpjax.audit(jnp.sin, x))(X)


def test_a_shortened_list_names_the_field_that_has_the_rest():
    report = mpjax.audit(half(jnp.matmul), X, W)
    report = dataclasses.replace(report, passes=[PassOutcome("loss", None, ("a", "b", "c"))])
    assert "and 2 more in report.passes" in report.table(max_rows=1)


def test_the_note_on_loss_scales_agrees_with_the_verdict():
    report = mpjax.audit(half(lambda w, x: jnp.tanh(x @ w).sum()), W, X)
    assert "looks sound" in report.verdict and "Loss scales from" in str(report)
    none_fits = dataclasses.replace(report, loss_scales=(2.0**40, 2.0**20))
    assert "loss scale" not in str(none_fits).lower()
    doubtful = dataclasses.replace(none_fits, verdict="Check this conversion.")
    assert "No loss scale fits" in str(doubtful)
    assert "loss scale" not in str(dataclasses.replace(doubtful, overflows=["head"])).lower()


def test_the_advice_that_a_verdict_points_to_is_labelled():
    report = mpjax.audit(half(jnp.matmul), 1e6 * X, W)
    assert "See the advice" in report.verdict
    assert f"Advice:\n    {report.advice[0]}" in str(report)


def tangent_of(layer, size):
    return lambda w, x: jax.jvp(lambda x: layer(x, w), (x,), (size * x,))[1]


def two_layers(x, w):
    return jnp.tanh(x @ w) @ w


def convolution(x, w):
    return lax.conv(x[:, :, None], w[:, :, None], (1,), "SAME")


@pytest.mark.parametrize(
    "fn",
    [
        tangent_of(two_layers, 2.0**30),
        pytest.param(tangent_of(two_layers, 2.0**-30), marks=pytest.mark.slow),
        pytest.param(tangent_of(convolution, 2.0**30), marks=pytest.mark.slow),
        pytest.param(
            lambda w, x: jax.grad(lambda x: 2.0**30 * two_layers(x, w).sum())(x),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_matmuls_that_scale_their_operands_neither_overflow_nor_underflow(fn):
    report = mpjax.audit(half(fn), W, X)
    assert "looks sound" in report.verdict and report.underflows == (0, 0)
    assert all(x.underflow_share == 0 and 0 < x.rounding_error < 1e-3 for x in report.rows)
    assert "OVERFLOWS" not in str(report)
