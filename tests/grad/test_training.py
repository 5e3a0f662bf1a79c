"""Whole train steps, with a stock TrainState and a stock nnx.Optimizer."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from support.helpers import (
    HALF_POLICIES,
    SHORT,
    assert_identical,
    leaf_dtypes,
    operand_dtypes,
    relative_error,
)
from support.training import X, Y, new_state, train_step

import mpjax


@pytest.mark.parametrize("policy", HALF_POLICIES)
def test_linen_matmuls_are_half_and_all_that_is_kept_is_float32(policy):
    state = new_state(policy)
    assert operand_dtypes(train_step, state, X, Y) == [SHORT[policy]] * 8
    state, grads, loss = jax.eval_shape(train_step, state, X, Y)
    moments = state.opt_state.inner_state[0]
    assert leaf_dtypes((state.params, state.batch_stats, moments.mu, moments.nu, grads, loss)) == {
        "float32"
    }


def test_a_batch_of_infs_in_mid_training_harms_nothing():
    step, start = jax.jit(train_step), new_state()

    def train(batches):
        state = start
        for x in batches:
            state, _, _ = step(state, x, Y)
        return state, state.apply_fn(
            {"params": state.params, "batch_stats": state.batch_stats}, X, train=False
        )

    (state, out), (_, expected) = train([X] * 5 + [X + jnp.inf] + [X] * 5), train([X] * 10)
    metrics = mpjax.scaling_metrics(state)
    assert (state.step, metrics.applied_steps, metrics.skipped_steps, metrics.scale) == (
        11,
        10,
        1,
        2**9,
    )
    assert relative_error(out, expected) < 1e-3  # the halved scale moves only subnormal gradients


def test_nnx_step_runs_in_half_and_skips():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(4, 8, (3, 3), dtype=jnp.float32, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nnx.Linear(8, 4, rngs=rngs),
    )
    model = mpjax.with_policy(model, "mixed_float16")
    optimizer = nnx.Optimizer(model, mpjax.with_loss_scaling(optax.adamw(1e-2)), wrt=nnx.Param)

    def step(model, optimizer, x):
        loss, grads = mpjax.value_and_grad(lambda m: optax.l2_loss(m(x), X).mean(), optimizer)(
            model
        )
        optimizer.update(model, grads)
        return loss, mpjax.scaling_metrics(optimizer)

    assert operand_dtypes(step, model, optimizer, X) == ["f16"] * 5
    step = nnx.jit(step)
    first, _ = step(model, optimizer, X)
    before = jax.tree.leaves((model, optimizer.opt_state.inner_state))
    assert not step(model, optimizer, X + jnp.inf)[1].grads_finite
    assert_identical(jax.tree.leaves((model, optimizer.opt_state.inner_state)), before)
    assert step(model, optimizer, X)[0] < first
    assert leaf_dtypes(model) == {"float32"}
