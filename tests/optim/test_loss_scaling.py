import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support.helpers import assert_identical, leaf_dtypes, normal, relative_error

import mpjax

PARAMS = {"w": normal(0, 4, 3), "b": jnp.array([0.0, -0.0, 1.0])}
GOOD = jax.tree.map(jnp.ones_like, PARAMS)
BAD = {**GOOD, "b": jnp.array([0.0, jnp.inf, 0.0])}
SGD = optax.sgd(0.1)


def stepper(tx):
    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def run(tx, gradients):
    step, carry = stepper(tx), (PARAMS, tx.init(PARAMS))
    for grads in gradients:
        carry = step(*carry, grads)
    return carry


def metrics_after(gradients, **settings):
    return mpjax.scaling_metrics(run(mpjax.with_loss_scaling(SGD, **settings), gradients)[1])


ADAMW = optax.adamw(optax.cosine_decay_schedule(0.1, 20), weight_decay=0.1)
OPTIMIZERS = {
    "clip-adamw-ema": optax.chain(optax.clip_by_global_norm(1.0), ADAMW, optax.ema(0.9)),
    "accumulation": optax.MultiSteps(ADAMW, 3),
    "noise": optax.chain(optax.add_noise(0.1, 0.5, jax.random.key(0)), SGD),
    "frozen": optax.partition({"on": ADAMW, "off": optax.set_to_zero()}, {"w": "on", "b": "off"}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled(5)
def test_bad_steps_leave_what_the_good_steps_alone_would(name, seed):
    rng, tx = random.Random(seed), OPTIMIZERS[name]
    wrapped = mpjax.with_loss_scaling(tx)
    good = [jax.tree.map(lambda p, n=n: normal(n, *p.shape), PARAMS) for n in range(12)]
    mixed = []
    for grads in good:
        while rng.random() < 0.5:
            fault = rng.choice([np.inf, -np.inf, np.nan, 1e25])
            mixed.append({**grads, "w": grads["w"].at[rng.randrange(4), 0].set(fault)})
        mixed.append(grads)
    params, state = run(wrapped, mixed)
    clean_params, clean_state = run(wrapped, good)
    assert_identical((params, state.inner_state), (clean_params, clean_state.inner_state))
    assert (state.applied_steps, state.skipped_steps) == (12, len(mixed) - 12)
    with jax.disable_jit():  # op by op, so that no fusion moves a last bit
        params, state = run(wrapped, mixed)
        assert_identical((params, state.inner_state), run(tx, good))


@pytest.mark.parametrize("seed", range(4))
def test_scale_follows_an_independent_model(seed):
    rng = random.Random(seed)
    interval, floor, cap = rng.randint(1, 4), 2.0**-3, 2.0**3
    tx = mpjax.with_loss_scaling(
        SGD,
        initial_scale=1.0,
        growth_interval=interval,
        growth_factor=4.0,
        min_scale=floor,
        max_scale=cap,
    )
    step, state = stepper(tx), tx.init(PARAMS)
    scale, streak, skips, seen = 1.0, 0, 0, set()
    for n in range(200):
        is_good = rng.random() < (0.95 if n // 25 % 2 else 0.2)
        _, state = step(PARAMS, state, GOOD if is_good else BAD)
        streak, skips = (streak + 1, 0) if is_good else (0, skips + 1)
        if not is_good:
            scale = max(scale / 2, floor)
        elif streak == interval:
            scale, streak = min(scale * 4, cap), 0
        metrics = mpjax.scaling_metrics(state)
        assert (metrics.scale, metrics.grads_finite, metrics.consecutive_skips) == (
            scale,
            is_good,
            skips,
        )
        seen.add(scale)
    assert {floor, cap} <= seen


def test_a_static_scale_still_skips():
    metrics = metrics_after([GOOD, BAD, GOOD, GOOD], dynamic=False, growth_interval=1)
    assert (metrics.scale, metrics.applied_steps, metrics.skipped_steps) == (2.0**15, 3, 1)


def test_300_bad_steps_apply_nothing_and_show_the_run_stuck():
    tx = mpjax.with_loss_scaling(ADAMW)
    params, state = run(tx, [BAD] * 300)
    assert_identical((params, state.inner_state), (PARAMS, ADAMW.init(PARAMS)))
    assert np.signbit(params["b"]).tolist() == [False, True, False]
    metrics = mpjax.scaling_metrics(state)
    assert (metrics.scale, metrics.consecutive_skips, metrics.skips_at_floor) == (1, 300, 285)
    params, state = stepper(tx)(params, state, GOOD)
    assert relative_error(params, run(ADAMW, [GOOD])[0]) < 1e-7
    assert mpjax.scaling_metrics(state).skips_at_floor == 0


def test_the_step_has_no_callback():
    def lowered(inner):
        tx = mpjax.with_loss_scaling(inner)
        return stepper(tx).lower(PARAMS, tx.init(PARAMS), GOOD).as_text()

    assert "callback" not in lowered(ADAMW)
    assert "callback" in lowered(optax.stateless(lambda g, _: jax.debug.print("{}", g) or g))


def test_the_state_can_be_donated():
    tx = mpjax.with_loss_scaling(ADAMW)
    # Without `keep_unused`, jit would drop the fields that an update only writes.
    update = jax.jit(tx.update, donate_argnums=1, keep_unused=True)
    state = tx.init(PARAMS)
    for _ in range(2):
        donated, (_, state) = state, update(GOOD, state, PARAMS)
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(donated))
    assert state.applied_steps == 2
    # The control: fields that share a buffer cannot be donated.
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="donate"):
        update(GOOD, state._replace(skipped_steps=state.applied_steps), PARAMS)


def test_extra_arguments_reach_the_inner_transformation():
    tx = mpjax.with_loss_scaling(optax.chain(SGD, optax.contrib.reduce_on_plateau()))
    _, state = tx.update(GOOD, tx.init(PARAMS), PARAMS, value=3.0)
    assert optax.tree.get(state, "best_value") == 3.0


def test_unusual_leaves():
    params = {
        "complex": jnp.ones(2, jnp.complex64),
        "int": jnp.arange(2),
        "none": None,
        "masked": jnp.ones(2),
    }
    mask = {"complex": True, "int": False, "none": None, "masked": False}
    tx = mpjax.with_loss_scaling(optax.masked(optax.sgd(0.5, momentum=0.9), mask))
    for integer in (np.zeros(2, jax.dtypes.float0), jnp.ones(2, jnp.int32)):
        grads = {**params, "int": integer}
        updates, state = tx.update(grads, tx.init(params))
        assert state.grads_finite
        assert (updates["complex"] == -0.5).all()
        assert updates["int"].dtype == jnp.int32
        updates, state = tx.update({**grads, "complex": jnp.full(2, complex(0, np.nan))}, state)
        assert not state.grads_finite
        assert (updates["complex"] == 0).all()


@pytest.mark.parametrize(
    "setting",
    [{"initial_scale": 0}, {"initial_scale": np.nan}, {"initial_scale": 2.0**30},
     {"initial_scale": "big"}, {"growth_interval": 0}, {"growth_interval": 2.5},
     {"growth_factor": 1.0}, {"backoff_factor": 1.0}, {"backoff_factor": 0}, {"min_scale": -1},
     {"min_scale": 2.0**25}, {"max_scale": 2.0**127}, {"dynamic": "no"}, {"axis_name": {"a"}}],
)  # fmt: skip
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        mpjax.with_loss_scaling(SGD, **setting)


def test_integer_parameters_stay_put():
    params, tx = {"w": jnp.ones(2), "count": jnp.array(5)}, mpjax.with_loss_scaling(ADAMW)
    grads = mpjax.grad(lambda p: p["w"].sum() * p["count"], tx.init(params))(params)
    after, _ = stepper(tx)(params, tx.init(params), grads)
    assert grads["w"].tolist() == [5, 5]
    assert after["count"] == 5
    assert (after["w"] < 1).all()


STATE = mpjax.with_loss_scaling(SGD).init(PARAMS)


def test_tiny_gradients_survive_only_with_scaling():
    x = normal(1, 8, 4)

    def loss(w):
        return 1e-9 * jnp.sum(jnp.tanh(x @ w))

    converted = mpjax.autocast(loss, "mixed_float16,gradients=off")
    assert (jax.grad(converted)(PARAMS["w"]) == 0).all()
    assert (
        relative_error(mpjax.grad(converted, STATE)(PARAMS["w"]), jax.grad(loss)(PARAMS["w"]))
        < 3e-3
    )


def test_signatures_are_jaxs():
    def fn(a, b, *, c):
        return jnp.abs(a * b * c).sum(), "aux"

    args = jnp.array([1 + 2j]), jnp.array([3.0])
    for ours, theirs in ((mpjax.grad, jax.grad), (mpjax.value_and_grad, jax.value_and_grad)):
        actual = ours(fn, STATE, argnums=(0, -1), has_aux=True)(*args, c=2.0)
        assert str(actual) == str(theirs(fn, argnums=(0, -1), has_aux=True)(*args, c=2.0))


def test_half_losses_and_half_parameters():
    w = jnp.full(3, 4.0, jnp.float16)
    with pytest.warns(UserWarning, match="half-precision parameters"):
        state = mpjax.with_loss_scaling(SGD).init(w)
    loss, grads = mpjax.value_and_grad(lambda w: (1e-9 * w.sum()).astype(jnp.bfloat16), state)(w)
    assert leaf_dtypes((loss, grads)) == {"float32"}
    np.testing.assert_allclose(grads, 1e-9, rtol=1e-6)
    model = mpjax.with_policy(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), "p=f16,o=f32")
    grads = mpjax.grad(lambda m: 2.0**-30 * m(w).sum(), state)(model)
    assert grads["kernel"][...].tolist() == [[2.0**-28]] * 3
    assert model.kernel.dtype == jnp.float16


@pytest.mark.parametrize("graph", [True, False])
def test_nnx_gradients_and_state_in_either_mode(graph):
    def loss(model, *, x):
        return jnp.sum(model(x) ** 3)

    with nnx.set_graph_mode(graph):
        layer = mpjax.with_policy(nnx.BatchNorm if graph else nnx.LayerNorm, "float32")
        ours, theirs = (layer(4, rngs=nnx.Rngs(0)) for _ in range(2))
        optimizer = nnx.Optimizer(ours, mpjax.with_loss_scaling(SGD), wrt=nnx.Param)
        grads = mpjax.grad(loss, optimizer)(ours, x=normal(0, 8, 4))
        expected = nnx.grad(lambda m: loss(m, x=normal(0, 8, 4)))(theirs)
        assert_identical(jax.tree.leaves((grads, ours)), jax.tree.leaves((expected, theirs)))
        optimizer.update(ours, grads)
        assert mpjax.scaling_metrics(optimizer).applied_steps == 1


def test_diff_state_and_refused_modes():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    only_bias = nnx.DiffState(0, nnx.PathContains("bias"))
    grads = mpjax.grad(lambda m: m(jnp.ones(4)).sum(), STATE, argnums=only_bias)(model)
    assert_identical(nnx.to_pure_dict(grads), {"bias": jnp.ones(4)})
    for mode in ("ref", "hijax"):
        with pytest.raises(TypeError, match=f"{mode}=False"):
            mpjax.grad(lambda m: m(jnp.ones(4)).sum(), STATE)(nnx.with_vars(model, **{mode: True}))


def test_fp8_variables_are_not_unscaled_and_take_no_overflow():
    model, x = nn.Dense(4, dot_general_cls=nn.Fp8DotGeneralOp), normal(0, 8, 4)
    variables = model.init(jax.random.key(0), x)
    state = TrainState.create(
        apply_fn=None, params=variables, tx=mpjax.with_loss_scaling(SGD, initial_scale=8.0)
    )

    def loss(variables, x):
        return model.apply(variables, x).sum()

    grads = mpjax.grad(loss, state)(variables, x)
    assert_identical(grads, jax.grad(loss)(variables, x))
    state = state.apply_gradients(grads=mpjax.grad(loss, state)(variables, x * jnp.inf))
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state.params))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (SGD, "holds no state of with_loss_scaling"),
        (mpjax.with_loss_scaling(mpjax.with_loss_scaling(SGD)), "Wrap each optimizer once"),
        (optax.MultiSteps(mpjax.with_loss_scaling(SGD), 2), "Swap them"),
    ],
)
def test_refused_states(tx, message):
    with pytest.raises(ValueError, match=message):
        mpjax.grad(jnp.sum, tx.init(PARAMS))


@pytest.mark.parametrize(
    ("fn", "message"), [(jnp.sin, r"shape \(3,\).*mean"), (lambda x: (x.sum(), x), "has_aux=True")]
)
def test_a_loss_that_is_not_a_scalar(fn, message):
    with pytest.raises(TypeError, match=message):
        mpjax.grad(fn, STATE)(jnp.ones(3))
