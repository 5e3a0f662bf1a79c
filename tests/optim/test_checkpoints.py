import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from support.checkpoints import through_msgpack, through_orbax
from support.helpers import assert_identical
from support.training import X, Y, new_state, train_step

import mpjax

BATCHES = [X, X + jnp.inf, -X, X, 2 * X]


@pytest.mark.parametrize("round_trip", [through_orbax, through_msgpack])
def test_linen_resumes_bit_for_bit(round_trip, tmp_path):
    step, start = jax.jit(train_step), new_state()

    def train(state, batches):
        for x in batches:
            state, _, _ = step(state, x, Y)
        return state

    restored = round_trip(train(start, BATCHES[:2]), start, tmp_path)
    assert mpjax.scaling_metrics(restored).consecutive_skips == 1
    assert_identical(train(restored, BATCHES[2:]), train(start, BATCHES))


ADAM = optax.adam(1e-2)
WRAPPED = mpjax.with_loss_scaling(ADAM, initial_scale=2.0**8, growth_interval=2)


def nnx_run(tx=WRAPPED):
    model = mpjax.with_policy(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), "mixed_float16")
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}


@nnx.jit
def nnx_step(model, optimizer, x):
    optimizer.update(model, mpjax.grad(lambda m: jnp.mean(m(x) ** 2), optimizer)(model))


@pytest.mark.parametrize("round_trip", [through_orbax, through_msgpack])
def test_nnx_resumes_bit_for_bit(round_trip, tmp_path):
    whole, resumed = nnx_run(), nnx_run()
    for x in BATCHES[:3]:
        nnx_step(**whole, x=x)
    saved, target = (nnx.to_pure_dict(nnx.state(run)) for run in (whole, resumed))
    nnx.update(resumed, round_trip(saved, target, tmp_path))
    for x in BATCHES[3:]:
        nnx_step(**whole, x=x)
        nnx_step(**resumed, x=x)
    assert_identical(nnx.state(resumed), nnx.state(whole))


def test_the_wrapper_can_be_added_and_removed_midway():
    params = grads = jnp.arange(3.0)
    plain = ADAM.update(grads, ADAM.init(params))[1]
    with pytest.raises(TypeError, match="with_weights"):
        WRAPPED.update(grads, plain)
    _, state = WRAPPED.update(grads, WRAPPED.init(params)._replace(inner_state=plain))
    assert_identical(
        ADAM.update(grads, state.inner_state), ADAM.update(grads, ADAM.update(grads, plain)[1])
    )


def test_the_stored_format_of_release_0_1_opens():
    """The file was written by release 0.1. Never write it again: migrate."""
    data = (pathlib.Path(__file__).parents[1] / "data" / "optimizer_state_0_1.msgpack").read_bytes()
    params = {"w": jnp.zeros(2)}
    tx = mpjax.with_loss_scaling(
        optax.sgd(1.0, momentum=0.5), initial_scale=4.0, min_scale=2.0, growth_interval=3
    )
    state = serialization.from_bytes(tx.init(params), data)
    assert mpjax.scaling_metrics(state)._asdict() == {
        "scale": 2,
        "grads_finite": False,
        "applied_steps": 2,
        "skipped_steps": 3,
        "consecutive_skips": 3,
        "skips_at_floor": 2,
    }
    updates, state = tx.update({"w": jnp.zeros(2)}, state)
    np.testing.assert_array_equal(updates["w"], [-0.75, -1.5])
    assert state.steps_since_change == 1
