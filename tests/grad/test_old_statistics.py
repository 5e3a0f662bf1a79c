"""On a bad step, `mpjax.grad` gives back the statistics that a loss function was given."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support.helpers import assert_identical, make_mesh, normal

import mpjax

POLICY, KEY, X = "mixed_float16", jax.random.key(0), 3 + normal(0, 16, 8)
STATE = mpjax.with_loss_scaling(optax.sgd(0.1), initial_scale=16).init(())


def linen(*layers):
    """Each of these gives the parameters, the statistics, and a function of both and a batch."""
    layers = layers or (nn.Dense(8), nn.BatchNorm(False), nn.Dense(8))
    model = mpjax.with_policy(nn.Sequential(layers), POLICY)
    variables = model.init(KEY, X)

    def apply(params, statistics, x):
        return model.apply({"params": params, **statistics}, x, mutable="batch_stats")

    return variables["params"], {"batch_stats": variables["batch_stats"]}, apply


class Spectral(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.SpectralNorm(nn.Dense(8))(x, update_stats=True)


def haiku():
    def net(x):
        return hk.Linear(8)(hk.BatchNorm(True, True, 0.9)(hk.Linear(8)(x), True))

    model = mpjax.with_policy(hk.without_apply_rng(hk.transform_with_state(net)), POLICY)
    return *model.init(KEY, X), model.apply


def equinox(mode, *more, policy=POLICY):
    def layers():
        norm = eqx.nn.BatchNorm(8, "batch", mode=mode)
        return eqx.nn.Sequential([eqx.nn.Linear(8, 8, key=KEY), norm, *more])

    def apply(model, state, x):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)

    model, state = eqx.nn.make_with_state(layers)()
    return mpjax.with_policy(model, policy), state, apply


MODELS = {
    "Linen": linen,
    "Haiku": haiku,
    "Equinox": lambda: equinox("ema"),
    "Equinox's batch mode": lambda: equinox("batch"),
    "spectral norm": lambda: linen(Spectral()),
    "gradients=scaled": lambda: equinox(
        "ema", eqx.nn.Lambda(lambda x: x.astype(jnp.float16)), policy=POLICY + ",gradients=scaled"
    ),
}


def twice(apply):
    return lambda params, statistics, x: apply(params, apply(params, statistics, x)[1], 2 * x)


def in_a_loop(apply):
    def looped(params, statistics, x):
        return lax.scan(lambda s, x: apply(params, s, x)[::-1], statistics, x.reshape(2, 8, 8))[
            ::-1
        ]

    return looped


def branching(apply):
    return lambda params, statistics, x: apply(params, statistics, x if x.sum() > 0 else -x)


WAYS = {
    "plain": (eqx.filter_jit, lambda apply: apply),
    "jitted inside": (eqx.filter_jit, eqx.filter_jit),
    "twice": (eqx.filter_jit, twice),
    "in a loop": (eqx.filter_jit, in_a_loop),
    "eager": (lambda step: step, eqx.filter_jit),
    "branching": (lambda step: step, branching),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(5)
def test_only_the_statistics_stand_still(name, way):
    (params, old, apply), (around_step, around_model) = MODELS[name](), WAYS[way]
    apply = around_model(apply)

    def loss(params, weight):
        y, new = apply(params, jax.tree.map(lambda x: x, old), X)
        return weight * jnp.mean(y**2), (new, y)

    def step(weight):
        return around_step(lambda w: mpjax.grad(loss, STATE, has_aux=True)(params, w)[1])(weight)

    (new, y), (kept, same_y) = step(jnp.float32(1)), step(jnp.float32(jnp.inf))
    assert_identical(jax.tree.leaves(kept), jax.tree.leaves(old))
    assert any(np.any(a != b) for a, b in zip(*map(jax.tree.leaves, (new, old)), strict=True))
    np.testing.assert_allclose(same_y, y, atol=1e-2)


def test_the_layers_and_their_effects_run_once():
    (params, old, apply), seen = linen(), []

    def loss(params, x):
        y, new = apply(params, old, x)
        jax.debug.callback(seen.append, jax.tree.leaves(new)[0])
        return jnp.mean(y**2), (new, y)

    with_aux = jax.jit(lambda x: mpjax.grad(loss, STATE, has_aux=True)(params, x))
    without = jax.jit(lambda x: mpjax.grad(lambda *a: loss(*a)[0], STATE)(params, x))
    assert len({step.lower(X).as_text().count("dot_general") for step in (with_aux, without)}) == 1
    jax.block_until_ready(with_aux(X))
    jax.effects_barrier()
    assert len(seen) == 1


def test_under_jit_the_loss_function_is_called_once():
    params, old, apply = linen()

    def loss(params, batch):
        y, new = apply(params, old, batch.pop("x"))
        return batch["weight"] * jnp.mean(y**2), new

    def step(weight):
        return mpjax.grad(loss, STATE, has_aux=True)(params, {"x": X, "weight": weight})[1]

    lanes = jax.jit(jax.vmap(step))(jnp.array([1, jnp.inf]))
    assert_identical(jax.tree.map(lambda x: x[1], lanes), old)
    assert not np.array_equal(jax.tree.leaves(lanes)[0][0], jax.tree.leaves(old)[0])
    with pytest.warns(UserWarning, match="raised KeyError.*under jax.jit"):
        step(jnp.inf)


def test_outside_jit_a_bad_step_does_not_take_a_second_batch():
    (params, old, apply), batches = linen(), iter([X, 2 * X])

    def loss(params, batches):
        y, new = apply(params, old, next(batches))
        return jnp.inf * jnp.mean(y**2), new

    with pytest.warns(UserWarning, match="cannot rewind the iterator.*under jax.jit"):
        mpjax.grad(loss, STATE, has_aux=True)(params, batches)
    assert len(list(batches)) == 1


def test_a_bad_step_keeps_the_good_one_before_it():
    params, old, apply = linen()

    def step(statistics, weight):
        def loss(params):
            y, new = apply(params, statistics, X)
            return weight * jnp.mean(y**2), new

        return mpjax.grad(loss, STATE, has_aux=True)(params)[1]

    first, second = jax.jit(lambda w: (good := step(old, 1.0), step(good, w)))(jnp.inf)
    assert_identical(second, first)
    assert not np.array_equal(jax.tree.leaves(first)[0], jax.tree.leaves(old)[0])


def test_statistics_that_are_averaged_over_devices():
    params, old, apply = linen()

    def loss(params, x):
        y, new = apply(params, old, x)
        return lax.pmean(jnp.mean(y**2) * x[0, 0], "data"), lax.pmean(new, "data")

    mesh = make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    step = jax.jit(jax.shard_map(mpjax.grad(loss, STATE, has_aux=True), mesh=mesh, **specs))
    assert_identical(step(params, X.at[8, 0].set(3e4))[1], old)


def test_a_channel_that_skips_a_batch_keeps_its_average_in_haiku():
    def net(x):
        return hk.BatchNorm(False, False, 0.9)(x, True)

    model = mpjax.with_policy(hk.without_apply_rng(hk.transform_with_state(net)), POLICY)
    (params, state), bad = model.init(KEY, X), X.at[0, 0].set(jnp.inf)
    for x in (bad, X, bad, bad, bad, X):
        _, state = jax.jit(model.apply)(params, state, x)
    np.testing.assert_allclose(state["batch_norm/~/mean_ema"]["average"][0], X.mean(0), rtol=1e-5)
    assert state["batch_norm/~/mean_ema"]["counter"] == 5
