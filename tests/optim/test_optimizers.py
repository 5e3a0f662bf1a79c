"""Every optimizer of optax, wrapped against unwrapped."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from support.helpers import assert_identical, leaf_dtypes, normal, relative_error

import mpjax

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*half-precision parameters", "ignore::DeprecationWarning"
)

W = normal(0, 4, 3)
ADAM, SGD = optax.adam(0.1), optax.sgd(0.1)
PLATEAU = optax.chain(SGD, contrib.reduce_on_plateau(patience=1))


def loss(w):
    return jnp.sum(jnp.cos(w))


def is_optimizer(module, name):
    """Those with a learning rate. The parts that they are made of are tested through them."""
    made = getattr(module, name)
    if not inspect.isfunction(made) or name.startswith(("_", "scale_by_")):
        return False
    return any("learning_rate" in each for each in inspect.signature(made).parameters)


def with_defaults(make):
    required = {
        "learning_rate": 0.1,
        "l2_norm_clip": 1.0,
        "noise_multiplier": 0.1,
        "key": jax.random.key(0),
        "base_optimizer": optax.sgd(0.1),
    }
    return lambda: make(
        **{k: required[k] for k in inspect.signature(make).parameters & required.keys()}
    )


OPTIMIZERS = {
    name: with_defaults(getattr(module, name))
    for module in (optax, contrib)
    for name in dir(module)
    if is_optimizer(module, name)
} | {
    "lbfgs": optax.lbfgs,
    "factored": lambda: optax.adafactor(0.1, min_dim_size_to_factor=2),
    "plateau": lambda: PLATEAU,
    "mechanize": lambda: contrib.mechanize(ADAM),
    "sam": lambda: contrib.sam(SGD, optax.chain(contrib.normalize(), SGD)),
    "sam-opaque": lambda: contrib.sam(SGD, optax.chain(contrib.normalize(), SGD), opaque_mode=True),
    "lookahead": lambda: optax.lookahead(ADAM, 2, 0.5),
    "inject": lambda: optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 9)),
    "multisteps": lambda: optax.MultiSteps(PLATEAU, 2),
    "multisteps-transformation": lambda: optax.MultiSteps(PLATEAU, 2).gradient_transformation(),
    "multisteps-sum": lambda: optax.MultiSteps(ADAM, 2, use_grad_mean=False),
}


def extras(name, w, grads):
    """What the optimizer needs beside the gradients."""
    if name == "lbfgs":
        return {"value": loss(w), "grad": grads, "value_fn": loss}
    if name == "sophia":
        return {"obj_fn": loss}
    if name == "sam-opaque":
        return {"grad_fn": lambda w, _: jax.grad(loss)(w)}
    if name.startswith(("polyak", "momo", "plateau", "multisteps")):
        return {"value": loss(w) + 12}
    return {}


def stepper(name, tx, w):
    """The start, and a step that takes a factor and an offset for the true gradient."""

    def step(carry, change):
        params, state = carry
        w = getattr(params, "fast", params).astype(jnp.float32)
        grads = -jnp.sin(w) * change[0] + change[1]
        given = grads[None] if name == "dpsgd" else grads  # one for each example
        updates, state = tx.update(given, state, params, **extras(name, w, grads))
        return optax.apply_updates(params, updates), state

    params = optax.LookaheadParams.init_synced(w) if name == "lookahead" else w
    return (params, tx.init(params)), step


def history(name, tx, changes):
    """Op by op, so that the optimizers share what is compiled, unless they have loops."""
    start, step = stepper(name, tx, W)
    has_loops = name.startswith(("lbfgs", "multisteps", "sophia", "galore", "muon", "sam", "plat"))
    changes = np.array(changes, np.float32)
    return [*itertools.accumulate(changes, jax.jit(step) if has_loops else step, initial=start)][1:]


def arrays(tree):
    def plain(leaf):
        is_key = jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else jnp.asarray(leaf))

    return [plain(leaf) for leaf in jax.tree.leaves(tree)]


def overflowed(tree):
    return [not np.isfinite(leaf).all() for leaf in tree]


GOOD, LARGEST = (1, 0), 0.99 * 2.0**60 / W.size**0.5


def test_the_optimizers_are_found():
    assert {"adam", "adafactor", "polyak_sgd", "muon", "schedule_free_adamw"} < OPTIMIZERS.keys()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(3)
def test_wrapped_against_unwrapped(name):
    tx = OPTIMIZERS[name]()
    # Each square of 1e19 is finite, but not their sum.
    mixed = [GOOD, (1, np.nan), GOOD, (1, np.inf), (0, 1e19), GOOD]
    # The largest gradients that count as good, with signs that make their differences larger yet.
    extreme = [(0, LARGEST), (0, -LARGEST), (0, LARGEST), GOOD]
    steps = history(name, mpjax.with_loss_scaling(tx), mixed + extreme)
    assert [n for n, (_, state) in enumerate(steps) if not state.grads_finite] == [1, 3, 4]
    kept = [arrays((params, state.inner_state)) for params, state in steps]
    for skipped in (1, 3, 4):
        assert_identical(kept[skipped], kept[skipped - 1])
    expected = arrays(history(name, tx, [GOOD] * 3)[-1])
    for a, b in zip(kept[len(mixed) - 1], expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-7, strict=True)
    assert overflowed(kept[-1]) == overflowed(expected)

    def scanned(w):
        """A scan refuses a state that changes its structure or dtypes."""
        start, step = stepper(name, mpjax.with_loss_scaling(tx), w)
        return jax.lax.scan(lambda carry, _: (step(carry, GOOD), None), start, length=2)[0]

    params, state = jax.eval_shape(scanned, W.astype(jnp.bfloat16))
    assert leaf_dtypes(params) == {"bfloat16"}
    assert "bfloat16" not in leaf_dtypes(state)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("size", [1e-4, 3e4])
def test_half_gradients_whose_squares_leave_the_range_of_fp16(dtype, size):
    tx, w = mpjax.with_loss_scaling(ADAM), jnp.ones(4, dtype)
    grads = jnp.full(4, size, dtype)
    updates, state = tx.update(grads, tx.init(w), w)
    exact, exact_state = ADAM.update(grads.astype(jnp.float32), ADAM.init(jnp.ones(4)))
    assert_identical((updates, state.inner_state), (exact.astype(dtype), exact_state))


@pytest.mark.parametrize("is_lookahead", [False, True])
def test_integer_parameters_under_scan(is_lookahead):
    adamw = optax.adamw(0.1, weight_decay=0.5)
    inner = optax.lookahead(adamw, 2, 0.5) if is_lookahead else adamw
    synced = optax.LookaheadParams.init_synced if is_lookahead else lambda params: params

    def train(tx, params, grad):
        def step(carry, _):
            params, state = carry
            grads = grad(lambda p: loss(p["w"]), state)(getattr(params, "fast", params))
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        params = jax.lax.scan(step, (synced(params), tx.init(synced(params))), length=3)[0][0]
        return getattr(params, "fast", params)

    after = train(mpjax.with_loss_scaling(inner), {"w": W, "n": jnp.arange(9, 12)}, mpjax.grad)
    assert after["n"].tolist() == [9, 10, 11]
    expected = train(inner, {"w": W}, lambda fn, _: jax.grad(fn))
    assert relative_error(after["w"], expected["w"]) < 1e-6


def test_extra_arguments_go_to_a_plain_transformation_only_if_it_names_them():
    def update(updates, state, params=None, *, factor):
        return factor * updates, state

    tx = mpjax.with_loss_scaling(optax.GradientTransformation(lambda _: (), update))
    assert_identical(tx.update(W, tx.init(W), factor=2.0, value=1.0)[0], 2 * W)
