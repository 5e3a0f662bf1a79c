"""fp16 gradients under any `grad`, against fp32. Each leaf is judged by itself."""

import functools
import itertools
import warnings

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
from support.engine import fuse_small_losses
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

FP16, TINY = "mixed_float16", 2.0**-30
SCALED, OFF = FP16 + ",gradients=scaled", FP16 + ",gradients=off"
STATE = mpjax.with_loss_scaling(optax.sgd(1.0)).init(())
PARAMS = dense(0, 32, 32), dense(1, 32, 32), 0.1 * normal(2, 32, 256)
X, LABELS = normal(3, 64, 32), jnp.arange(64)
scaled = functools.partial(mpjax.autocast, policy=FP16)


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


def check(program, *args, policy=FP16, **tolerance):
    """`program(convert)` is a function of the arguments."""
    converted = program(functools.partial(mpjax.autocast, policy=policy))
    expected = jax.jit(program(lambda fn: fn))(*args)
    assert_close(jax.jit(converted)(*args), expected, **tolerance)


@pytest.mark.parametrize("size", [TINY, 2.0**-70, 1.0, 2.0**40])
@pytest.mark.sampled(2)
def test_a_loss_of_any_size(size):
    check(lambda convert: jax.grad(loss_of(convert(model), size)), PARAMS)


def test_with_gradients_off_they_are_lost():
    gradient = jax.jit(jax.grad(loss_of(mpjax.autocast(model, OFF))))(PARAMS)
    assert not np.any(gradient[0])


def test_the_matmuls_are_half_and_the_same_values_are_saved():
    assert dtypes_used(jax.grad(loss_of(scaled(model))), PARAMS) == {"f16"}
    unscaled = mpjax.autocast(model, OFF)
    np.testing.assert_array_equal(jax.jit(scaled(model))(PARAMS, X), jax.jit(unscaled)(PARAMS, X))
    assert saved_bytes(scaled(model), PARAMS, X) <= saved_bytes(unscaled, PARAMS, X)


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
    check(lambda convert: jax.grad(convert(loss)), PARAMS, policy=FP16 + option)


@pytest.mark.parametrize("size", [TINY, 1 / TINY])
@pytest.mark.parametrize(
    "between",
    [lambda fn: fn, jax.jit, lambda fn: lambda x: lax.map(fn, x[None])],
    ids=["nothing", "jit", "scan"],
)
@pytest.mark.sampled(5)
def test_a_tangent_inside_the_policy(between, size):
    def tangent(params):
        return jax.jvp(between(functools.partial(model, params)), (X,), (size * X,))[1]

    check(lambda convert: convert(tangent), PARAMS)


@pytest.mark.parametrize("total", [jnp.sum, lambda losses: jnp.square(losses).sum()])
def test_a_fused_loss(total, monkeypatch):
    def loss(params):
        losses = optax.softmax_cross_entropy_with_integer_labels(model(params, X), LABELS)
        return TINY * total(losses)

    fuse_small_losses(monkeypatch, 1)
    check(lambda convert: jax.grad(convert(loss)), PARAMS, policy=FP16 + ",loss=fused")


@pytest.mark.slow
def test_fused_attention():
    plain, x = nn.MultiHeadAttention(2, use_bias=False), normal(0, 2, 128, 64)
    variables, weights = plain.init(jax.random.key(0), x), TINY * normal(1, 2, 128, 64)
    ours, exact = (
        jax.jit(jax.grad(lambda v, m=m: (m.apply(v, x) * weights).sum()))(variables)
        for m in (mpjax.with_policy(plain, FP16 + ",attention=fused"), plain)
    )
    assert_close(ours, exact)


@pytest.mark.slow
def test_modules_and_rules():
    plain = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(256)])
    variables = plain.init(jax.random.key(0), X)
    expected = jax.grad(loss_of(plain.apply))(variables)
    whole = mpjax.with_policy(plain, FP16, rules={"layers_0": FP16 + ",passes=minimal"})
    by_rule = mpjax.with_policy(plain, "float32", rules={nn.Dense: FP16})
    for each in (whole, by_rule):
        assert_close(jax.jit(jax.grad(loss_of(each.apply)))(variables), expected)

    layer = nnx.Linear(32, 256, rngs=nnx.Rngs(0))
    gradient = nnx.grad(lambda layer: cross_entropy(layer(X)))
    assert_close(gradient(mpjax.with_policy(layer, FP16)), gradient(layer))


@pytest.mark.parametrize("size", [1.0, 255.0, 1e-3])
@pytest.mark.parametrize(
    "transform", [jax.grad, lambda f: lambda k: jax.vmap(jax.grad(f))(k[None])[0]]
)
@pytest.mark.sampled(2)
def test_a_convolution_leaves_room_for_the_float16_gradient_of_a_gpu(size, transform, monkeypatch):
    x, kernel = jnp.full((4, 8, 128, 128), size), jnp.ones((1, 8, 1, 1))
    gradient = transform(scaled(lambda kernel: lax.conv(x, kernel, (1, 1), "SAME").mean()))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # for the primitive's eager branch
    assert_close(gradient(kernel), size * kernel)


def test_a_convolution_of_large_activations_and_a_small_kernel(monkeypatch):
    def loss(x, kernel):
        return (lax.conv(x, kernel, (1, 1), "SAME") * normal(2, 4, 4, 128, 128)).mean()

    args = normal(0, 4, 4, 128, 128, std=1000), normal(1, 4, 4, 3, 3, std=1e-3)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_close(jax.grad(scaled(loss), (0, 1))(*args), jax.grad(loss, (0, 1))(*args))


@pytest.mark.parametrize("size", [2e4, 1e-4])
def test_weights_of_any_size_leave_an_inputs_gradient_in_range(size):
    def loss(x):
        layer = nn.Dense(64, use_bias=False)
        return layer.apply({"params": {"kernel": jnp.full((32, 64), size)}}, x / 1024).sum()

    def through_a_module(x):
        layer = mpjax.with_policy(nn.Dense(64, use_bias=False), FP16)
        return layer.apply({"params": {"kernel": jnp.full((32, 64), size)}}, x / 1024).sum()

    assert_close(jax.jit(jax.grad(through_a_module))(X), jax.grad(loss)(X))


@pytest.mark.parametrize("size", [TINY, 2.0**20])
def test_fused_attention_in_which_all_queries_agree(size):
    """The gradients of two keys and values are then sums over all the queries."""

    def loss(q, k, v):
        return size * (jax.nn.softmax(q @ k.mT / 8) @ v).sum()

    args = 6 + normal(0, 1, 4096, 64), normal(1, 1, 2, 64) / 16, 30 * normal(2, 1, 2, 64)
    check(
        lambda c: jax.grad(c(loss), (0, 1, 2)),
        *args,
        policy=FP16 + ",attention=fused",
        tolerance=5e-3,
    )


def test_attention_weights_leave_the_values_gradient_in_range():
    """Every query reads one value, so that its gradient is the sum of all their cotangents."""

    def attend(x, bias):
        h = jnp.tanh(x @ PARAMS[0])
        return jax.nn.softmax(1e-3 * h @ h.mT + bias) @ h

    args = normal(4, 2, 256, 32), jnp.zeros((2, 256, 256)).at[..., 0].set(30)
    check(lambda convert: jax.grad(lambda *args: convert(attend)(*args).sum()), *args)


def test_residuals_may_leave_a_jit():
    expected = jax.grad(loss_of(model))(PARAMS)
    with jax.debug_nans(True):
        assert_close(jax.grad(loss_of(jax.jit(scaled(model))))(PARAMS), expected)
    pullback = jax.jit(lambda params: jax.vjp(loss_of(scaled(model)), params)[1])(PARAMS)
    assert_close(jax.jit(lambda pullback: pullback(1.0)[0])(pullback), expected)


def test_a_backward_pass_can_be_transposed():
    def program(convert):
        def tangent(params):
            logits, pullback = jax.vjp(lambda params: convert(model)(params, X), params)
            return jax.linear_transpose(pullback, logits)((optax.tree.scale(TINY, params),))

        return tangent

    check(program, PARAMS)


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

    assert_close(second(loss_of(scaled(noisy)))(PARAMS), second(loss_of(model))(PARAMS), 3e-3)
    assert len(seen) == 1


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
def test_devices_and_lanes_that_are_joined(name, how, is_inside):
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

    fuse_small_losses(monkeypatch, 1)
    with jax.set_mesh(make_mesh((4,), ("examples",))):
        x = jax.device_put(X.reshape(4, 16, 32), jax.P("examples"))
        check(program, PARAMS, x, policy=FP16 + option)


def test_beside_another_scaler():
    loss, expected = loss_of(scaled(model)), jax.jit(jax.grad(loss_of(model)))(PARAMS)
    assert_close(jax.jit(DynamicScale().value_and_grad(loss))(PARAMS)[-1], expected)


def recurrent(params, x):
    return lax.scan(lambda h, _: (jnp.tanh(h @ params[0]), None), x[:8], length=3)[0] @ params[2]


def lowered(fn):
    return jax.jit(fn).lower(PARAMS).as_text()


@pytest.mark.parametrize("fn", [model, recurrent])
def test_under_mpjax_grad_one_scale_serves_all_matmuls(fn):
    """The inner `jit` must not answer one `grad` with what it has cached for the other."""
    loss, used = loss_of(jax.jit(scaled(fn)), 2.0**-16), slice(None, None, 2)
    expected = jax.grad(loss_of(fn, 2.0**-16))(PARAMS)[used]
    for gradient, has_own_scales in [(mpjax.grad(loss, STATE), False), (jax.grad(loss), True)] * 2:
        assert ("bitcast_convert" in lowered(gradient)) == has_own_scales
        assert_close(jax.jit(gradient)(PARAMS)[used], expected)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_mpjax_grad_does_not_scale_a_loss_without_float16(policy):
    loss = loss_of(mpjax.autocast(model, policy), 2.0**115)  # which the scale would overflow
    assert_identical(mpjax.grad(loss, STATE)(PARAMS), jax.grad(loss)(PARAMS))


def test_a_plain_gradient_inside_the_loss_of_mpjax_grad():
    def penalty(fn):
        return lambda p: jnp.square(2.0**26 * jax.grad(loss_of(fn), 1)(p, X)).sum()

    expected = jax.jit(jax.grad(penalty(model)))(PARAMS)
    assert_close(jax.jit(mpjax.grad(penalty(scaled(model)), STATE))(PARAMS), expected, 4e-3)


def in_half(params, x):
    """A model with fp16 arithmetic of its own."""
    first, second = (w.astype(jnp.float16) for w in params[:2])
    hidden = jax.nn.gelu(jnp.tanh(x.astype(jnp.float16) @ first) @ second)
    return hidden.astype(jnp.float32) @ params[2]


def test_a_loss_that_branches_on_values_is_scaled_outside_jit():
    runs = []

    def loss(params):
        runs.append(value := loss_of(scaled(in_half), 2.0**-20)(params))
        return value if value > 0 else -value

    expected = jax.grad(loss_of(model, 2.0**-20))(PARAMS)
    assert_close(mpjax.grad(loss, STATE)(PARAMS), expected, 5e-3)
    assert len(runs) == 1


@pytest.mark.filterwarnings("error")
def test_the_models_own_float16_values_warn_only_when_nothing_scales_them():
    loss = loss_of(scaled(in_half))
    with pytest.warns(UserWarning, match="float16 values of its own.*mpjax.grad"):
        jax.eval_shape(jax.grad(jax.jit(loss)), PARAMS)
    jax.eval_shape(loss, PARAMS)
    jax.eval_shape(mpjax.grad(loss, STATE), PARAMS)
    jax.eval_shape(jax.grad(lambda w: loss((*PARAMS[:2], w))), PARAMS[2])
    jax.eval_shape(jax.grad(loss_of(mpjax.autocast(in_half, OFF))), PARAMS)
    jax.eval_shape(jax.grad(loss_of(scaled(model))), PARAMS, X.astype(jnp.float16))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [TINY, 2.0**30])
def test_gradients_scaled_protects_them(size):
    actual = jax.jit(jax.grad(loss_of(mpjax.autocast(in_half, SCALED), size)))(PARAMS)
    assert_close(actual, jax.grad(loss_of(model, size))(PARAMS), 5e-3)


def test_gradients_scaled_counts_a_result_that_lanes_share_once():
    def both(w, x):
        return (x @ w).astype(jnp.float16).astype(jnp.float32), jnp.tanh(w)

    def program(convert):
        mapped = jax.vmap(convert(both), (None, 0))
        return jax.grad(lambda w: sum(jnp.sum(y**2) for y in mapped(w, X.reshape(4, 16, 32) / 8)))

    check(program, PARAMS[0], policy=SCALED)


@pytest.mark.parametrize("around", [jax.jit, lambda fn: fn])
@pytest.mark.parametrize("weight", [None, 1.0], ids=["unused", "used"])
def test_gradients_scaled_leaves_a_mean_over_lanes_unmapped(weight, around):
    def layer(dtype, w, x):
        y = (x @ w).astype(dtype).astype(jnp.float32)
        return y, lax.pmean(y, "batch"), jnp.argmax(y)

    def gradient(fn):
        mapped = around(jax.vmap(fn, (None, 0), (0, None, 0), axis_name="batch"))

        def loss(w):
            y, mean, _ = mapped(w, 1 + X)
            return TINY * (jnp.mean(y**2) + (weight * jnp.mean(mean**2) if weight else 0))

        return jax.grad(loss)(PARAMS[0])

    converted = mpjax.autocast(functools.partial(layer, jnp.float16), SCALED)
    assert_close(gradient(converted), gradient(functools.partial(layer, jnp.float32)))


def test_gradients_scaled_where_lanes_share_all_results():
    def gradient(convert):
        mean = convert(lambda w, x: lax.pmean((x @ w).astype(jnp.float16).astype("f4"), "batch"))
        mapped = jax.vmap(mean, (None, 0), None, axis_name="batch")
        return jax.grad(lambda *args: jnp.sum(mapped(*args) ** 2), (0, 1))

    check(gradient, PARAMS[0], X[:4], policy=SCALED)


def test_gradients_scaled_leaves_room_for_a_sum_in_float16():
    """Each of the 65,536 rows adds the same to it."""
    x = jnp.ones((2**16, 8), jnp.float16)
    layer = mpjax.autocast(lambda w: x @ w.astype(jnp.float16), SCALED)
    assert_close(jax.grad(lambda w: layer(w).mean())(dense(0, 8, 8)), jnp.full((8, 8), 1 / 8))


@pytest.mark.parametrize("how", ["vmap", "shard_map"])
def test_gradients_scaled_has_one_scale_for_joined_devices(how):
    def gradient(fn):
        def loss(params, x, size):
            return cross_entropy(fn(params, x[0]), size[0])

        specs = {"in_specs": (jax.P(), *[jax.P("examples")] * 2), "out_specs": jax.P()}
        x = X.reshape(4, 16, 32)
        if how == "vmap":
            mapped = jax.vmap(loss, (None, 0, 0), axis_name="examples")
            return jax.jit(jax.grad(lambda p: mapped(p, x[:, None], SIZES[:, None]).sum()))(PARAMS)
        mesh = make_mesh((4,), ("examples",), (jax.sharding.AxisType.Auto,))
        return jax.jit(jax.shard_map(jax.grad(loss), mesh=mesh, **specs))(PARAMS, x, SIZES)

    def joined(params, x):
        return centred(params, x.astype(jnp.float16) + 0 * params[0][0].astype(jnp.float16))

    assert_close(gradient(mpjax.autocast(joined, SCALED)), gradient(joined), 5e-3)


def test_gradients_scaled_warns_where_it_comes_too_late():
    with pytest.warns(UserWarning, match="computes the loss itself"):
        jax.eval_shape(jax.grad(mpjax.autocast(loss_of(in_half), SCALED)), PARAMS)
    with pytest.warns(UserWarning, match="output=float32"):
        half_result = mpjax.autocast(in_half, SCALED + ",output=float16")
        jax.eval_shape(jax.grad(lambda p: half_result(p, X).astype(jnp.float32).sum()), PARAMS)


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
    "subtracts in place": lambda _, g: g.at[jnp.arange(32)].subtract(0.01),
    "squares in place": lambda _, g: g.at[jnp.arange(32)].multiply(g[:32]),
    "fills": lambda _, g: jnp.take(g, 2 * jnp.arange(64), 0, fill_value=0.01),
    "quantises": lambda _, g: (g.astype(jnp.float8_e4m3fn).astype(g.dtype) * 0) + g,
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


NOT_LINEAR["hides in a callback"] = lambda _, g: jax.pure_callback(
    np.tanh, jax.ShapeDtypeStruct(g.shape, g.dtype), g
)


@pytest.mark.parametrize("name", NOT_LINEAR)
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.sampled(5)
def test_a_rule_that_is_not_linear_sees_true_cotangents(name, is_inside):
    rule = jax.checkpoint(with_rule(NOT_LINEAR[name]))

    def loss(convert):
        return loss_of(
            convert(around(rule)) if is_inside else lambda *a: rule(convert(model)(*a)), 1.0
        )

    expected = jax.jit(jax.grad(loss(lambda fn: fn)))(PARAMS)
    assert_close(jax.jit(mpjax.grad(loss(scaled), STATE))(PARAMS), expected, 4e-3)


def test_a_transpose_that_the_model_supplies_sees_true_cotangents():
    def clipped(x):
        return jax.custom_derivatives.linear_call(
            lambda _, x: x, lambda _, g: jnp.clip(g, -0.01, 0.01), (), x
        )

    expected = jax.grad(loss_of(around(clipped), 1.0))(PARAMS)
    assert_close(mpjax.grad(loss_of(scaled(around(clipped)), 1.0), STATE)(PARAMS), expected, 4e-3)


def test_a_rule_that_seeds_a_pullback_itself():
    loss = loss_of(scaled(model))
    ruled = jax.custom_vjp(loss)
    ruled.defvjp(lambda *x: jax.vjp(loss, *x), lambda back, g: optax.tree.scale(g, back(1.0)))
    gradients = mpjax.grad(lambda params: ruled(params, X), STATE)
    assert_close(gradients(PARAMS), jax.grad(loss_of(model))(PARAMS))


@pytest.mark.parametrize("hidden_in", ["a rule", "an export"])
def test_mpjax_grad_finds_float16_that_is_hidden(hidden_in):
    def dot(a, b):
        return jnp.dot(a.astype(jnp.float16), b.astype(jnp.float16)).astype(jnp.float32)

    if hidden_in == "a rule":
        layer = jax.custom_vjp(dot)
        layer.defvjp(lambda *x: (dot(*x), x), lambda x, g: (dot(g, x[1].T), dot(x[0].T, g)))
    else:
        layer = jax.export.export(jax.jit(dot))(X, PARAMS[2]).call
    gradient = mpjax.grad(lambda w: cross_entropy(layer(X, w), 2.0**-24), STATE)(PARAMS[2])
    assert_close(gradient, jax.grad(lambda w: cross_entropy(X @ w, 2.0**-24))(PARAMS[2]), 0.01)


def test_a_rule_that_logs_or_reads_its_cotangent_sees_the_true_one():
    seen = []
    logs = with_rule(lambda _, g: jax.debug.callback(seen.append, g) or g)
    reads = with_rule(lambda _, g: seen.append(np.asarray(g)) or g)
    for rule in (logs, reads):
        mpjax.grad(lambda p, rule=rule: rule(loss_of(scaled(model))(p)), STATE)(PARAMS)
    assert seen == [1, 1]


def test_such_a_rule_beside_the_models_own_float16_values_warns():
    rule = with_rule(NOT_LINEAR["clips"])
    with pytest.warns(UserWarning, match=r"test_gradient_scaling.py:\d+ is not linear"):
        jax.eval_shape(mpjax.grad(lambda p: rule(loss_of(scaled(in_half))(p)), STATE), PARAMS)


def test_a_nonlinear_rule_that_is_not_differentiated_leaves_the_scale_alone():
    def fn(w, x):
        x = with_rule(NOT_LINEAR["clips"])(x)
        return (x @ w).astype(jnp.float16).astype(jnp.float32)

    x, w = jnp.ones((2, 4)), jnp.ones((4, 4))
    with warnings.catch_warnings(record=True, action="always") as caught:
        gradient = jax.grad(lambda w: mpjax.autocast(fn, SCALED)(w, x).sum() * TINY)(w)
    assert_identical(gradient, jnp.full((4, 4), 2 * TINY))
    assert not caught


def test_a_jitted_rule_may_save_residuals_by_what_is_perturbed():
    """JAX keeps one residual tree for such a rule, so an extra trace of it would mix them up."""

    def forward(x, w):
        saved = {"x": x.value, "w": w.value}, jax.tree_util.Partial(lambda: x.perturbed)
        return x.value @ w.value, saved

    def backward(saved, g):
        arrays, wants_x = saved
        return g @ arrays["w"].T if wants_x() else None, arrays["x"].T @ g

    dot = jax.custom_vjp(jnp.dot)
    dot.defvjp(forward, backward, symbolic_zeros=True)
    dot = jax.jit(dot)

    def layer(w, x):
        return dot(x, w).astype(jnp.float16).astype(jnp.float32)

    def gradient(layer):
        x, w = jnp.ones((2, 4)), jnp.ones((4, 4))
        return jax.jit(jax.grad(lambda ws: layer(ws[1], layer(ws[0], x)).sum()))([w, w])

    assert_identical(gradient(mpjax.autocast(layer, SCALED)), [jnp.full((4, 4), 8.0)] * 2)


def test_a_linear_rule_is_scaled_beside_an_input_that_has_no_derivative():
    def fn(w, x):
        x = jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        return with_rule(lambda _, g: 2 * g)((x @ w).astype(jnp.float16)).astype(jnp.float32)

    x, w = jnp.ones((2, 4)), jnp.ones((4, 4))
    gradient = jax.grad(lambda w: mpjax.autocast(fn, SCALED)(w, x).sum() * TINY)(w)
    assert_identical(gradient, jnp.full((4, 4), 4 * TINY))


@pytest.mark.slow
def test_a_rule_that_a_fused_loss_has_absorbed_counts_too(monkeypatch):
    def loss(params):
        logits = with_rule(lambda _, g: jnp.tanh(g))(model(params, X))
        return -jax.nn.log_softmax(logits)[:, 0].sum()

    fuse_small_losses(monkeypatch, 1)
    fused = mpjax.autocast(loss, FP16 + ",loss=fused")
    assert_close(jax.jit(mpjax.grad(fused, STATE))(PARAMS), jax.grad(loss)(PARAMS))


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.sampled(3)
def test_a_linear_rule_is_scaled(name):
    fn = around(with_rule(LINEAR[name]))
    check(lambda convert: jax.grad(loss_of(convert(fn))), PARAMS, tolerance=4e-3)
    with_huge_loss = mpjax.grad(loss_of(scaled(fn), 2.0**10), STATE)
    assert not np.isfinite(jax.jit(with_huge_loss)(PARAMS)[0]).all()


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
def test_checkify_sees_into_a_call_and_keeps_its_gradient():
    fn = around(with_rule(LINEAR["reverses"]))
    checked = checkify.checkify(loss_of(scaled(fn)), checkify.nan_checks)
    gradient = jax.jit(jax.grad(lambda params: checked(params)[1]))(PARAMS)
    assert_close(gradient, jax.grad(loss_of(fn))(PARAMS))
    logarithm = checkify.checkify(scaled(lambda p: fn(p, jnp.log(X @ p[0]))), checkify.nan_checks)
    assert "primitive: log" in jax.jit(logarithm)(PARAMS)[0].get()


def test_a_rule_that_holds_the_loss():
    loss = jax.custom_jvp(lambda params: loss_of(model)(params))
    loss.defjvp(lambda xs, dxs: jax.jvp(loss_of(model), xs, dxs))
    check(lambda convert: jax.grad(convert(loss)), PARAMS)


def test_a_rule_before_or_after_all_layers_sees_true_cotangents():
    clip = with_rule(lambda _, g: jnp.clip(g, -TINY / 9, TINY / 9))

    def fn(params, x):
        return clip(model(jax.tree.map(clip, params), x))

    check(lambda convert: jax.grad(loss_of(convert(fn))), PARAMS, tolerance=4e-3)


def test_a_ref_among_the_layers():
    def through_a_ref(params, x):
        ref = jax.new_ref(jnp.zeros((64, 32)))

        def write():
            ref[...] = x @ params[0]

        jax.jit(write)()
        return ref[...] @ params[1] @ params[2]

    check(lambda convert: jax.grad(loss_of(convert(through_a_ref))), PARAMS)


@pytest.mark.parametrize("fn", [model, recurrent])
def test_a_gradient_inside_the_policy(fn):
    check(lambda convert: lambda p: convert(jax.grad(loss_of(fn)))(p)[::2], PARAMS)


@pytest.mark.parametrize("preset", ["mixed_bfloat16", "mixed_float8", "float32"])
def test_the_option_warns_without_float16(preset):
    with pytest.warns(UserWarning, match="gradients=scaled can have no effect"):
        policy = mpjax.get_policy(f"{preset},gradients=scaled")
    assert str(policy).endswith(",gradients=scaled")
