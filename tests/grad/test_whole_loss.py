"""`mpjax.grad` traces the loss function with a model whose options need to see it."""

import functools
import warnings

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.engine import fuse_small_losses
from support.helpers import (
    assert_identical,
    leaf_dtypes,
    normal,
    operand_dtypes,
    relative_error,
)

import mpjax
from mpjax._src.ir import calls

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FAST, WORDS = "fast_bfloat16", 200
X, LABELS, W = normal(0, 24, 16), jnp.arange(24) * 7, normal(1, 16, WORDS) / 4
STATE = mpjax.optimizer(optax.sgd(0.1), initial_scale=256).init(W)
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def small_layers_qualify(monkeypatch):
    fuse_small_losses(monkeypatch, 1000)


def cross_entropy(logits, labels=LABELS):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def has_whole_logits(fn, *args):
    return f"24x{WORDS}x" in jax.jit(fn).lower(*args).as_text()


# Each returns a loss function and its argument.


def function(policy):
    head = mpjax.autocast(jnp.matmul, policy)
    return lambda w: cross_entropy(head(X, w)), W


def linen(policy, transform=lambda fn: fn):
    model = mpjax.with_policy(nn.Sequential([nn.Dense(16), nn.gelu, nn.Dense(WORDS)]), policy)
    apply = transform(model.apply)
    return lambda variables: cross_entropy(apply(variables, X)), model.init(KEY, X)


def by_a_rule(policy):
    model = nn.Sequential([nn.Dense(16), nn.Dense(WORDS)])
    model = mpjax.with_policy(model, "mixed_bfloat16", rules={"layers_1": policy})
    return lambda variables: cross_entropy(model.apply(variables, X)), model.init(KEY, X)


def in_nnx(policy):
    model = mpjax.with_policy(nnx.Linear(16, WORDS, rngs=nnx.Rngs(0)), policy)
    return lambda model: cross_entropy(model(X)), model


def equinox(policy):
    model = mpjax.with_policy(eqx.nn.Linear(16, WORDS, key=KEY), policy)
    return lambda model: cross_entropy(jax.vmap(model)(X)), model


def haiku(policy):
    net = mpjax.with_policy(hk.transform(lambda x: hk.Linear(WORDS)(x)), policy)
    return lambda params: cross_entropy(net.apply(params, None, X)), net.init(KEY, X)


CASES = {each.__name__: each for each in (function, linen, by_a_rule, in_nnx, equinox, haiku)}
CASES["jitted"] = functools.partial(linen, transform=jax.jit)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("preset", [FAST, "fast_float16,params=bfloat16", "fast_float8"])
@pytest.mark.sampled(8)
def test_the_loss_is_fused_with_no_autocast(name, preset):
    loss, argument = CASES[name](preset)
    step = mpjax.value_and_grad(loss, STATE)
    assert not has_whole_logits(step, argument)
    unfused = mpjax.value_and_grad(CASES[name](f"{preset},loss=off")[0], STATE)
    assert has_whole_logits(unfused, CASES[name](f"{preset},loss=off")[1])
    exact, wide = CASES[name]("float32")
    found, expected = jax.jit(step)(argument), jax.value_and_grad(exact)(wide)
    assert relative_error(jax.tree.leaves(found), jax.tree.leaves(expected)) < 0.02


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["plain", "jitted"])
def test_a_model_that_keeps_its_half_parameters_sees_them(transform):
    def head(w, x):
        assert w.dtype == jnp.bfloat16
        return (x.astype(w.dtype) @ w).astype(jnp.float32)

    model, half = transform(mpjax.autocast(head, f"{FAST},params=keep")), W.astype(jnp.bfloat16)
    step = mpjax.grad(lambda w: cross_entropy(model(w, X)), STATE)
    assert not has_whole_logits(step, half)
    expected = jax.grad(lambda w: cross_entropy(X @ w))(W)
    assert relative_error(jax.jit(step)(half), expected) < 0.02


def test_a_mask_that_the_loss_function_makes_is_read():
    model = mpjax.autocast(lambda q, mask: jax.nn.dot_product_attention(q, q, q, mask=mask), FAST)

    def loss(q):
        return model(q, jnp.tri(256, dtype=bool)).var()

    def is_causal(gradient):
        eqns = calls.at_any_depth(jax.make_jaxpr(gradient)(q).eqns)
        return {x.params["attention"].window.is_causal for x in eqns if "attention" in x.params}

    q = normal(0, 1, 256, 2, 64)
    assert (is_causal(mpjax.grad(loss, STATE)), is_causal(jax.grad(loss))) == ({True}, {False})
    assert relative_error(jax.jit(mpjax.grad(loss, STATE))(q), jax.grad(loss)(q)) < 0.01


def test_the_code_outside_the_policy_stays_as_written():
    class Pair(nnx.Module):
        def __init__(self):
            self.student = in_nnx(FAST)[1]
            half = {"dtype": None, "param_dtype": jnp.bfloat16}
            self.plain = nnx.Linear(16, 16, rngs=nnx.Rngs(1), **half)

    def loss(model, teacher, x):
        assert (x.dtype, teacher(x).dtype) == (jnp.bfloat16,) * 2
        assert model.plain.kernel.dtype == jnp.float32  # as `mpjax.grad` always upcasts it
        return cross_entropy(model.student(model.plain(x)))

    inputs = Pair(), Pair().plain, X.astype(jnp.bfloat16)
    step = mpjax.grad(loss, mpjax.with_loss_scaling(optax.sgd(0.1)).init(W))
    assert not has_whole_logits(step, *inputs)
    assert set(operand_dtypes(step, *inputs)) == {"f32", "bf16"}
    assert leaf_dtypes(jax.eval_shape(step, *inputs)) == {"float32"}


class Keys:
    def __init__(self, key):
        self.key = key

    def __call__(self):
        self.key, key = jax.random.split(self.key)
        return key


def impure_step(policy, printed):
    head = mpjax.autocast(jnp.matmul, policy)

    def step(w, batch):
        keys, total, count = Keys(KEY), jax.new_ref(0), 0

        def loss(w):
            nonlocal count
            labels, noise = batch.pop("labels"), jax.random.normal(keys(), X.shape)
            count, total[...] = count + 1, total[...] + 1
            jax.debug.callback(lambda: printed.append(1))
            try:
                return cross_entropy(head(X + noise, w), labels), noise
            except Exception:
                return 0.0, None

        noise = mpjax.grad(loss, STATE, has_aux=True)(w)[1]
        return noise, jax.random.key_data(keys()), count, total[...]

    return step


def test_what_comes_before_the_model_happens_once():
    printed = []
    step = impure_step(FAST, printed)
    assert not has_whole_logits(step, W, {"labels": LABELS})
    found = jax.jit(step)(W, {"labels": LABELS})
    jax.effects_barrier()
    assert printed == [1]
    assert_identical(found, jax.jit(impure_step("float32", []))(W, {"labels": LABELS}))


def test_nnx_state_changes_once():
    def after_a_step(policy):
        layers = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.BatchNorm(16, rngs=nnx.Rngs(0))
        before, (_, head) = nnx.Sequential(*layers), in_nnx(policy)
        step = nnx.jit(mpjax.grad(lambda a, b: cross_entropy(a(b(X))), STATE))
        step(head, before)
        return nnx.to_pure_dict(nnx.state(before, nnx.Not(nnx.RngKey)))

    assert_identical(after_a_step(FAST), after_a_step("float32"))


def test_inside_a_haiku_transform_the_keys_are_the_same():
    def keys(policy):
        head = mpjax.autocast(jnp.matmul, policy)

        def step(w):
            loss = mpjax.grad(
                lambda w: (hk.next_rng_key(), head(X, w).var())[::-1], STATE, has_aux=True
            )
            return loss(w)[1], hk.next_rng_key()

        return jax.jit(hk.transform(step).apply)({}, KEY, W)

    assert_identical(keys(FAST), keys("float32"))


def nested_tracer(batch):
    batch["inputs"]["x"] = batch["inputs"]["x"] / 2
    return batch["inputs"]["x"]


def nested_number(batch):
    return X * batch["settings"].pop("factor", 1.0)


def in_place(batch):
    batch["array"] /= 2
    return X * batch["array"]


def from_an_iterator(batch):
    return X * next(batch["factors"])


def cached_beside_an_effect(batch):
    jax.debug.callback(lambda: None)
    return batch["cached"]()


@pytest.mark.parametrize(
    "read", [nested_tracer, nested_number, in_place, from_an_iterator, cached_beside_an_effect]
)
def test_state_deep_in_the_closure_is_rewound_or_the_function_runs_once(read):
    head = mpjax.autocast(jnp.matmul, FAST)

    def step(w, x):
        batch = {"inputs": {"x": x}, "settings": {"factor": 0.5}, "array": np.ones(1, "f4")}
        batch |= {"factors": iter([0.5, 9.0]), "cached": functools.cache(lambda: x / 2)}
        batch = {k: v for k, v in batch.items() if k != "factors" or read is from_an_iterator}
        return mpjax.value_and_grad(lambda w: head(read(batch), w).var(), STATE)(w)[0]

    with warnings.catch_warnings(record=True, action="always") as told:
        assert relative_error(jax.jit(step)(W, X), (X / 2 @ W).var()) < 0.01
    assert bool(told) == (read not in (nested_tracer, cached_beside_an_effect))


def test_outside_jit_the_loss_may_read_values():
    head = mpjax.autocast(jnp.matmul, FAST)

    def loss(w):
        value = cross_entropy(head(X, w))
        return value if value > 0 else 0.0

    found = mpjax.grad(loss, STATE)(W)
    assert relative_error(found, jax.grad(lambda w: cross_entropy(X @ w))(W)) < 0.02


def test_a_rule_that_closes_over_a_value_falls_back_with_a_warning():
    def loss(head, w):
        factor = jnp.sin(X).mean()
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
        return cross_entropy(head(X, scaled(w)))

    step = mpjax.grad(functools.partial(loss, mpjax.autocast(jnp.matmul, FAST)), STATE)
    with pytest.warns(UserWarning, match="could not trace the loss function"):
        found = jax.jit(step)(W)
    assert relative_error(found, jax.grad(loss, 1)(jnp.matmul, W)) < 0.02


def test_an_error_of_the_loss_function_is_its_own():
    head = mpjax.autocast(jnp.matmul, FAST)
    with pytest.raises(KeyError, match="labels"):
        jax.jit(mpjax.grad(lambda w: cross_entropy(head(X, w), {}["labels"]), STATE))(W)


def test_a_derivative_in_the_loss_sums_in_float32_for_a_model_that_keeps_half_parameters():
    def total(w):
        return (jnp.ones((4096, 1), w.dtype) + w[jnp.zeros(4096, int), None]).astype("f4").sum()

    inner = jax.grad(jax.jit(mpjax.autocast(total, "params=keep,compute=bfloat16")))
    step = mpjax.grad(lambda w: (w.sum(), inner(w)), STATE, has_aux=True)
    assert jax.jit(step)(jnp.ones(1, jnp.bfloat16))[1] == 4096


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["plain", "jitted"])
def test_a_derivative_in_the_loss_is_of_the_converted_model(transform):
    head = transform(mpjax.autocast(lambda x, w: jnp.tanh(x @ w), FAST))

    def penalty(w):
        return jnp.square(jax.grad(lambda x: head(x, w).sum())(X)).mean()

    assert_identical(jax.jit(mpjax.grad(penalty, STATE))(W), jax.jit(jax.grad(penalty))(W))


def test_audit_says_how_to_see_what_grad_sees():
    loss, w = function(FAST)
    text = str(mpjax.audit(loss, w))
    assert text.index("audit mpjax.autocast(loss_fn, policy)") < text.index("is not fused")
    assert "is fused." in str(mpjax.audit(mpjax.autocast(loss, FAST), w))


@pytest.mark.parametrize("preset", [FAST, "fast_float16", "fast_float8"])
def test_a_preset_is_silent_and_a_named_option_is_not(preset):
    def trace(policy):
        jax.make_jaxpr(jax.grad(function(policy)[0]))(W)

    trace(preset)
    for option in ("attention=fused", "loss=fused", "compute=float8"):
        with warnings.catch_warnings(record=True, action="always") as told:
            trace(f"{preset},{option}")
        assert [option.removeprefix("compute=") in str(x.message) for x in told] == [True]
