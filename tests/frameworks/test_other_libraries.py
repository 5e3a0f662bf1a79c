"""Equinox and Haiku models, which `autocast` converts as plain functions."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest
from support.helpers import HALF_POLICIES, SHORT, TOLERANCE, dtypes_used, normal, relative_error

import mpjax

KEY, X = jax.random.key(0), normal(0, 16, 8)


class Attending(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.BatchNorm
    mlp: eqx.nn.MLP

    def __init__(self):
        self.attention = eqx.nn.MultiheadAttention(1, 8, key=KEY)
        self.norm = eqx.nn.BatchNorm(8, "batch", mode="batch")
        self.mlp = eqx.nn.MLP(8, 8, 32, 1, jax.nn.gelu, key=KEY)

    def __call__(self, x, state):
        norm = jax.vmap(self.norm, (0, None), (0, None), axis_name="batch")
        x, state = norm(x + self.attention(x, x, x), state)
        return jax.vmap(self.mlp)(x), state


def in_equinox():
    model, state = eqx.nn.make_with_state(Attending)()
    params, static = eqx.partition(model, eqx.is_inexact_array)
    return lambda params, state, x: eqx.combine(params, static)(x, state), params, state


def in_haiku():
    @hk.without_apply_rng
    @hk.transform_with_state
    def model(x):
        x += hk.MultiHeadAttention(1, 8, w_init=hk.initializers.VarianceScaling())(x, x, x)
        x = hk.BatchNorm(True, True, 0.9)(x, is_training=True)
        return hk.nets.MLP([32, 8], activation=jax.nn.gelu)(x)

    return model.apply, *model.init(KEY, X)


@pytest.mark.parametrize("policy", HALF_POLICIES)
@pytest.mark.parametrize("build", [in_equinox, in_haiku])
@pytest.mark.sampled(3)
def test_a_model_with_state_follows_float32(build, policy):
    apply, params, state = build()
    scaler = mpjax.with_loss_scaling(optax.identity(), initial_scale=256).init(params)

    def gradients(apply):
        def loss(params):
            y, new_state = apply(params, state, X)
            return jnp.mean((y - X) ** 2), new_state

        return jax.jit(mpjax.grad(loss, scaler, has_aux=True))

    converted = gradients(mpjax.autocast(apply, policy))
    assert dtypes_used(converted, params) == {SHORT[policy]}
    for actual, expected in zip(converted(params), gradients(apply)(params), strict=True):
        assert 0 < relative_error(actual, expected) < TOLERANCE[policy]


def test_a_whole_equinox_module_is_an_argument_of_autocast_and_for_inference():
    model = eqx.nn.MLP(8, 8, 32, 1, key=KEY)

    def run(model, x):
        return jax.vmap(model)(x)

    converted = eqx.filter_jit(mpjax.autocast(run, "mixed_bfloat16"))
    frozen = mpjax.for_inference(run, model, X, policy="mixed_bfloat16")
    for result in (converted(model, X), frozen(X)):
        assert 1e-4 < relative_error(result, run(model, X)) < TOLERANCE["mixed_bfloat16"]
    assert mpjax.audit(mpjax.autocast(run, "mixed_bfloat16"), model, X).half_share == 1
    with pytest.raises(TypeError, match="autocast"):
        mpjax.with_policy(model, "mixed_bfloat16")
