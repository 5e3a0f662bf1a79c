"""Policies on transformed Haiku functions."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.helpers import (
    TOLERANCE,
    assert_identical,
    dtypes_used,
    leaf_dtypes,
    normal,
    operand_dtypes,
    relative_error,
)

import mpjax

BF16, FP16 = "mixed_bfloat16", "mixed_float16"
KEY, X = jax.random.key(0), normal(0, 16, 8)
SCALER = mpjax.with_loss_scaling(optax.identity(), initial_scale=256).init(())


class Block(hk.Module):
    def __init__(self, name=None):
        super().__init__(name)
        self.down = hk.Linear(8, name="down")
        self.gain = hk.get_parameter("gain", [8], init=jnp.ones)

    def __call__(self, x):
        return x + self.gain * self.down(jnp.tanh(hk.Linear(24, name="up")(x)))


def net(x):
    x = Block()(x)
    return hk.Linear(6, name="head")(Block()(x))


def normalising(x, is_training=True):
    return jnp.tanh(hk.BatchNorm(True, True, 0.5)(hk.Linear(12)(x), is_training))


def pure(fn):
    return hk.without_apply_rng(hk.transform(fn))


def dtypes(model):
    return operand_dtypes(model.apply, jax.eval_shape(model.init, KEY, X), X)


def loss_of(model):
    return lambda params: jnp.mean(model.apply(params, X) ** 2)


@pytest.mark.parametrize("policy", [BF16, FP16])
@pytest.mark.sampled(2)
def test_values_and_gradients_follow_float32(policy):
    plain = pure(net)
    model, params = mpjax.with_policy(plain, policy), plain.init(KEY, X)
    assert_identical(model.init(KEY, X), params)
    step = jax.jit(mpjax.value_and_grad(loss_of(model), SCALER))
    expected = jax.value_and_grad(loss_of(plain))(params)
    assert 0 < relative_error(step(params), expected) < TOLERANCE[policy]
    assert dtypes_used(step, params) == {"bf16" if policy == BF16 else "f16"}
    assert type(model) is hk.Transformed and set(dtypes(plain)) == {"f32"}
    assert mpjax.policy_of(model) == mpjax.get_policy(policy) and mpjax.policy_of(plain) is None


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"head": "float32"}, "bf16 bf16 bf16 bf16 f32"),
        ({"block_1": FP16}, "bf16 bf16 f16 f16 bf16"),
        ({"block/~/down": "float32"}, "bf16 f32 bf16 bf16 bf16"),
        ({"*/down": "float32", Block: FP16}, "f16 f32 f16 f32 bf16"),
    ],
)
def test_rules(rules, expected):
    assert dtypes(model := mpjax.with_policy(pure(net), BF16, rules=rules)) == expected.split()
    assert dtypes(mpjax.with_policy(model, BF16)) == ["bf16"] * 5


def test_parameters_are_drawn_as_before_and_stored_as_their_rules_say():
    def scaled(x):
        return net(x) * hk.get_parameter("scale", [], init=jnp.ones)

    params = mpjax.with_policy(pure(scaled), "bfloat16", rules={"block_1": BF16}).init(KEY, X)
    for name, bundle in pure(scaled).init(KEY, X).items():
        dtype = jnp.float32 if name.startswith("block_1") else jnp.bfloat16
        assert_identical(params[name], optax.tree.cast(bundle, dtype))


def test_a_submodule_that_is_called_directly_inherits():
    model = pure(lambda x: hk.Linear(8)(Block().down(x)))
    assert dtypes(mpjax.with_policy(model, BF16, rules={Block: FP16})) == ["f16", "bf16"]


def test_bad_rules_and_modules_are_refused():
    model = mpjax.with_policy(pure(net), BF16, rules={"block/down": "float32"})
    for call in (lambda: model.init(KEY, X), lambda: model.apply(pure(net).init(KEY, X), X)):
        with pytest.raises(ValueError, match=r"matches no module.*'block/~/down'"):
            call()
    with pytest.raises(ValueError, match="Conv2D"):
        mpjax.with_policy(pure(net), BF16, rules={hk.Conv2D: "float32"}).init(KEY, X)
    with pytest.raises(TypeError, match=r"hk\.transform"):
        mpjax.with_policy(hk.Linear, BF16)


def test_each_function_of_a_multi_transform():
    def build():
        block, head = Block(), hk.Linear(6, name="head")
        return lambda x: head(block(x)), {"block": block, "head": head}

    model = mpjax.with_policy(hk.multi_transform(build), BF16, rules={"block/up": FP16})
    params = model.init(KEY, X)
    assert operand_dtypes(model.apply["block"], params, None, X) == ["f16", "bf16"]
    assert operand_dtypes(model.apply["head"], params, None, X) == ["bf16"]


def test_paths_inside_a_layer_stack_and_lifted_transforms():
    def stacked(x):
        for name in ("first", "second"):
            x = hk.layer_stack(2, name=name)(lambda x: Block()(x))(x)
        return x

    def lifted(x):
        inner = hk.transform(lambda x: Block()(x))
        both = [hk.lift(inner.init, name=name)(KEY, x) for name in ("first", "second")]
        return inner.apply(both[1], None, inner.apply(both[0], None, x))

    for fn in (stacked, lifted):
        model = mpjax.with_policy(pure(fn), BF16, rules={"first/block/up": "float16"})
        assert dtypes(model) == ["f16", "bf16", "bf16", "bf16"]
        params = jax.eval_shape(model.init, KEY, X)
        assert [name for name in params if "float16" in leaf_dtypes(params[name])] == [
            "first/block/up"
        ]


@pytest.mark.slow
def test_half_parameters_under_keep():
    model = mpjax.with_policy(pure(net), "params=keep,compute=bfloat16")
    params = model.init(KEY, x := X.astype(jnp.bfloat16))
    assert_identical(params, pure(net).init(KEY, x))
    assert relative_error(model.apply(params, x), pure(net).apply(params, x)) < 1e-2
    assert leaf_dtypes(mpjax.grad(loss_of(model), SCALER)(params)) == {"float32"}


@pytest.mark.parametrize("policy", ["float16", "params=keep,compute=float16"])
def test_batch_norm_is_float32(policy):
    plain, x = hk.transform_with_state(normalising), 400 * X
    model = mpjax.with_policy(plain, policy)
    params, state = model.init(KEY, half := x.astype(jnp.float16))
    y, new = jax.jit(model.apply)(params, state, None, half)
    assert y.dtype == params["linear"]["w"].dtype == jnp.float16
    assert leaf_dtypes((params["batch_norm"], state, new)) == {"float32", "int32"}
    expected = plain.apply(optax.tree.cast(params, jnp.float32), state, None, x)
    assert relative_error(y, expected[0]) < 2e-3 and relative_error(new, expected[1]) < 2e-3


@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_bad_batch_leaves_no_mark(good_steps):
    model = mpjax.with_policy(hk.transform_with_state(normalising), FP16)
    params, state = model.init(KEY, X)
    for _ in range(good_steps):
        _, state = model.apply(params=params, state=state, rng=None, x=X)
    y, after = model.apply(params, state, None, X.at[0].set(1e6))
    assert not np.isfinite(y).any() and state["batch_norm/~/mean_ema"]["counter"] == good_steps
    assert_identical(after, state)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("policy", [BF16, "float16"])
def test_other_state_keeps_its_dtype(policy):
    @hk.transform_with_state
    def caching(x):
        cache = hk.get_state("cache", (32, 8), jnp.bfloat16, jnp.zeros)
        hk.set_state("cache", jax.lax.dynamic_update_slice(cache, hk.Linear(8)(x), (0, 0)))
        return hk.get_state("cache") @ x.T

    params, state = caching.init(KEY, x := X.astype(jnp.bfloat16))
    y, new = mpjax.with_policy(caching, policy).apply(params, state, None, x)
    assert leaf_dtypes(new) == {"bfloat16"} and y.dtype == mpjax.get_policy(policy).output_dtype
    assert relative_error((y, new), caching.apply(params, state, None, x)) < 1e-2


@pytest.mark.parametrize("checks_usage", [False, True])
@pytest.mark.sampled(2)
def test_autocast_inside_a_transform(checks_usage):
    def model(convert):
        def noisy(x):
            return hk.dropout(hk.next_rng_key(), 0.5, normalising(x))

        return hk.transform_with_state(lambda x: noisy(convert(noisy)(x)))

    plain, converted = model(lambda fn: fn), model(mpjax.autocast(policy=FP16))
    before = hk.experimental.check_jax_usage(checks_usage)
    try:
        variables = converted.init(KEY, X)
        result = jax.jit(converted.apply)(*variables, KEY, X)
    finally:
        hk.experimental.check_jax_usage(before)
    assert relative_error(variables[0], plain.init(KEY, X)[0]) < 1e-6
    assert 0 < relative_error(result, plain.apply(*variables, KEY, X)) < TOLERANCE[FP16]


@pytest.mark.slow
def test_audit_names_modules_and_finds_rules():
    plain = pure(net)
    params = plain.init(KEY, X)
    names = {name for name, bundle in params.items() if "w" in bundle}
    assert {
        row.name for row in mpjax.audit(mpjax.autocast(plain.apply, BF16), params, X).rows
    } == names

    report = mpjax.audit(loss_of(mpjax.with_policy(plain, BF16)), params)
    rules = report.rules_for(tolerance := report.gradient_error / 2)
    grads = jax.grad(loss_of(mpjax.with_policy(plain, BF16, rules=rules)))(params)
    assert rules and 0 < relative_error(grads, jax.grad(loss_of(plain))(params)) <= tolerance

    params["block_1/up"]["w"] *= 3e5
    report = mpjax.audit(loss_of(mpjax.with_policy(plain, FP16)), params)
    assert report.overflows == ["block_1/up"]
    cured = mpjax.with_policy(plain, FP16, rules=report.suggested_rules)
    assert not mpjax.audit(loss_of(cured), params).overflows


def test_for_inference_folds_a_batch_norm():
    model = hk.transform_with_state(normalising)
    params, state = model.init(KEY, X)
    weights = params, model.apply(params, state, None, 3 * X + 1)[1]

    def serve(weights, x):
        return model.apply(*weights, None, x, is_training=False)[0]

    frozen = mpjax.for_inference(serve, weights, X, policy=FP16)
    assert [each.folded for each in frozen.batch_norms] == [True]
    for x in (X, X[:1]):
        assert 0 < relative_error(frozen(x), serve(weights, x)) < TOLERANCE[FP16]


def test_wrapping_again_replaces_a_policy_that_a_decorator_hides():
    first = mpjax.with_policy(hk.transform(net), FP16, rules={"head": "float32"})
    hidden = hk.without_apply_rng(first)
    doubled = functools.wraps(hidden.apply)(lambda *args: 2 * hidden.apply(*args))
    model, params = mpjax.with_policy(hidden._replace(apply=doubled), BF16), first.init(KEY, X)
    assert dtypes(model) == ["bf16"] * 5 and dtypes(hidden) == ["f16"] * 4 + ["f32"]
    assert relative_error(model.apply(params, X), 2 * pure(net).apply(params, X)) < TOLERANCE[BF16]


@pytest.mark.parametrize("lifts_first", [False, True])
@pytest.mark.sampled(2)
def test_lifts_that_cannot_be_told_apart_must_have_the_same_rules(lifts_first):
    inner = hk.transform(lambda x: Block()(x))

    def twice(x):
        apply = jax.jit(lambda params, x: inner.apply(params, None, x))
        lifts = (hk.lift(inner.init, name=name)(KEY, X) for name in "ab")
        for params in list(lifts) if lifts_first else lifts:
            x = apply(params, x)
        return x

    params = pure(twice).init(KEY, X)
    with pytest.raises(ValueError, match="'a' and 'b' differently"):
        mpjax.with_policy(pure(twice), BF16, rules={"a/block/up": FP16}).apply(params, X)
    model = mpjax.with_policy(pure(twice), BF16, rules={"*/up": FP16})
    assert dtypes_used(model.apply, params, X) == {"f16", "bf16"}


def test_a_rule_that_could_do_nothing_is_reported():
    class Transparent(hk.Module):
        @hk.transparent
        def __call__(self, x):
            return x @ hk.get_parameter("w", [8, 8], init=jnp.ones)

    def scoped(x):
        with hk.name_scope("scope"):
            return Transparent()(x)

    with pytest.raises(ValueError, match="Transparent"):
        mpjax.with_policy(pure(scoped), BF16, rules={Transparent: "float32"}).init(KEY, X)
    with pytest.warns(UserWarning, match="name scope 'scope'"):
        mpjax.with_policy(pure(scoped), BF16, rules={"scope": "float32"}).init(KEY, X)
    with pytest.raises(ValueError, match="matches no module"):
        mpjax.with_policy(pure(net), BF16, rules={"block/~": FP16}).apply(pure(net).init(KEY, X), X)


@pytest.mark.slow
def test_a_layer_stack_leaks_no_tracer_and_a_jitted_init_raises_no_alarm():
    plain = pure(hk.layer_stack(2)(lambda x: Block()(x)))
    model = mpjax.with_policy(plain._replace(init=jax.jit(plain.init)), BF16, rules={Block: FP16})
    assert_identical(model.init(KEY, X), params := model.init(KEY, X))
    with jax.checking_leaks():
        assert dtypes_used(model.apply, params, X) == {"f16"}
