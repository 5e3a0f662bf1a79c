"""`with_compact_state` against the same optimizer in fp32."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support.helpers import assert_identical, make_mesh, normal, relative_error

import mpjax
from mpjax import with_compact_state

SHAPE = 16, 256
ADAM = optax.adam(1.0)
ROWS, COLUMNS = (1000.0 ** -np.random.default_rng(0).random(x) for x in ((16, 1), (1, 256)))


def sparse(key, share):
    return jax.random.uniform(jax.random.fold_in(key, 1), SHAPE) < share


# Each gives the factor of a normal gradient, from a key and the step.
KINDS = {
    "ordinary": lambda key, step: 1.0,
    "sparse": lambda key, step: sparse(key, 0.02),
    "tiny": lambda key, step: 1e-12,
    "unlike rows": lambda key, step: ROWS,
    "unlike columns": lambda key, step: COLUMNS,
    "alternating": lambda key, step: np.where(np.arange(256) % 2, 1, 1e-3),
    "all at once": lambda key, step: ROWS * COLUMNS * sparse(key, 0.1),
    "shrinking": lambda key, step: COLUMNS * 0.997**step,
    "after a spike": lambda key, step: jnp.where((step == 3) & sparse(key, 0.02), 1e6, 1),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def totals(tx, steps, kind):
    """The sum of the updates, that of their sizes, and the largest."""
    factors = [lambda *x, f=f: jnp.ones(SHAPE) * f(*x) for f in KINDS.values()]

    def body(carry, step):
        state, total, size, largest = carry
        key = jax.random.fold_in(jax.random.key(0, impl="rbg"), step)
        grads = jax.random.normal(key, SHAPE) * lax.switch(kind, factors, key, step)
        x, state = tx.update(grads, state, zeros)
        return (state, total + x, size + abs(x), jnp.maximum(largest, abs(x).max())), None

    zeros = jnp.zeros(SHAPE)
    return lax.scan(body, (tx.init(zeros), zeros, zeros, 0.0), jnp.arange(steps))[0][1:]


def assert_follows(compact, plain, steps, kind):
    pair = (totals(tx, steps, list(KINDS).index(kind)) for tx in (compact, plain))
    (total, size, largest), exact = jax.device_get(list(pair))
    assert 0 < relative_error(total, exact[0]) < 0.2
    assert all(abs(size.sum(n) / exact[1].sum(n) - 1).max() < 0.25 for n in (0, 1))
    assert largest < 2.5 * exact[2]


COMPACT_ADAM = with_compact_state(ADAM)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(3)
def test_adam_never_blows_up(kind):
    assert_follows(COMPACT_ADAM, ADAM, 1000, kind)


def in_partition(tx):
    return optax.partition({"trained": tx, "frozen": optax.set_to_zero()}, "trained")


# Each with the bytes of state that it has for a parameter.
OPTIMIZERS = {
    "MultiSteps": (optax.MultiSteps(ADAM, 4).gradient_transformation(), 6),
    "lamb": (optax.lamb(1.0), 2),
    "radam": (optax.radam(1.0), 2),
    "adamax": (optax.adamax(1.0), 2),
    "adan": (optax.adan(1.0), 7),
    "ademamix": (optax.contrib.ademamix(1.0), 6),
    "amsgrad": (optax.amsgrad(1.0), 3),
    "lion": (optax.lion(1.0, 0.9, 0.95), 1),
    "momentum": (optax.sgd(1.0, 0.9), 1),
    "novograd": (optax.novograd(1.0), 1),
    "rmsprop": (optax.rmsprop(1.0, momentum=0.9), 2),
    "corrected rmsprop": (optax.rmsprop(1.0, bias_correction=True), 1),
    "yogi": (optax.yogi(1.0), 2),
    "chain": (optax.chain(optax.clip_by_global_norm(1.0), optax.nadamw(1.0)), 2),
    "mu_dtype in a cond": (optax.apply_if_finite(optax.adam(1.0, mu_dtype=jnp.bfloat16), 1), 2),
    "partition": (in_partition(ADAM), 2),
    "inject_hyperparams": (optax.inject_hyperparams(optax.adamw)(1.0), 2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(7)
def test_optimizers(name):
    plain, size = OPTIMIZERS[name]
    state = jax.eval_shape(with_compact_state(plain).init, jnp.zeros(SHAPE))
    found = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) / np.prod(SHAPE)
    assert size < found < size + 0.25
    assert_follows(with_compact_state(plain), plain, 100, "unlike columns")


@pytest.mark.slow
def test_a_variance_decays():
    def body(state, _):
        return COMPACT_ADAM.update(jnp.zeros(SHAPE), state)[1], None

    _, start = COMPACT_ADAM.update(
        normal(0, *SHAPE) + 5 * COLUMNS, COMPACT_ADAM.init(normal(0, *SHAPE))
    )
    end, _ = lax.scan(body, start, length=2000)
    sizes = np.sqrt(0.999**2000 * start.expanded()[0].nu / end.expanded()[0].nu)
    assert abs(sizes.mean(0) - 1).max() < 0.25  # rounded to nearest, they would be 0.37


def some_steps(tx, params, transform=jax.jit):
    update, state = transform(tx.update), tx.init(params)
    for n in range(3):
        grads = jax.tree.map(lambda x, n=n: jnp.sin((n + 1) * x), params)
        updates, state = update(grads, state, params)
    return updates, state


@pytest.mark.parametrize(
    "shape", [(3, 50257), (4099,), (50257, 2), (3, 3, 24, 40), (8, 8, 8, 8), (1, 1000, 5)]
)
@pytest.mark.sampled(3)
def test_any_shape(shape):
    (updates, state), (expected, _) = (
        some_steps(x, normal(0, *shape)) for x in (COMPACT_ADAM, ADAM)
    )
    assert state.inner_state[0].mu.codes.dtype == jnp.int8
    assert relative_error(updates, expected) < 0.05


def test_small_arrays_and_other_state_stay_exact():
    params = {"large": normal(0, *SHAPE), "small": normal(1, 4095)}
    plain = optax.chain(optax.ema(0.9), ADAM)
    pair = (some_steps(tx, params, lambda f: f) for tx in (with_compact_state(plain), plain))
    (updates, state), (expected, exact) = pair
    assert_identical(updates["small"], expected["small"])
    assert_identical(state.inner_state[0], exact[0])


@pytest.mark.parametrize(
    "tx", [optax.sgd(1.0), optax.adafactor(1.0), optax.rmsprop(1.0, centered=True)]
)
def test_it_warns_if_it_finds_nothing(tx):
    with pytest.warns(UserWarning, match="no moments to store in 8 bits"):
        with_compact_state(tx).init(jnp.zeros(SHAPE))


def test_an_overflow_spoils_no_neighbour():
    grads = normal(0, *SHAPE)
    _, state = COMPACT_ADAM.update(grads.at[:, ::32].set(1e25), COMPACT_ADAM.init(grads))
    updates, _ = COMPACT_ADAM.update(grads, state)
    assert np.quantile(abs(abs(updates.reshape(-1, 32)[:, 1:]) - 1), 0.99) < 0.1


def test_an_effect_of_the_optimizer_runs_once():
    calls = []
    logged = optax.stateless(lambda x, _: (jax.debug.callback(lambda: calls.append(1)), x)[1])
    some_steps(with_compact_state(optax.chain(ADAM, logged)), normal(0, *SHAPE))
    jax.effects_barrier()
    assert len(calls) == 3


def test_moments_that_have_not_changed_keep_their_values():
    _, state = some_steps(COMPACT_ADAM, normal(0, *SHAPE))
    again = state._replace(roundings=state.roundings + 1).with_inner_state(state.expanded())
    for x, y in zip(again.expanded()[0][1:], state.expanded()[0][1:], strict=True):
        assert np.isclose(x, y, rtol=1e-6, atol=0).mean() > 0.95


def test_mistakes_name_their_repair():
    params = jnp.zeros(SHAPE)
    with pytest.raises(ValueError, match=r"with_loss_scaling\(with_compact_state"):
        with_compact_state(mpjax.with_loss_scaling(ADAM)).init(params)
    with pytest.raises(TypeError, match="with_weights"):
        COMPACT_ADAM.update(params, ADAM.init(params))
    with pytest.raises(TypeError, match="state has become a plain dict"):
        COMPACT_ADAM.update(params, COMPACT_ADAM.init(params)._asdict())


BOTH = mpjax.with_master_weights(COMPACT_ADAM)
SHARDINGS = [
    ((64, 1000), P(None, "a")),
    ((128, 96), P("a")),
    ((1001, 16), P(None, "a")),
    ((4, 16, 768), P(None, None, "a")),
]


@pytest.mark.parametrize(("shape", "spec"), SHARDINGS)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.cpu_only("it needs four devices")
@pytest.mark.sampled(3)
def test_the_state_shards_as_its_parameter_and_nothing_is_sent(shape, spec, kind):
    whole = normal(0, *shape).astype(jnp.bfloat16)
    expected = some_steps(BOTH, whole)
    with jax.set_mesh(make_mesh((4,), ("a",), (kind,))), warnings.catch_warnings(action="error"):
        params = jax.device_put(whole, spec)
        fresh, found = BOTH.init(params), some_steps(BOTH, params)
        text = jax.jit(BOTH.update).lower(params, fresh, params).compile().as_text()
    for x in (x for x in jax.tree.leaves((fresh, found)) if x.ndim):
        assert x.sharding.is_equivalent_to(params.sharding, x.ndim)
    assert not any(kind in text for kind in ("all-", "collective-"))
    assert relative_error(found[0], expected[0]) < 0.01


@pytest.mark.parametrize(("length", "shards"), [(768, 6), (768, 16), (4096, 128), (1000, 8)])
def test_the_scales_divide_as_their_axis_does(length, shards):
    state = jax.eval_shape(COMPACT_ADAM.init, jnp.zeros((64, length)))
    assert state.inner_state[0].mu.scales.shape[1] % shards == 0


@pytest.mark.cpu_only("it needs four devices")
def test_under_shard_map_replicas_stay_identical():
    mesh, spec = make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2), P(None, "model")
    params = normal(0, 16, 384)  # a shard alone would be too small to have codes
    specs = jax.tree.map(lambda x: spec if x.ndim else P(), COMPACT_ADAM.init(params))
    options = {"in_specs": (spec, specs, spec), "out_specs": (spec, specs), "check_vma": False}
    updates, state = some_steps(
        COMPACT_ADAM, params, lambda f: jax.jit(jax.shard_map(f, mesh=mesh, **options))
    )
    assert relative_error(updates, some_steps(ADAM, params)[0]) < 0.05
    for x in jax.tree.leaves(state):
        shards = {
            (str(each.index), np.asarray(each.data).tobytes()) for each in x.addressable_shards
        }
        assert len(shards) == (2 if x.ndim else 1)
