"""The wrappers in each framework: training, resuming, and the files that they have stored."""

import pathlib

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from support.checkpoints import through_msgpack, through_orbax
from support.helpers import assert_identical, leaf_dtypes, normal, relative_error

import mpjax

POLICY, X = "mixed_bfloat16,params=bfloat16", normal(0, 32, 64)
ADAM = optax.adamw(1e-5)
TX = mpjax.with_loss_scaling(mpjax.with_master_weights(mpjax.with_compact_state(ADAM)))


def loss(outputs):
    return optax.l2_loss(outputs, X[::-1]).mean()


def linen(tx):
    """What is saved, a step on that, and its parameters and optimizer's state."""
    dense = nn.Dense(64, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "a")))
    model = mpjax.with_policy(dense, POLICY)

    def step(state):
        grads = mpjax.grad(lambda p: loss(model.apply({"params": p}, X)), state)(state.params)
        assert leaf_dtypes(grads) == leaf_dtypes(state.params)
        return state.apply_gradients(grads=grads)

    start = TrainState.create(apply_fn=None, tx=tx, **model.init(jax.random.key(0), X))
    return start.replace(step=jnp.int32(0)), step, lambda state: (state, state.params)


def in_nnx(tx):
    model = mpjax.with_policy(nnx.Linear(64, 64, rngs=nnx.Rngs(0)), POLICY)
    graphdef, start = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def step(saved):
        model, optimizer = nnx.merge(graphdef, saved)
        grads = mpjax.grad(lambda model: loss(model(X)), optimizer)(model)
        assert leaf_dtypes(grads) == {"bfloat16"}
        optimizer.update(model, grads)
        return nnx.to_pure_dict(nnx.state((model, optimizer)))

    return nnx.to_pure_dict(start), step, lambda saved: nnx.merge(graphdef, saved)[::-1]


def equinox(tx):
    model = mpjax.with_policy(eqx.nn.MLP(64, 64, 64, 1, key=jax.random.key(0)), POLICY)
    params, static = eqx.partition(model, eqx.is_inexact_array)
    start, structure = jax.tree.flatten((tx.init(params), params))

    def step(saved):
        state, params = structure.unflatten(saved)
        grads = mpjax.grad(lambda m: loss(jax.vmap(m)(X)), state)(eqx.combine(params, static))
        assert leaf_dtypes(grads) == {"bfloat16"}
        updates, state = tx.update(grads, state, eqx.combine(params, static))
        return jax.tree.leaves((state, optax.apply_updates(params, updates)))

    return start, step, structure.unflatten


def haiku(tx):
    net = mpjax.with_policy(hk.transform(lambda x: hk.Linear(64)(x)), POLICY)

    def step(saved):
        state, params = saved
        grads = mpjax.grad(lambda p: loss(net.apply(p, None, X)), state)(params)
        assert leaf_dtypes(grads) == {"bfloat16"}
        updates, state = tx.update(grads, state, params)
        return state, optax.apply_updates(params, updates)

    params = net.init(jax.random.key(0), X)
    return (tx.init(params), params), step, lambda saved: saved


@pytest.mark.parametrize("round_trip", [through_orbax, through_msgpack])
@pytest.mark.parametrize("framework", [linen, in_nnx, equinox, haiku])
@pytest.mark.sampled(3)
def test_it_trains_and_resumes_bit_for_bit(framework, round_trip, tmp_path):
    start, step, parts = framework(TX)
    step = jax.jit(step)
    middle = step(step(start))
    end = step(step(middle))
    assert_identical(step(step(round_trip(middle, start, tmp_path))), end)
    first, last = (jax.tree.leaves(mpjax.master_weights(*parts(x))) for x in (start, end))
    for x, y in zip(first, last, strict=True):
        assert np.median(abs(y - x)) == pytest.approx(4e-5, rel=0.1)  # Adam moves by its rate


@pytest.mark.parametrize("round_trip", [through_orbax, through_msgpack])
@pytest.mark.parametrize("framework", [linen, in_nnx, equinox, haiku])
@pytest.mark.sampled(3)
def test_stochastic_weights_resume_in_the_middle_of_a_sum(framework, round_trip, tmp_path):
    tx = mpjax.optimizer(optax.adam(1e-4), weights="stochastic", moments="int8", accumulate=2)
    start, step, parts = framework(tx)
    step = jax.jit(step)
    middle = step(step(step(start)))
    end = step(middle)
    assert_identical(step(round_trip(middle, start, tmp_path)), end)
    first, last = (jax.tree.leaves(mpjax.master_weights(*parts(x))) for x in (start, end))
    moved = np.concatenate([abs(y - x).ravel() for x, y in zip(first, last, strict=True)])
    assert moved.mean() == pytest.approx(2e-4, rel=0.1)


def test_linen_boxes_give_every_array_its_parameters_spec():
    state = linen(TX)[0].opt_state
    specs = nn.get_partition_spec(state).inner_state
    moment = specs.inner_state.inner_state[0].nu
    found = specs.remainders, moment.codes, moment.scales
    assert [each["kernel"] for each in found] == [jax.P(None, "a")] * 3


@pytest.mark.slow
def test_a_running_nnx_job_with_a_shared_parameter_moves_in_and_out():
    def tied():
        model = nnx.Sequential(*(nnx.Linear(64, 64, rngs=nnx.Rngs(n)) for n in range(2)))
        model.layers[1].kernel = model.layers[0].kernel
        return model

    wide, half = tied(), mpjax.with_policy(tied(), POLICY)
    plain = nnx.Optimizer(wide, ADAM, wrt=nnx.Param)
    plain.update(wide, nnx.grad(lambda model: loss(model(X)))(wide))
    small = nnx.Optimizer(
        half, mpjax.with_master_weights(mpjax.with_compact_state(ADAM)), wrt=nnx.Param
    )

    params, state = small.opt_state.with_weights(nnx.state(wide, nnx.Param))
    nnx.update(half, params)
    small.opt_state = state._replace(
        inner_state=state.inner_state.with_inner_state(plain.opt_state)
    )

    assert_identical(jax.tree.leaves(mpjax.master_weights(small, half)), jax.tree.leaves(wide))
    moments = jax.tree.leaves(small.opt_state.inner_state.expanded()[0].mu)
    assert 0 < relative_error(moments, jax.tree.leaves(plain.opt_state[0].mu)) < 0.05
    small.update(half, nnx.grad(lambda model: loss(model(X)))(half))
    assert small.opt_state.inner_state.inner_state[0].count[...] == 2


def stored_run():
    """The file has this after three steps, with the fp32 values. Never write it again: migrate."""
    params = {
        "kernel": jnp.sin(jnp.arange(4200.0)).reshape(14, 300).astype(jnp.bfloat16),
        "scale": jnp.full(3, 0.1, jnp.float16),
        "bias": jnp.zeros(3),
    }
    return params, TX.init(params)


def test_a_stored_state_keeps_its_meaning():
    stored = (
        pathlib.Path(__file__).parents[1] / "data" / "master_and_compact.msgpack"
    ).read_bytes()
    params, state = stored_run()
    wide = optax.tree.cast(params, jnp.float32)
    target = {"params": params, "state": state, "weights": wide, "adam": ADAM.init(wide)}
    found = serialization.from_bytes(target, stored)
    assert jax.tree.map(jnp.shape, found) == jax.tree.map(jnp.shape, target)
    assert_identical(mpjax.master_weights(found["state"], found["params"]), found["weights"])
    moments = found["state"].inner_state.inner_state.expanded()[0]
    assert_identical(moments.nu, found["adam"][0].nu)
    assert relative_error(moments.mu, found["adam"][0].mu) < 1e-6
    _, state = TX.update(wide, found["state"], found["params"])
    assert optax.tree.get(state, "count") == 4
