"""Continuing a plain fp32 run under the wrappers, with `with_weights`."""

import itertools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from support.helpers import assert_identical, leaf_dtypes, normal, relative_error

import mpjax

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ADAM, POLICY = optax.adam(1e-2), "mixed_bfloat16,params=bfloat16"
WEIGHTS = {"kernel": normal(0, 64, 64), "scale": normal(1, 3)}
HALF = {**WEIGHTS, "kernel": WEIGHTS["kernel"].astype(jnp.bfloat16)}
GRADS = jax.tree.map(jnp.sin, WEIGHTS)
PLAIN = ADAM.update(jax.tree.map(jnp.cos, WEIGHTS), ADAM.init(WEIGHTS))[1]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("weights", "moments", "accumulate", "like"),
    [
        pytest.param(*each, marks=() if each[:3] == ("exact", "int8", 2) else slow)
        for each in itertools.product(
            ["exact", "stochastic"], ["float32", "int8"], [1, 2], [HALF, WEIGHTS]
        )
        if each[0] == "exact" or each[3] is HALF
    ],
)
def test_the_run_goes_on_as_it_would_have(weights, moments, accumulate, like):
    tx = mpjax.optimizer(ADAM, weights=weights, moments=moments, accumulate=accumulate)
    fresh = tx.init(like)
    params, state = fresh.with_weights(WEIGHTS, PLAIN)
    assert jax.eval_shape(lambda: state) == jax.eval_shape(lambda: fresh)
    assert_identical(params, like if weights == "exact" else WEIGHTS)
    assert_identical(mpjax.master_weights(state, params), WEIGHTS)
    assert_identical(state.with_weights(WEIGHTS)[1], state)

    update, params = jax.jit(tx.update), like
    for _ in range(accumulate):
        updates, state = update(GRADS, state, params)
        params = optax.apply_updates(params, updates)
    moved = jax.tree.map(jnp.subtract, mpjax.master_weights(state, params), WEIGHTS)
    expected = ADAM.update(GRADS, PLAIN)[0]
    assert relative_error(moved["scale"], expected["scale"]) < 1e-3
    assert relative_error(moved, expected) < (0.05 if weights == "exact" else 0.6)


@pytest.mark.parametrize(
    "tx",
    [
        mpjax.optimizer(ADAM),
        mpjax.with_loss_scaling(ADAM),
        pytest.param(mpjax.with_master_weights(mpjax.with_compact_state(ADAM)), marks=slow),
        pytest.param(mpjax.with_compact_state(mpjax.with_master_weights(ADAM)), marks=slow),
    ],
)
def test_the_repair_in_the_error_works(tx):
    with pytest.raises(TypeError, match="was wrapped") as error:
        tx.update(GRADS, PLAIN, WEIGHTS)
    given = {"tx": tx, "params": WEIGHTS, "weights": WEIGHTS, "old_opt_state": PLAIN}
    params, state = eval(re.search(r"opt_state = (.*?\))\. ", str(error.value))[1], given)
    updates, _ = jax.jit(tx.update)(GRADS, state, params)
    assert relative_error(updates, ADAM.update(GRADS, PLAIN)[0]) < 0.05


def test_a_train_state_that_got_only_the_new_optimizer():
    old = TrainState.create(apply_fn=None, params=WEIGHTS, tx=ADAM)
    with pytest.raises(ValueError, match="with_weights"):
        mpjax.grad(jnp.sum, old.replace(tx=mpjax.optimizer(ADAM)))


def test_master_weights_inside_a_chain():
    tx = mpjax.with_loss_scaling(optax.chain(optax.clip(1), mpjax.with_master_weights(ADAM)))
    params, state = tx.init(HALF).with_weights(WEIGHTS, (optax.EmptyState(), PLAIN))
    assert_identical(mpjax.master_weights(state, params), WEIGHTS)
    assert_identical(state.inner_state[1].inner_state, PLAIN)


def test_a_plain_state_that_was_restored_as_a_dict():
    fresh, restored = mpjax.optimizer(ADAM).init(HALF), serialization.to_state_dict(PLAIN)
    assert_identical(fresh.with_weights(WEIGHTS, restored), fresh.with_weights(WEIGHTS, PLAIN))


@pytest.mark.parametrize(
    "other",
    [
        optax.sgd(1.0).init(WEIGHTS),
        ADAM.init({**WEIGHTS, "scale": jnp.ones(4)}),
        optax.adam(optax.constant_schedule(1.0)).init(WEIGHTS),
    ],
)
def test_the_state_of_another_optimizer_is_refused(other):
    with pytest.raises(ValueError, match="plain optax state of the same optimizer"):
        mpjax.optimizer(ADAM).init(HALF).with_weights(WEIGHTS, other)


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"moments": "int8", "accumulate": 2}, marks=slow)]
)
def test_nnx(settings):
    wide = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    old = nnx.Optimizer(wide, ADAM, wrt=nnx.Param)
    old.update(wide, jax.tree.map(jnp.cos, nnx.state(wide)))
    model = mpjax.with_policy(wide, POLICY)
    new = nnx.Optimizer(model, mpjax.optimizer(ADAM, **settings), wrt=nnx.Param)

    params, new.opt_state = new.opt_state.with_weights(nnx.state(wide, nnx.Param), old.opt_state)
    nnx.update(model, params)

    assert_identical(jax.tree.leaves(mpjax.master_weights(new, model)), jax.tree.leaves(wide))
    grads = jax.tree.map(jnp.sin, nnx.state(wide))
    for _ in range(settings.get("accumulate", 1)):
        nnx.jit(nnx.Optimizer.update)(new, model, grads)
    old.update(wide, grads)
    assert leaf_dtypes(model) == {"bfloat16"}
    ours = jax.tree.leaves(mpjax.master_weights(new, model))
    assert relative_error(ours, jax.tree.leaves(wide)) < 0.005


def test_equinox_whose_wrapped_model_has_another_structure():
    wide = eqx.nn.Linear(4, 4, key=jax.random.key(0))
    tx = mpjax.optimizer(ADAM)
    state = tx.init(mpjax.with_policy(wide, POLICY))
    params, state = state.with_weights(wide, ADAM.update(wide, ADAM.init(wide))[1])
    model = mpjax.with_policy(params, POLICY)
    assert_identical(jax.tree.leaves(mpjax.master_weights(state, model)), jax.tree.leaves(wide))
    tx.update(model, state, model)
