"""What `audit` says of a result: its error, what is to blame, and the rules that cure it."""

import inspect
import json
import pickle
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental.ode import odeint
from support.helpers import dense, make_mesh, normal, relative_error

import mpjax

BF16, FP16, KEY = "mixed_bfloat16", "mixed_float16", jax.random.key(0)
X, W = normal(0, 32, 64), dense(1, 64, 64)


def culprit(fn):
    lines, first = inspect.getsourcelines(fn)
    number = first + next(n for n, line in enumerate(lines) if "# culprit" in line)
    return f"audit/test_diagnosis.py:{number}"


def local_variance(w, x):
    def blur(image):
        return lax.conv(image, jnp.full((1, 1, 5, 5), 0.04), (1, 1), "VALID")  # culprit

    image = 0.7 + 0.02 * (x @ w)[None, None]
    return blur(image**2) - blur(image) ** 2


def large_key_bias(w, x):
    outlier = jnp.arange(64) < 4
    q, k = x @ w + 10 * outlier, 0.3 * x @ w.T + 60 * outlier
    scores = q @ k.T  # culprit
    return jax.nn.softmax(scores / 8) @ (x @ w)


def phase_in_a_loop(w, x):
    def step(state, _):
        phase = 300 * jnp.abs(x) @ jnp.abs(w)  # culprit
        return jnp.sin(phase) + jnp.tanh(state @ w), None

    return lax.scan(step, x, length=3)[0] @ w


def through_a_library(w, x):
    wide = jnp.tanh(x @ w) + 100
    mixed = nn.Dense(64, False).apply({"params": {"kernel": 1 + 0.01 * w}}, wide)  # culprit
    return (mixed - mixed.mean(-1, keepdims=True)) @ w


def cast_by_the_author(w, x):
    shifted = (x @ w + 300).astype(jnp.bfloat16)  # culprit
    return (shifted.astype(jnp.float32) - 300) @ w


@pytest.mark.parametrize(
    "fn",
    [local_variance, large_key_bias, phase_in_a_loop, through_a_library],
    ids=lambda f: f.__name__,
)
@pytest.mark.sampled(3)
def test_the_line_that_costs_the_accuracy_is_named(fn):
    converted = mpjax.autocast(fn, BF16)
    report = mpjax.audit(converted, W, X)
    assert report.output_error == pytest.approx(relative_error(converted(W, X), fn(W, X)), rel=0.1)
    assert culprit(fn) in report.advice[0]
    assert str(report).startswith("Check this conversion.")
    worst = max(report.rows, key=lambda row: row.error_share)
    assert worst.name.startswith(culprit(fn)) and worst.error_share > 0.8


def test_the_reference_is_true_fp32_though_the_author_casts():
    report = mpjax.audit(mpjax.autocast(cast_by_the_author, BF16), W, X)
    expected = relative_error(cast_by_the_author(W, X), X @ W @ W)
    assert report.output_error == pytest.approx(expected, rel=0.1)
    assert culprit(cast_by_the_author) in report.advice[0]


class Healthy(nn.Module):
    @nn.compact
    def __call__(self, image):
        x = nn.relu(nn.BatchNorm(False)(nn.Conv(16, (3, 3))(image)))
        x = nn.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1, 16)
        x = x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
        return nn.Dense(10)(nn.gelu(nn.Dense(32)(x)).mean(1))


@pytest.mark.parametrize("policy", [BF16, FP16 + ",activations=half"])
@pytest.mark.slow
def test_a_healthy_model_gets_its_real_errors_and_no_advice(policy):
    image, labels = normal(0, 8, 8, 8, 3), jnp.arange(8)
    variables = Healthy().init(KEY, image)

    def loss(params, model):
        logits, _ = model.apply({**variables, "params": params}, image, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    model, params = mpjax.with_policy(Healthy(), policy), variables["params"]
    report = mpjax.audit(loss, params, model)
    assert (report.advice, report.first_non_finite) == ([], None)
    assert str(report).startswith("This conversion looks sound.")
    scaled = jax.jit(jax.grad(lambda p, m: 1024 * loss(p, m)), static_argnums=1)
    expected = relative_error(scaled(params, model), scaled(params, Healthy()))
    assert report.gradient_error == pytest.approx(expected, rel=0.3)


class Offset(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = jnp.tanh(nn.Dense(64, name="first")(x))
        x = nn.Dense(64, name="offset", kernel_init=lambda *_: 1 + 0.16 * W)(x + 3)
        return nn.Dense(64, name="last")(nn.LayerNorm(use_fast_variance=False)(x))


@pytest.mark.parametrize("options", ["", ",activations=half"])
def test_rules_meet_a_tolerance(options):
    variables = Offset().init(KEY, X)
    report = mpjax.audit(mpjax.with_policy(Offset(), BF16 + options).apply, variables, X)
    assert report.rules_for(1.01 * report.output_error) == {}
    assert report.rules_for(0.02) == {"offset": "float32"}
    for tolerance in (0.02, 1e-4):
        cured = mpjax.with_policy(Offset(), BF16 + options, rules=report.rules_for(tolerance))
        assert relative_error(cured.apply(variables, X), Offset().apply(variables, X)) < tolerance


def test_rules_bring_the_gradients_of_an_nnx_model_within_the_tolerance():
    rngs = nnx.Rngs(0)
    plain = nnx.Sequential(
        nnx.Linear(64, 64, rngs=rngs),
        lambda x: jnp.tanh(x) + 3,
        nnx.Linear(64, 64, kernel_init=lambda *_: 1 + 0.16 * W, rngs=rngs),
        nnx.LayerNorm(64, use_fast_variance=False, rngs=rngs),
        nnx.Linear(64, 64, rngs=rngs),
    )

    def loss(model):
        return jnp.mean((model(X) - X) ** 2)

    rules = mpjax.audit(loss, mpjax.with_policy(plain, BF16)).rules_for(0.03)
    assert "layers/4" not in rules
    cured = mpjax.with_policy(plain, BF16, rules=rules)
    assert relative_error(nnx.grad(loss)(cured), nnx.grad(loss)(plain)) < 0.03


def test_where_rules_cannot_do_it_the_error_says_what_can():
    report = mpjax.audit(mpjax.autocast(large_key_bias, BF16), W, X)
    with pytest.raises(ValueError, match=f"{culprit(large_key_bias)}.*mpjax.full_precision"):
        report.rules_for(0.01)
    for tolerance in (0, float("nan"), "1%"):
        with pytest.raises(ValueError, match="positive number"):
            report.rules_for(tolerance)
    copy = pickle.loads(pickle.dumps(report))
    assert copy.to_dict() == report.to_dict() == json.loads(json.dumps(report.to_dict()))
    with pytest.raises(ValueError, match="audit again"):
        copy.rules_for(0.01)


def test_a_tied_head_that_the_model_applies_itself_takes_a_rule():
    class Tied(nn.Module):
        def setup(self):
            self.body, self.head = nn.Dense(64), nn.Dense(64, use_bias=False)

        def __call__(self, x):
            y = self.head.apply({"params": {"kernel": 1 + 0.16 * W}}, jnp.tanh(self.body(x)) + 3)
            return y - y.mean(-1, keepdims=True)

    variables = Tied().init(KEY, X)
    rules = mpjax.audit(mpjax.with_policy(Tied(), BF16).apply, variables, X).rules_for(0.01)
    assert rules == {"head": "float32"}
    cured = mpjax.with_policy(Tied(), BF16, rules=rules)
    assert relative_error(cured.apply(variables, X), Tied().apply(variables, X)) < 0.01


@pytest.mark.parametrize(
    "hide", [lambda y: (y, 1e4 * X), lambda y: jnp.where(X > 0, y, -1e4)], ids=["beside", "masked"]
)
def test_large_values_do_not_hide_a_wrong_result(hide):
    report = mpjax.audit(mpjax.autocast(lambda w, x: hide(large_key_bias(w, x)), BF16), W, X)
    assert report.output_error < 0.001
    assert report.verdict.startswith("Check") and culprit(large_key_bias) in report.advice[0]


def test_a_nan_that_rounding_causes_is_blamed_on_the_matmul():
    def angles(x):
        unit = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
        cosines = unit @ unit.T  # culprit
        return jnp.arccos(0.9999 * cosines)

    report = mpjax.audit(mpjax.autocast(angles, BF16), X)
    assert report.first_non_finite.operation == "acos" and culprit(angles) in report.advice[0]


def test_the_whole_argument_that_holds_the_parameters_is_differentiated():
    model = mpjax.with_policy(nn.Dense(4), BF16)

    def loss(x, weights):
        return model.apply(weights["model"], x).var() + jnp.linalg.norm(weights["gain"])

    report = mpjax.audit(loss, X, {"model": model.init(KEY, X), "gain": jnp.zeros(4)})
    assert (report.differentiated, report.first_non_finite.direction) == ("argument 1", "backward")


def test_gradients_are_judged_as_mpjax_grad_takes_them():
    def verdict(rule):
        loss = mpjax.autocast(lambda w, x: 1e-13 * jnp.mean(rule(x @ w) ** 2), FP16)
        return mpjax.audit(loss, W, X).verdict

    clipping = jax.custom_vjp(lambda x: x)
    clipping.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-16, 1e-16),))
    assert "looks sound" not in verdict(lambda x: x)  # no loss scale is large enough
    assert "looks sound" in verdict(clipping)  # then each matmul has its own


def norm_of_zero(w, x):
    h = x.at[0].set(0) @ w
    length = jnp.linalg.norm(h, axis=-1, keepdims=True)  # culprit
    return jnp.mean((h / (length + 1e-6)) @ w)


def after_harmless_ones(w, x):
    scores = jnp.where(jnp.tri(32, dtype=bool), x @ x.T / 64, -jnp.inf)
    h = jax.nn.softmax(scores) @ jnp.where(x > 0, jnp.log(x), 0)
    return jnp.sqrt(h @ w).sum()  # culprit


def late_in_a_loop(w, x):
    def step(state, gain):
        state = jnp.tanh(state @ w)
        state = jnp.log1p(gain * state)  # culprit
        return state, None

    return lax.scan(step, x, jnp.array([0.1, 0.1, 99.0]))[0]


def overflow(w, x):
    h = (1e3 * x) @ (1e3 * w)  # culprit
    return jnp.tanh(h - h.mean()) @ w


@pytest.mark.parametrize(
    ("fn", "direction", "in_float32"),
    [
        (norm_of_zero, "backward", True),
        (after_harmless_ones, "forward", True),
        (late_in_a_loop, "forward", True),
        (overflow, "forward", False),
    ],
)
def test_the_first_non_finite_value_is_located(fn, direction, in_float32):
    report = mpjax.audit(mpjax.autocast(fn, FP16), W, X)
    first = report.first_non_finite
    assert (first.line, first.direction, first.in_float32) == (culprit(fn), direction, in_float32)
    assert str(report).startswith("Do not trust") and str(first) in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [FP16, "fast_float16"])
@pytest.mark.parametrize("around", [lambda cls: cls, nn.remat], ids=["plain", "remat"])
def test_an_overflow_is_located_through_the_layers_after_it(policy, around):
    class Block(nn.Module):
        size: float

        @nn.compact
        def __call__(self, x):
            y = nn.Dense(8, kernel_init=nn.initializers.normal(self.size), name="wide")(x)
            return nn.MultiHeadAttention(1)(nn.LayerNorm()(x + y))

    model = mpjax.with_policy(nn.Sequential([around(Block)(x) for x in (1, 1e5, 1)]), policy)
    x = jax.random.normal(KEY, (2, 32, 8))
    first = mpjax.audit(model.apply, model.init(KEY, x), x).first_non_finite
    assert (first.module, first.value) == ("layers_1/wide", "inf")


def test_a_nan_in_the_batch_is_told_from_a_mask_in_the_results():
    model = mpjax.with_policy(Offset(), BF16)
    first = mpjax.audit(model.apply, model.init(KEY, X), X.at[0, 0].set(jnp.nan)).first_non_finite
    assert (first.module, first.is_given) == ("first", True)
    masked = mpjax.audit(mpjax.autocast(lambda w, x: jnp.where(x > 0, x @ w, -jnp.inf), BF16), W, X)
    assert masked.first_non_finite is None and 0 < masked.output_error < 0.01


@pytest.mark.slow
def test_a_solver_that_takes_far_more_steps_is_reported():
    def solve(w, x):
        return odeint(lambda y, _: jnp.tanh(y @ w) @ w, x[:2], jnp.arange(2.0))  # culprit

    report = mpjax.audit(mpjax.autocast(solve, BF16), W, X)
    (loop,) = report.loops
    assert loop.line == culprit(solve) and loop.turns > 10 * loop.turns_in_float32
    assert culprit(solve) in report.verdict


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.vmap(f, (None, 0))])
def test_a_loop_that_never_ends_in_half_is_stopped(transform):
    def refine(w, b):
        a = jnp.eye(64) + 0.2 * w
        return lax.while_loop(lambda x: abs(b - x @ a).max() > 1e-4, lambda x: x + b - x @ a, b)

    report = mpjax.audit(transform(mpjax.autocast(refine, BF16)), W, X)
    assert report.loops[0].was_stopped and "had not ended" in report.verdict


def test_the_share_of_choices_that_change():
    def route(w, x):
        return lax.top_k((x @ w + 9) @ (w - w.mean(0)), 2)

    x, converted = normal(0, 512, 64), mpjax.autocast(route, BF16)
    pairs = zip(converted(W, x)[1].tolist(), route(W, x)[1].tolist(), strict=True)
    changed = sum(len(set(a) - set(b)) for a, b in pairs)
    choices = mpjax.audit(converted, W, x).choices[0]
    assert changed > 0
    assert choices[1:] == ("top_k", 1024, changed / 1024)


@pytest.mark.slow
def test_a_sharded_function_gets_its_error_and_blame():
    mesh, rows = make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data")
    sharded = jax.shard_map(large_key_bias, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
    converted = mpjax.autocast(sharded, BF16)
    report = mpjax.audit(converted, W, X)
    expected = relative_error(converted(W, X), sharded(W, X))
    assert report.output_error == pytest.approx(expected, rel=0.1)
    assert culprit(large_key_bias) in report.advice[0]


@pytest.mark.parametrize("library", ["Linen", "NNX"])
def test_shapes_are_enough_for_what_needs_no_values(library):
    size, rules = 2**16, {"layers?2": "float32"}
    x = jax.ShapeDtypeStruct((4096, size), jnp.float32)
    if library == "Linen":
        layers = nn.Sequential([nn.Dense(size), nn.gelu, nn.Dense(size)])
        model = mpjax.with_policy(layers, BF16, rules=rules)
        report = mpjax.audit(model.apply, jax.eval_shape(model.init, KEY, x), x)
    else:

        def build():
            first, last = (nnx.Linear(size, size, rngs=nnx.Rngs(n)) for n in range(2))
            return mpjax.with_policy(nnx.Sequential(first, nnx.gelu, last), BF16, rules=rules)

        report = mpjax.audit(nnx.eval_shape(build), x)
    assert (report.half_share, report.output_error, report.has_values) == (0.5, None, False)
    assert 0 < report.saved_bytes.with_policy < report.saved_bytes.without_policy
    assert re.search("Optimisation 'matmuls' is applied at layers.0", report.table(None))
    assert "is applied" not in str(report) and "The forward pass keeps" in str(report)
    with pytest.raises(ValueError, match="arrays in place of shapes"):
        report.rules_for(0.01)


def test_the_models_own_fp8_matmul_does_not_overflow():
    def fn(w, x):
        x, w = (np.float32(30) * a for a in (x, w))
        narrow = (a.astype(jnp.float8_e4m3fn) for a in (x, w))
        return jnp.matmul(*narrow, preferred_element_type=jnp.float32) @ w

    report = mpjax.audit(mpjax.autocast(fn, BF16), W, X)
    assert (report.overflows, report.half_share) == ([], 1)
