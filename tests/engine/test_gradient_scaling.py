"""`gradients=scaled` under plain `jax.grad`, against fp32. Each leaf is judged by itself."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.dynamic_scale import DynamicScale
from jax import lax
from jax.experimental import checkify, io_callback
from support.helpers import (
    assert_identical,
    dense,
    dtypes_used,
    make_mesh,
    normal,
    relative_error,
    saved_bytes,
)

import mpjax
from mpjax._engine.passes import loss as loss_pass

SCALED, TINY = "mixed_float16,gradients=scaled", 2.0**-30
PARAMS = dense(0, 32, 32), dense(1, 32, 32), 0.1 * normal(2, 32, 256)
X, LABELS = normal(3, 64, 32), jnp.arange(64)
scaled = functools.partial(mpjax.autocast, policy=SCALED)


def features(params, x):
    return jax.nn.gelu(jnp.tanh(x @ params[0]) @ params[1])


def model(params, x):
    return features(params, x) @ params[2]


def cross_entropy(logits, size=TINY):
    labels = LABELS[: len(logits)]
    return size * optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum()


def loss_of(fn, size=TINY):
    return lambda params, x=X: cross_entropy(fn(params, x), size)


def assert_close(actual, expected, tolerance=2e-3):
    errors = jax.tree.leaves(jax.tree.map(relative_error, actual, expected))
    assert np.max(errors) < tolerance, errors


def check(program, *args, policy=SCALED, **tolerance):
    """`program(convert)` is a function of the arguments."""
    converted = program(functools.partial(mpjax.autocast, policy=policy))
    expected = jax.jit(program(lambda fn: fn))(*args)
    assert_close(jax.jit(converted)(*args), expected, **tolerance)


@pytest.mark.parametrize("size", [TINY, 2.0**-70, 1.0, 2.0**40])
@pytest.mark.sampled(2)
def test_a_loss_of_any_size(size):
    check(lambda convert: jax.grad(loss_of(convert(model), size)), PARAMS)


def test_without_the_option_those_gradients_are_lost():
    gradient = jax.jit(jax.grad(loss_of(mpjax.autocast(model, "mixed_float16"))))(PARAMS)
    assert not np.any(gradient[0])


def test_the_matmuls_are_half_and_the_same_values_are_saved():
    assert dtypes_used(jax.grad(loss_of(scaled(model))), PARAMS) == {"f16"}
    unscaled = mpjax.autocast(model, "mixed_float16")
    np.testing.assert_array_equal(jax.jit(scaled(model))(PARAMS, X), jax.jit(unscaled)(PARAMS, X))
    inputs = sum(x.nbytes for x in (*PARAMS, X))  # from which a second derivative would start
    assert saved_bytes(scaled(model), PARAMS, X) <= saved_bytes(unscaled, PARAMS, X) + inputs


def in_microbatches(params):
    return lax.map(lambda x: loss_of(model)(params, x), X.reshape(4, 16, 32)).sum()


def with_a_checkpointed_head(params):
    return jax.checkpoint(lambda h: cross_entropy(h @ params[2]))(features(params, X))


def with_a_loss_in_each_layer(params):
    def layer(h, w):
        return jnp.tanh(h @ w), jnp.square(h @ w).sum() * TINY * 2**-20

    h, penalties = lax.scan(layer, X, jnp.stack(params[:2]))
    return cross_entropy(h @ params[2], 2.0**-22) + penalties.sum()


LOSSES_INSIDE = {
    "plain": loss_of(model),
    "with weight decay": lambda p: loss_of(model)(p) + 1e-12 * optax.tree.norm(p, squared=True),
    "jitted": jax.jit(loss_of(model)),
    "checkpointed": jax.checkpoint(loss_of(model)),
    "in a branch": lambda p: lax.cond(X[0, 0] < 9, loss_of(model), lambda _: 0.0, p),
    "in microbatches": in_microbatches,
    "in small microbatches": lambda p: lax.map(lambda x: loss_of(model)(p, x[None]), X[:4]).sum(),
    "weighted by a dot": lambda p: jnp.square(model(p, X)).mean(1) @ jnp.full(64, 2.0**-23),
    "with a checkpointed head": with_a_checkpointed_head,
    "with a loss in each layer": with_a_loss_in_each_layer,
}


@pytest.mark.parametrize("name", LOSSES_INSIDE)
@pytest.mark.parametrize("option", [",activations=half", "", ",passes=minimal"])
@pytest.mark.sampled(4)
def test_a_loss_inside_the_policy(name, option):
    loss = LOSSES_INSIDE[name]
    check(lambda convert: jax.grad(convert(loss)), PARAMS, policy=SCALED + option)


@pytest.mark.parametrize("total", [jnp.sum, lambda losses: jnp.square(losses).sum()])
def test_a_fused_loss(total, monkeypatch):
    def loss(params):
        losses = optax.softmax_cross_entropy_with_integer_labels(model(params, X), LABELS)
        return TINY * total(losses)

    monkeypatch.setattr(loss_pass, "LEAST_LOGITS", 1)
    check(lambda convert: jax.grad(convert(loss)), PARAMS, policy=SCALED + ",loss=fused")


@pytest.mark.slow
def test_fused_attention():
    plain, x = nn.MultiHeadAttention(2, use_bias=False), normal(0, 2, 128, 64)
    variables, weights = plain.init(jax.random.key(0), x), TINY * normal(1, 2, 128, 64)
    ours, exact = (
        jax.jit(jax.grad(lambda v, m=m: (m.apply(v, x) * weights).sum()))(variables)
        for m in (mpjax.with_policy(plain, SCALED + ",attention=fused"), plain)
    )
    assert_close(ours, exact)


@pytest.mark.slow
def test_modules_and_rules():
    plain = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(256)])
    variables = plain.init(jax.random.key(0), X)
    expected = jax.grad(loss_of(plain.apply))(variables)
    whole = mpjax.with_policy(plain, SCALED, rules={"layers_0": "mixed_float16"})
    by_rule = mpjax.with_policy(plain, "float32", rules={nn.Dense: SCALED})
    for each in (whole, by_rule):
        assert_close(jax.jit(jax.grad(loss_of(each.apply)))(variables), expected)

    layer = nnx.Linear(32, 256, rngs=nnx.Rngs(0))
    gradient = nnx.grad(lambda layer: cross_entropy(layer(X)))
    assert_close(gradient(mpjax.with_policy(layer, SCALED)), gradient(layer))


def test_a_gradient_that_is_summed_into_float16_does_not_overflow():
    """Each of the 65,536 rows adds the same to it."""
    x, w = jnp.ones((2**16, 8)), dense(0, 8, 8)

    def in_half(w):
        return (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32).mean()

    assert_close(jax.grad(scaled(in_half))(w), jnp.full((8, 8), 1 / 8))
    kept = mpjax.autocast(lambda w: (x @ w).mean(), "params=keep,c=f16,gradients=scaled")
    assert_close(jax.grad(kept)(w.astype(jnp.float16)), jnp.full((8, 8), 1 / 8))


def test_a_convolution_leaves_room_for_the_float16_gradient_of_a_gpu(monkeypatch):
    x, kernel = jnp.ones((4, 8, 128, 128)), jnp.ones((1, 8, 1, 1))
    gradient = jax.grad(scaled(lambda kernel: lax.conv(x, kernel, (1, 1), "SAME").mean()))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # for the primitive's eager branch
    assert (gradient(kernel) == 1).all()


def test_bad_and_zero_cotangents_stay_so():
    logits, pullback = jax.vjp(lambda params: scaled(model)(params, X), PARAMS)
    assert not any(map(np.any, pullback(jnp.zeros_like(logits))[0]))
    for bad in (jnp.nan, jnp.inf):
        assert not np.isfinite(pullback(jnp.ones_like(logits).at[0, 0].set(bad))[0][0]).all()


DIRECTION = tuple(0.1 * normal(n, *x.shape) for n, x in enumerate(PARAMS))


def slope(fn):
    return lambda params: jax.jvp(fn, [params], [DIRECTION])[1]


SECOND_DERIVATIVES = {
    "reverse over reverse": lambda f: jax.grad(
        lambda p: optax.tree.vdot(jax.grad(f)(p), DIRECTION)
    ),
    "forward over reverse": lambda f: slope(jax.grad(f)),
    "reverse over forward": lambda f: jax.grad(slope(f)),
}


@pytest.mark.parametrize("name", SECOND_DERIVATIVES)
@pytest.mark.parametrize("size", [TINY, 2.0**20])
@pytest.mark.sampled(3)
def test_second_derivatives_of_any_size(name, size):
    check(lambda c: SECOND_DERIVATIVES[name](jax.jit(loss_of(c(model), size))), PARAMS)


@pytest.mark.parametrize("outer", ["reverse over reverse", "reverse over forward"])
@pytest.mark.sampled(2)
def test_a_second_derivative_does_not_repeat_an_effect(outer):
    seen = []

    def noisy(params, x):
        h = jnp.tanh(x @ params[0])
        jax.debug.callback(seen.append, h[0, 0])
        h = io_callback(lambda: np.float32(1), jnp.float32(0)) * h
        return jax.nn.gelu(h @ params[1]) @ params[2]

    def second(fn):
        return jax.jit(SECOND_DERIVATIVES[outer](fn))

    with pytest.warns(UserWarning, match="only the first derivative is scaled"):
        found = second(loss_of(scaled(noisy), 1))(PARAMS)
    assert_close(found, second(loss_of(model, 1))(PARAMS), 3e-3)
    assert len(seen) == 1


def test_an_effect_in_a_mapped_rule_counts_too():
    noisy = jax.custom_jvp(lambda x: x)
    noisy.defjvp(lambda xs, dxs: (*xs, io_callback(id, None, *xs) or dxs[0]))
    second = SECOND_DERIVATIVES["forward over reverse"](loss_of(scaled(around(jax.vmap(noisy)))))
    with pytest.warns(UserWarning, match="only the first derivative is scaled"):
        jax.eval_shape(second, PARAMS)


def test_each_lane_of_vmap_has_its_own_scale():
    sizes = jnp.array([2.0**-60, 1.0, 2.0**40])

    def program(convert):
        each = jax.vmap(lambda size: jax.grad(loss_of(convert(model), size))(PARAMS)[0])
        return lambda: list(each(sizes))

    check(program)


@pytest.mark.slow
def test_a_branch_for_each_example():
    def branching(params, x):
        return lax.cond(x[0, 0] > 0, jnp.tanh, jnp.sin, x @ params[0]) @ params[1] @ params[2]

    def program(convert):
        each = jax.vmap(loss_of(convert(branching)), (None, 0))
        return jax.grad(lambda params: each(params, X.reshape(4, 16, 32)).sum())

    check(program, PARAMS)


def centred(params, x, axis="examples"):
    h = x @ params[0]
    return jnp.tanh(h - lax.pmean(h, axis)) @ params[1] @ params[2]


@jax.custom_vjp
def shared(x):
    """Only its rule has a collective."""
    return x


shared.defvjp(lambda x: (x, None), lambda _, g: (g + lax.pmean(g, "examples"),))
JOINED = {
    "apart": model,
    "by a mean": centred,
    "by a rule": lambda params, x: shared(x @ params[0]) @ params[1] @ params[2],
}
SIZES = TINY * jnp.array([1.0, 4.0, 0.0, 16.0])  # so that no two would choose one scale


@pytest.mark.parametrize(
    ("name", "how", "is_inside"),
    [
        case
        for case in itertools.product(JOINED, ["shard_map", "vmap", "unchecked", "pmap"], [1, 0])
        if case != ("by a rule", "vmap", 0)  # JAX runs that rule where the axis has no name
    ],
)
@pytest.mark.sampled(5)
def test_devices_and_lanes_that_are_joined_agree_on_the_scale(name, how, is_inside):
    mesh = make_mesh((4,), ("examples",), (jax.sharding.AxisType.Auto,))

    def mapped(fn):
        if how in ("vmap", "pmap"):
            return getattr(jax, how)(fn, in_axes=(None, 0, 0), axis_name="examples")

        def on_a_device(params, x, size):
            return jax.tree.map(lambda y: y[None], fn(params, x[0], size[0]))

        split = jax.P("examples")
        specs = {"in_specs": (jax.P(), split, split), "out_specs": split}
        return jax.shard_map(on_a_device, mesh=mesh, check_vma=how == "shard_map", **specs)

    def program(convert):
        def loss(params, x, size):
            return cross_entropy(convert(JOINED[name])(params, x), size)

        data = X.reshape(4, 16, 32), SIZES
        if is_inside:
            return lambda params: mapped(jax.grad(loss))(params, *data)
        return jax.grad(lambda params: mapped(loss)(params, *data).sum())

    check(program, PARAMS)


@pytest.mark.parametrize("spec", [jax.P(), jax.P(None, "examples"), jax.P(reduced={"examples"})])
def test_explicit_sharding(spec):
    def program(convert):
        def gradient(params, x):
            def loss(params):
                params = params if spec.reduced else jax.reshard(params, jax.P())
                return TINY * jnp.square(convert(model)(params, x)).sum()

            return jax.reshard(jax.grad(loss)(jax.reshard(params, spec)), jax.P())

        return gradient

    with jax.set_mesh(make_mesh((4,), ("examples",))):
        check(program, PARAMS, jax.device_put(X, jax.P("examples")))


@pytest.mark.slow
@pytest.mark.parametrize("option", ["", ",loss=fused"])
def test_examples_that_are_mapped_along_an_explicit_axis(option, monkeypatch):
    def loss(params, x):
        return -TINY * (jax.nn.log_softmax(model(params, x)) * jnp.eye(16, 256)).sum()

    def program(convert):
        each = jax.vmap(jax.jit(jax.grad(convert(loss))), (None, 0))
        return lambda *args: jax.reshard(each(*args), jax.P())

    monkeypatch.setattr(loss_pass, "LEAST_LOGITS", 1)
    with jax.set_mesh(make_mesh((4,), ("examples",))):
        x = jax.device_put(X.reshape(4, 16, 32), jax.P("examples"))
        check(program, PARAMS, x, policy=SCALED + option)


@pytest.mark.parametrize("scale", [2.0**15, 2.0**24, 1.0])
@pytest.mark.sampled(3)
def test_beside_another_scaler(scale):
    loss, expected = loss_of(scaled(model)), jax.jit(jax.grad(loss_of(model)))(PARAMS)
    state = mpjax.with_loss_scaling(optax.sgd(1.0), initial_scale=scale).init(PARAMS)
    assert_close(jax.jit(mpjax.grad(loss, state))(PARAMS), expected)
    assert_close(jax.jit(DynamicScale(scale=scale).value_and_grad(loss))(PARAMS)[-1], expected)


def test_a_higher_scale_of_the_wrapper_is_kept():
    def faint(params, x):
        return (x + 1e-7 * (jnp.tanh(x @ params[0]) @ params[1]) ** 3) @ params[2]

    state = mpjax.with_loss_scaling(optax.sgd(1.0)).init(PARAMS)
    with_option, without = (
        jax.jit(mpjax.grad(loss_of(convert(faint), 0.25), state))(PARAMS)
        for convert in (scaled, functools.partial(mpjax.autocast, policy="mixed_float16"))
    )
    assert_identical(with_option, without)


def test_the_wrapper_can_still_back_off_from_an_overflow():
    def growing(params, x):
        h = jnp.tanh(x @ params[0]) @ params[1]
        return (2.0**15 * (h - lax.stop_gradient(h)) + lax.stop_gradient(h)) @ params[2]

    loss = loss_of(jax.jit(scaled(growing)), 2.0**-6)
    assert not np.isfinite(jax.jit(jax.grad(loss))(PARAMS)[0]).all()
    state = mpjax.with_loss_scaling(optax.sgd(1.0), initial_scale=1).init(PARAMS)
    expected = jax.jit(jax.grad(loss_of(growing, 2.0**-6)))(PARAMS)
    assert_close(jax.jit(mpjax.grad(loss, state))(PARAMS), expected)


def with_rule(pullback):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (pullback(x, g),))
    return identity


def summed_in_a_loop(x, g):
    return lax.fori_loop(0, 2, lambda _, total: total + g * jnp.tanh(x), jnp.zeros_like(g))


NOT_LINEAR = {
    "clips": lambda _, g: jnp.clip(g, -0.01, 0.01),
    "normalises": lambda _, g: g / jnp.linalg.norm(g),
    "saturates": lambda _, g: jnp.arctan(g),
    "adds a term": lambda x, g: g + 0.01 * x,
    "ignores it": lambda x, _: 0.01 * x,
    "branches": lambda _, g: lax.cond(abs(g).max() > 1, lambda: g / 2, lambda: g),
    "squares it in a loop": lambda _, g: lax.fori_loop(0, 2, lambda _, y: y * g, jnp.ones_like(g)),
}
LINEAR = {
    "reverses": lambda _, g: -g,
    "filters": lambda _, g: jnp.fft.irfft(jnp.fft.rfft(g)),
    "masks": lambda x, g: jnp.where(x > 0, g, 0),
    "sums in a loop": summed_in_a_loop,
    "recomputes": lambda x, g: jax.vjp(jax.checkpoint(lambda x: jnp.sin(x @ PARAMS[1])), x)[1](g)[
        0
    ],
}


def around(rule):
    return lambda params, x: rule(x @ params[0]) @ params[1] @ params[2]


@pytest.mark.parametrize("name", NOT_LINEAR)
@pytest.mark.sampled(3)
def test_a_rule_that_would_see_the_scale_declines_it(name):
    fn = around(jax.checkpoint(with_rule(NOT_LINEAR[name])))
    with pytest.warns(UserWarning, match=r"test_gradient_scaling.py:\d+ is not linear"):
        check(lambda convert: jax.grad(loss_of(convert(fn), 1.0)), PARAMS, tolerance=4e-3)


@pytest.mark.slow
def test_a_rule_that_a_fused_loss_has_absorbed_declines_it_too(monkeypatch):
    def fn(params, x):
        losses = -jax.nn.log_softmax(model(params, x))[:, 0]
        return (with_rule(lambda _, g: jnp.tanh(g))(losses)[:, None] * x / 8) @ params[2]

    monkeypatch.setattr(loss_pass, "LEAST_LOGITS", 1)
    with pytest.warns(UserWarning, match="is not linear"):
        check(lambda c: jax.grad(loss_of(c(fn), 1.0)), PARAMS, policy=SCALED + ",loss=fused")


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.sampled(3)
def test_a_linear_rule_is_scaled(name):
    fn = around(with_rule(LINEAR[name]))
    check(lambda convert: jax.grad(loss_of(convert(fn))), PARAMS, tolerance=4e-3)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda p: jax.vmap(f, (None, 0))(p, X.reshape(4, 16, 32)).sum()),
        *(SECOND_DERIVATIVES[f"{outer} over reverse"] for outer in ("reverse", "forward")),
    ],
)
@pytest.mark.sampled(4)
def test_a_linear_rule_under_transformations(transform):
    fn = around(with_rule(LINEAR["sums in a loop"]))
    check(lambda convert: transform(loss_of(convert(fn))), PARAMS, tolerance=4e-3)


@pytest.mark.slow
def test_checkify_sees_into_a_call_with_a_rule_and_keeps_its_scale():
    fn = around(with_rule(LINEAR["reverses"]))
    checked = checkify.checkify(loss_of(scaled(fn)), checkify.nan_checks)
    gradient = jax.jit(jax.grad(lambda params: checked(params)[1]))(PARAMS)
    assert_close(gradient, jax.grad(loss_of(fn))(PARAMS))
    logarithm = checkify.checkify(scaled(lambda p: fn(p, jnp.log(X @ p[0]))), checkify.nan_checks)
    assert "primitive: log" in jax.jit(logarithm)(PARAMS)[0].get()


def test_a_rule_that_hides_the_loss_declines_it():
    loss = jax.custom_jvp(lambda params: loss_of(model, 1.0)(params))
    loss.defjvp(lambda xs, dxs: jax.jvp(loss_of(model, 1.0), xs, dxs))
    with pytest.warns(UserWarning, match="both its last fp16 layer and its loss"):
        jax.eval_shape(scaled(loss), PARAMS)


def test_a_rule_before_or_after_all_layers_sees_true_cotangents():
    clip = with_rule(lambda _, g: jnp.clip(g, -TINY / 9, TINY / 9))

    def fn(params, x):
        return clip(model(jax.tree.map(clip, params), x))

    check(lambda convert: jax.grad(loss_of(convert(fn))), PARAMS, tolerance=4e-3)


def test_a_ref_among_the_layers_declines_it():
    def through_a_ref(params, x):
        ref = jax.new_ref(jnp.zeros((64, 32)))

        def write():
            ref[...] = x @ params[0]

        jax.jit(write)()
        return ref[...] @ params[1] @ params[2]

    with pytest.warns(UserWarning, match="gradients=scaled cannot scale.*Ref"):
        check(lambda convert: jax.grad(loss_of(convert(through_a_ref), 1.0)), PARAMS)


def test_a_gradient_inside_the_policy_is_reported():
    with pytest.warns(UserWarning, match="taken inside a call with gradients=scaled"):
        jax.eval_shape(scaled(jax.grad(loss_of(model))), PARAMS)


@pytest.mark.parametrize("preset", ["mixed_bfloat16", "mixed_float8", "float32"])
def test_the_option_warns_without_float16(preset):
    with pytest.warns(UserWarning, match="gradients=scaled can have no effect"):
        policy = mpjax.get_policy(f"{preset},gradients=scaled")
    assert str(policy).endswith(",gradients=scaled")
