"""`with_master_weights` against optax itself on fp32 parameters."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support.helpers import assert_identical, leaf_dtypes, normal

import mpjax
from mpjax import with_compact_state, with_loss_scaling, with_master_weights

ADAM = optax.adamw(1e-5)


def parameters(half=jnp.bfloat16):
    sizes = jnp.exp(3 * normal(1, 16, 24))  # some are subnormal in fp16, and some cross zero
    return {"kernel": (1e-3 * sizes * normal(0, 16, 24)).astype(half), "norm": normal(2, 24)}


def gradients(step, params):
    return jax.tree.map(lambda x: normal(10 + step, *x.shape).astype(x.dtype), params)


def widened(tree):
    return optax.tree.cast(tree, jnp.float32)


def train(tx, params, steps=6, like=None, transform=jax.jit):
    @transform
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for n in range(steps):
        grads = gradients(n, params if like is None else like)
        params, state = step(params, state, optax.tree.cast_like(grads, params))
    return params, state


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_the_weights_are_those_of_float32_training_bit_for_bit(half):
    start, eagerly = parameters(half), {"transform": lambda f: f}
    params, state = train(with_master_weights(ADAM), start, **eagerly)
    expected, _ = train(ADAM, widened(start), like=start, **eagerly)
    assert_identical(mpjax.master_weights(state, params), expected)
    assert_identical(params, optax.tree.cast_like(expected, start))


def labels(params):
    return {name: name for name in params}


def injected(wrap):
    return optax.inject_hyperparams(lambda rate, b2: wrap(optax.adam(rate, b2=b2)))(1e-5, 0.999)


NESTINGS = {
    "in loss scaling": lambda wrap: with_loss_scaling(wrap(ADAM)),
    "after clipping": lambda wrap: with_loss_scaling(
        optax.chain(optax.clip_by_global_norm(1.0), wrap(ADAM))
    ),
    "in MultiSteps": lambda wrap: with_loss_scaling(optax.MultiSteps(wrap(ADAM), 2)),
    "around MultiSteps": lambda wrap: with_loss_scaling(wrap(optax.MultiSteps(ADAM, 2))),
    "in a partition": lambda wrap: with_loss_scaling(
        optax.partition({"kernel": wrap(ADAM), "norm": optax.sgd(0.1)}, labels)
    ),
    "in inject_hyperparams": lambda wrap: with_loss_scaling(injected(wrap)),
    "around loss scaling": lambda wrap: wrap(with_loss_scaling(ADAM)),
    "twice": lambda wrap: wrap(wrap(ADAM)),
}


@pytest.mark.parametrize("name", NESTINGS)
@pytest.mark.sampled(2)
def test_it_nests_and_silences_the_warning(name):
    start = parameters()
    with warnings.catch_warnings(action="error"):
        params, state = train(NESTINGS[name](with_master_weights), start)
    expected, _ = train(NESTINGS[name](lambda tx: tx), widened(start), like=start)
    found = mpjax.master_weights(state, params)
    np.testing.assert_allclose(found["kernel"], expected["kernel"], rtol=3e-7, atol=1e-11)
    fresh = NESTINGS[name](with_master_weights).init(start)
    assert jax.tree.map(lambda x: x.dtype, fresh) == jax.tree.map(lambda x: x.dtype, state)


def test_the_warning_about_half_parameters_points_here():
    with pytest.warns(UserWarning, match="with_master_weights"):
        with_loss_scaling(ADAM).init(parameters())


def test_it_takes_two_bytes_for_bf16_and_none_for_float32():
    state = with_master_weights(optax.sgd(1.0)).init(parameters())
    assert sum(x.nbytes for x in jax.tree.leaves(state)) == 2 * parameters()["kernel"].size


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_any_weight_is_held_exactly(half):
    bits = np.random.default_rng(0).integers(0x3000_0000, 0x4700_0000, 4096, dtype=np.uint32)
    ties = bits & ~np.uint32(0xFFFF) | np.uint32(0x8000)
    weights = np.concatenate([bits, ties, ties - 1, ties + 1]).view(np.float32)
    weights = np.concatenate([weights, -weights, np.float32([0, np.inf, -np.inf, np.nan])])
    fresh = with_master_weights(optax.identity()).init(jnp.zeros(weights.shape, half))
    params, state = jax.jit(fresh.with_weights)(weights)
    np.testing.assert_array_equal(mpjax.master_weights(state, params), weights)
    nearest, ours = (np.float64(x)[:-3] for x in (weights.astype(half), params))
    np.testing.assert_array_equal(abs(ours - weights[:-3]), abs(nearest - weights[:-3]))


def test_a_nan_whose_bits_are_all_set_stays_one():
    tx, params = with_master_weights(optax.identity()), jnp.ones(1, jnp.bfloat16)
    updates, _ = tx.update(np.int32([2**31 - 1]).view(np.float32), tx.init(params), params)
    assert jnp.isnan(optax.apply_updates(params, updates)).all()


def test_a_parameter_may_be_pruned_or_infinite():
    tx, params = with_master_weights(optax.sgd(1e-4)), jnp.array([1, -jnp.inf], jnp.bfloat16)
    updates, state = tx.update(jnp.ones(2), tx.init(params), params)
    params = optax.apply_updates(params, updates).at[0].set(0)
    assert mpjax.master_weights(state, params).tolist() == [0, -np.inf]


def test_a_parameter_that_was_widened_by_its_update_warns_and_trains_on():
    tx, params = with_master_weights(optax.sgd(2.0**-10)), jnp.ones(2, jnp.bfloat16)
    updates, state = tx.update(jnp.ones(2), tx.init(params), params)
    with pytest.warns(UserWarning, match=r"Use optax\.apply_updates"):
        later, state = tx.update(jnp.ones(2), state, params + updates)
    assert mpjax.master_weights(state, params + updates + later).tolist() == [1 - 2.0**-9] * 2


def test_mistakes_name_their_repair():
    tx, params = with_master_weights(ADAM), parameters()
    state = tx.init(params)
    with pytest.raises(TypeError, match=r"such as optax\.adam"):
        with_master_weights(optax.adam)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, state)
    with pytest.raises(TypeError, match="Cast the parameters first"):
        tx.update(params, tx.init(widened(params)), params)
    with pytest.raises(TypeError, match="with_weights"):
        tx.update(params, ADAM.init(params), params)
    with pytest.raises(TypeError, match="state has become a plain dict"):
        tx.update(params, state._asdict(), params)
    with pytest.raises(ValueError, match="holds no state of with_master_weights"):
        mpjax.master_weights(params, state)
    with pytest.raises(ValueError, match=r"no array of shape .* at 'kernel'"):
        mpjax.master_weights(state, {"params": params})
    for outer in (optax.chain(tx, optax.scale(0.5)), optax.contrib.schedule_free(tx, 1e-3)):
        with pytest.raises(ValueError, match="Wrap the whole optimizer"):
            with_loss_scaling(outer).init(params)
    with pytest.raises(ValueError, match="several optimizers"):
        mpjax.master_weights((state, state), params)


def layers(params, x, remat=jax.checkpoint):
    def layer(x, w):
        return x + jnp.tanh(x @ w["kernel"] + w["bias"]), None

    x = lax.scan(remat(layer), params["table"][x], params["layers"])[0]
    return (x @ params["table"].T).var() + params["small"].sum()


def stacked():
    params = {
        "layers": {"kernel": normal(0, 3, 16, 16) / 4, "bias": normal(1, 3, 16)},
        "table": normal(2, 5, 16),
    }
    return {**optax.tree.cast(params, jnp.bfloat16), "small": jnp.ones(2, jnp.float16)}


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16", "float32"])
@pytest.mark.sampled(3)
def test_grad_rounds_the_gradients_of_bf16_parameters_once(policy):
    params, tokens, loss = stacked(), jnp.arange(1024) % 5, mpjax.autocast(layers, policy)
    scaled = {"initial_scale": 256.0}
    state = with_loss_scaling(with_master_weights(ADAM), **scaled).init(params)
    plain = with_loss_scaling(ADAM, **scaled).init(widened(params))
    exact, rounded = (jax.jit(mpjax.grad(loss, s))(params, tokens) for s in (plain, state))
    assert leaf_dtypes(exact) == {"float32"}
    assert_identical(rounded, {**optax.tree.cast(exact, jnp.bfloat16), "small": exact["small"]})


def loops(fn, *args):
    lines = jax.jit(fn).lower(*args).as_text().splitlines()
    return "".join(line for line in lines if "stablehlo.while" in line)


@pytest.mark.parametrize("remat", [jax.checkpoint, lambda f: f], ids=["remat", "plain"])
def test_no_stack_of_weights_or_gradients_is_float32(remat):
    params, tokens = stacked(), jnp.arange(7) % 5
    loss = mpjax.autocast(lambda p: layers(p, tokens, remat), "mixed_bfloat16")
    state = with_loss_scaling(with_master_weights(ADAM)).init(params)
    for gradient in (mpjax.grad(loss, state), jax.grad(loss)):
        text = loops(gradient, params)
        assert "3x16x16xbf16" in text and "3x16x16xf32" not in text


def test_a_checkpoint_that_is_given_all_weights_saves_its_own_in_half():
    """Haiku's `remat` is such a checkpoint."""

    def model(weights, x):
        for n in range(2):
            x = jax.checkpoint(lambda weights, x, n=n: jnp.tanh(x @ weights[n]))(weights, x)
        return x.var()

    weights = [normal(n, 16, 16).astype(jnp.bfloat16) for n in range(2)]
    gradient = jax.jit(jax.grad(mpjax.autocast(model, "mixed_bfloat16")))
    lines = gradient.lower(weights, normal(2, 4, 16)).as_text().splitlines()
    barriers = "".join(line for line in lines if "optimization_barrier" in line)
    assert "<16x16xbf16" in barriers and "<16x16xf32" not in barriers


def test_a_stack_that_has_another_reader_is_still_rounded_once():
    def penalised(params):
        return layers(params, jnp.arange(7) % 5) + (params["layers"]["kernel"] ** 2).sum()

    gradient = jax.jit(jax.grad(mpjax.autocast(penalised, "mixed_bfloat16")))
    expected = optax.tree.cast_like(gradient(widened(stacked())), stacked())
    assert_identical(gradient(stacked()), expected)


def test_two_calls_of_a_stack_warn_and_the_repair_rounds_once():
    def difference(params):
        model = mpjax.autocast(layers, "mixed_bfloat16")
        return model(params, jnp.arange(7) % 5) - model(params, jnp.arange(8) % 5)

    params, plain = stacked(), with_loss_scaling(ADAM).init(0.0)
    state = with_loss_scaling(with_master_weights(ADAM)).init(params)
    with pytest.warns(UserWarning, match="calls twice"):
        jax.eval_shape(mpjax.grad(difference, state), params)
    repaired = mpjax.autocast(difference, "mixed_bfloat16")
    exact, rounded = (jax.jit(mpjax.grad(repaired, s))(params)["layers"] for s in (plain, state))
    assert_identical(rounded, optax.tree.cast(exact, jnp.bfloat16))


@pytest.mark.parametrize("order", [1, -1])
def test_a_skipped_step_leaves_no_trace(order):
    outer, inner = (with_master_weights, with_compact_state)[::order]
    tx, start = with_loss_scaling(outer(inner(ADAM))), normal(0, 64, 64).astype(jnp.bfloat16)
    params, state = train(tx, start, 2)
    updates, after = jax.jit(tx.update)(params.at[3, 3].set(jnp.nan), state, params)
    assert_identical(after.inner_state, state.inner_state)
    assert_identical(optax.apply_updates(params, updates), params)
