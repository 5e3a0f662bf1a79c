"""Four simulated devices, and two real processes."""

import os
import pathlib
import re
import socket
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support.helpers import (
    assert_identical,
    leaf_dtypes,
    lowered_matmuls,
    make_mesh,
    normal,
    relative_error,
    require_devices,
)
from support.training import X, Y, loss_and_grads, new_state, train_step

import mpjax

FAULTY = X.at[-1].set(jnp.inf)  # on the last shard alone


def mesh_of(axis_type=AxisType.Auto):
    return make_mesh((4,), ("data",), axis_types=(axis_type,))


def split_last(array):
    return P(*[None] * (array.ndim - 1), "data") if np.ndim(array) > 1 else P()


def automatic(spec_of):
    mesh = mesh_of()
    state = jax.tree.map(
        lambda a: jax.device_put(a, jax.NamedSharding(mesh, spec_of(a))), new_state()
    )
    return state, jax.jit(
        train_step, in_shardings=(None, *[jax.NamedSharding(mesh, P("data"))] * 2)
    )


def manual_step(is_checked):
    def step(state, x, y):
        # A checked shard_map sums the gradients of replicated parameters by itself.
        reduce = (lambda loss: lax.pmean(loss, "data")) if is_checked else (lambda loss: loss)
        (loss, stats), grads = loss_and_grads(state, x, y, reduce)
        grads = grads if is_checked else lax.pmean(grads, "data")
        return state.apply_gradients(grads=grads, batch_stats=stats), grads, lax.pmean(loss, "data")

    return step


def shard_mapped(is_checked):
    specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": P()}
    step = jax.shard_map(manual_step(is_checked), mesh=mesh_of(), check_vma=is_checked, **specs)
    return new_state(axis_name="data"), jax.jit(step)


def pmapped():
    require_devices(4)
    step = jax.pmap(manual_step(False), "data", in_axes=(None, 0, 0), out_axes=None)
    return new_state(axis_name="data"), lambda s, x, y: step(
        s, x.reshape(4, 4, 4, 4, 4), y.reshape(4, 4, 4)
    )


LAYOUTS = {
    "data-parallel": lambda: automatic(lambda _: P()),
    "fully-sharded": lambda: automatic(split_last),
    "shard_map": lambda: shard_mapped(True),
    "shard_map-unchecked": lambda: shard_mapped(False),
    "pmap": pmapped,
}


@pytest.fixture(scope="module")
def on_one_device():
    return jax.jit(train_step)(new_state(), X, Y)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_match_one_device_and_one_overflow_stops_all(layout, on_one_device):
    start, step = LAYOUTS[layout]()
    (state, grads, _), (expected, expected_grads, _) = step(start, X, Y), on_one_device
    assert relative_error(grads, expected_grads) < 1e-3
    assert relative_error(state.batch_stats, expected.batch_stats) < 1e-5
    assert leaf_dtypes(state.batch_stats) == {"float32"}
    state, _, _ = step(start, FAULTY, Y)
    assert_identical((state.params, state.batch_stats), (start.params, start.batch_stats))
    assert {float(shard.data) for shard in state.opt_state.loss_scale.addressable_shards} == {2**9}


@pytest.mark.parametrize("is_fully_sharded", [False, True])
def test_explicit_axes(is_fully_sharded):
    model = mpjax.with_policy(nn.Sequential([nn.Dense(8), nn.gelu, nn.Dense(4)]), "mixed_float16")
    tx, x = mpjax.with_loss_scaling(optax.adam(0.1), initial_scale=256), normal(0, 16, 8)

    def step(params, state, x, gather=lambda p: p):
        grads = mpjax.grad(lambda p: jnp.mean(model.apply(gather(p), x) ** 2), state)(params)
        return grads, tx.update(grads, state)[1]

    params = model.init(jax.random.key(0), x)
    expected, _ = step(params, tx.init(params), x)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        params = jax.tree.map(
            lambda a: jax.device_put(a, split_last(a) if is_fully_sharded else P()), params
        )
        sharded = jax.jit(lambda x: step(params, tx.init(params), x, lambda p: jax.reshard(p, P())))
        grads, state = sharded(jax.device_put(x, P("data")))
        assert state.grads_finite
        assert not sharded(
            jax.device_put(np.where(np.arange(16)[:, None] == 15, np.inf, x), P("data"))
        )[1].grads_finite
    assert relative_error(grads, expected) < 1e-5


def all_reduces(step, *args):
    """(dtype, shape) of each floating array that the compiled program sums across devices."""
    lines = re.findall(r"= (.*?) all-reduce(?:-start)?\(", step.lower(*args).compile().as_text())
    return {found for line in lines for found in re.findall(r"(f16|f32)\[([\d,]*)\]", line)}


def test_gradients_and_statistics_are_summed_across_devices_in_float32():
    state, step = automatic(lambda _: P())
    found = all_reduces(step, state, X, Y)
    assert {("f32", "8,8"), ("f32", "8")} <= found
    assert {shape.count(",") for dtype, shape in found if dtype == "f16"} <= {3}  # the convolution
    state, step = shard_mapped(True)
    assert {dtype for dtype, _ in all_reduces(step, state, X, Y)} == {"f32"}


def test_a_tpu_gets_float32_convolution_gradients_too():
    found = lowered_matmuls(train_step, new_state(), X, Y, platform="tpu")
    assert [(m.lhs, m.result) for m in found if m.op == "convolution"] == [
        ("f16", "f16"),
        ("f16", "f32"),
    ]


@pytest.mark.parametrize(
    ("is_checked", "axis_name"), [(True, None), (True, "data"), (False, ["data"])]
)
def test_devices_that_hold_different_gradients_skip_together(is_checked, axis_name):
    tx = mpjax.with_loss_scaling(optax.sgd(1.0), axis_name=axis_name)

    @jax.shard_map(
        mesh=mesh_of(), in_specs=(P("data"), P()), out_specs=(P("data"), P()), check_vma=is_checked
    )
    def update(grads, state):
        return tx.update(grads, state)

    updates, state = jax.jit(update)(jnp.ones(8).at[7].set(jnp.nan), tx.init(jnp.ones(8)))
    assert (updates == 0).all()
    assert {float(shard.data) for shard in state.loss_scale.addressable_shards} == {2**14}


@pytest.mark.cpu_only("each process needs a device of its own")
@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    tests = pathlib.Path(__file__).parents[1]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {
        "XLA_FLAGS": "--xla_allow_excess_precision=false",
        "PYTHONPATH": os.pathsep.join(map(str, (tests.parent, tests))),
    }
    commands = [
        [sys.executable, "-m", "support.two_processes", str(port), str(n)] for n in range(2)
    ]
    workers = [
        subprocess.Popen(c, env=environment, stdout=subprocess.PIPE, text=True) for c in commands
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0].splitlines()[-1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert outputs[0] == outputs[1]
    assert outputs[0].startswith("applied 2, skipped 1, scale 512, parameters")
