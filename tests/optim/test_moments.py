"""Which moments get 8 bits, judged on a real network's gradients; and those stored before."""

import functools
import inspect
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from support.checkpoints import through_msgpack, through_orbax
from support.helpers import normal, relative_error

import mpjax
from mpjax._src.optim import codes

pytestmark = pytest.mark.filterwarnings("ignore:with_compact_state", "ignore::DeprecationWarning")
START = normal(0, 64, 64) / 8


@functools.cache
def real_gradients():
    """Those of a classifier's middle layer as it trains. They have few large singular values."""
    params = [normal(1, 16, 64) / 4, START, normal(2, 64, 10) / 8]
    inputs, adam = normal(3, 300, 64, 16), optax.adam(1e-3)

    def loss(p, x):
        logits = jax.nn.gelu(jax.nn.gelu(x @ p[0]) @ p[1]) @ p[2]
        labels = (x @ normal(4, 16, 10)).argmax(-1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(carry, x):
        updates, state = adam.update(grads := jax.grad(loss)(carry[0], x), carry[1])
        return (optax.apply_updates(carry[0], updates), state), grads[1]

    return lax.scan(step, (params, adam.init(params)), inputs)[1]


def moved(tx, gradients):
    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.jit(lambda x: lax.scan(step, (START, tx.init(START)), x)[0][0] - START)(gradients)


def has_codes(tx, params=START):
    state = jax.eval_shape(mpjax.with_compact_state(tx).init, params)
    return any(x.dtype in (jnp.int8, jnp.uint8) for x in jax.tree.leaves(state))


def borrowed(update):
    """An optimizer with Adam's state, whose step is `update(g, mu, nu)`."""

    def step(grads, state, params=None):
        updates, mu, nu = update(grads, state.mu, state.nu)
        return -1e-3 * updates, state._replace(mu=mu, nu=nu)

    return optax.GradientTransformation(optax.scale_by_adam().init, step)


def own_adam(g, mu, nu):
    mu, nu = 0.9 * mu + 0.1 * g, 0.99 * nu + 0.01 * g * g
    return mu * lax.rsqrt(nu + 1e-16), mu, nu


def orthogonalized(x, _):
    u, _, v = jnp.linalg.svd(x, full_matrices=False)
    return u @ v


def slow_weights():
    def update(grads, state, params):
        trace = 0.9999 * state.trace - 1e-3 * grads
        return 0.1 * (trace - params), optax.TraceState(trace)

    return optax.GradientTransformation(optax.TraceState, update)


STOCK = {
    name: made(learning_rate=1e-3)
    for module in (optax, optax.contrib)
    for name, made in vars(module).items()
    if inspect.isfunction(made) and name in dir(module)
    if name.startswith(("ad", "acprop", "ams", "la", "lion", "muon", "n", "r", "yogi", "galore"))
    if "learning_rate" in inspect.signature(made).parameters and name != "noisy_sgd"
}
LOOK_ALIKES = {
    "a signed nu": borrowed(lambda g, a, b: (a + b, 0.9 * a + 0.1 * g, 0.99 * b + 0.01 * g)),
    "a nu that reads mu": borrowed(
        lambda g, a, b: (a / (b**0.5 + 1), 0.9 * a + 0.1 * g, 0.9 * b + (g - a) ** 2)
    ),
    "the last gradient": borrowed(lambda g, a, b: ((g - a) / jnp.sqrt(b + 1), g, 0.9 * b + g * g)),
    "momentum, orthogonalized": optax.chain(optax.trace(0.95), optax.stateless(orthogonalized)),
    "Adam, orthogonalized": optax.chain(optax.scale_by_adam(), optax.stateless(orthogonalized)),
    "centred": borrowed(
        lambda g, a, b: (
            g / jnp.sqrt(abs(b - a * a) + b / 1e3 + 1e-9),
            0.9 * a + 0.1 * g,
            0.9 * b + 0.1 * g * g,
        )
    ),
    "a signed nu with a floor": borrowed(
        lambda g, a, b: (a / jnp.maximum(b, 1e-3) ** 0.5, 0.9 * a + 0.1 * g, 0.9 * b + 0.1 * g)
    ),
    "momentum, centred": optax.chain(optax.trace(0.9), optax.rmsprop(1e-3, centered=True)),
    "weights in a trace": slow_weights(),
}
WIDE = {*LOOK_ALIKES, "acprop", "adabelief", "adopt", "galore", "muon"}
WITHOUT_MOMENTS = {"adadelta", "adafactor", "adagrad", "rprop"}
ALL = STOCK | LOOK_ALIKES | {"own Adam": borrowed(own_adam), "sgd": optax.sgd(1e-3, 0.9)}


@pytest.mark.parametrize("name", ALL)
def test_what_has_8_bits(name):
    assert has_codes(ALL[name]) == (name not in WIDE | WITHOUT_MOMENTS)


@pytest.mark.parametrize("name", sorted(ALL.keys() - WITHOUT_MOMENTS))
@pytest.mark.sampled(3)
def test_it_follows_float32_on_real_gradients(name):
    pair = (moved(tx, real_gradients()) for tx in (mpjax.with_compact_state(ALL[name]), ALL[name]))
    # Lion's updates are signs, which flip easily.
    assert relative_error(*pair) < (1e-3 if name in WIDE else 0.1 if name == "lion" else 0.04)


def test_each_part_of_a_partition_is_judged_alone():
    tx, params = mpjax.with_compact_state(ALL["muon"]), {"matrix": START, "vector": jnp.ones(4096)}
    with pytest.warns(UserWarning, match="does not store some of this optimizer's moments"):
        leaves = jax.tree.leaves(tx.init(params))
    found = {(x.ndim, x.dtype.name) for x in leaves if x.size == 4096}
    assert found == {(2, "float32"), (1, "int8"), (1, "uint8")}


def test_an_update_that_needs_arguments():
    """`init` cannot trace it, so it is judged at the update."""
    own = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda u, s, p, *, rate: (rate * u, s)
    )
    right, wrong = (mpjax.with_compact_state(optax.chain(ALL[x], own)) for x in ("adam", "centred"))
    assert (
        right.update(START, right.init(START), rate=2.0)[1].inner_state[0][0].mu.codes.itemsize == 1
    )
    with pytest.raises(ValueError, match="would magnify the rounding"):
        wrong.update(START, wrong.init(START), rate=2.0)


def test_wide_moments_that_a_loader_has_cast_to_codes_do_not_pass_for_zeros():
    wide, narrow = (mpjax.with_compact_state(ALL[x]) for x in ("centred", "own Adam"))
    saved, target = wide.update(START, wide.init(START))[1], narrow.init(START)
    assert jnp.isnan(narrow.update(START, optax.tree.cast_like(saved, target))[0]).all()


def test_a_complex_parameter_keeps_no_other_wide():
    assert has_codes(ALL["adam"], [START, jnp.ones(4, jnp.complex64)])


@pytest.mark.parametrize("tiny", [1e-40, 1e-37])
def test_a_variance_below_its_groups_range_does_not_inflate_its_momentum(tiny):
    """The first is denormal. It is made from its bits, since a CPU would flush it."""
    variance = np.full((4, 32), 1e4, np.float32)
    variance[:, 0] = tiny
    moments, forms = [variance, np.sqrt(variance)], (codes.POSITIVE, codes.SIGNED)
    scales = codes.choose_scales(moments, forms, codes.find_groups((4, 32), (4, 1)))
    _, momentum = codes.decode(codes.encode(moments, forms, scales, 0), forms, scales)
    assert (abs(momentum) <= 2 * moments[1]).all()


STORED = pathlib.Path(__file__).parents[1] / "data" / "optimizers_506a5a5.pickle"
ROUTES = {"pickle": lambda saved, *_: saved, "msgpack": through_msgpack, "orbax": through_orbax}


def drawn(seed, *shape):
    return jnp.asarray(np.random.RandomState(seed).randn(*shape), jnp.float32)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["muon", "adabelief", "yogi", "adopt"])
@pytest.mark.sampled(4)
def test_a_state_that_0_2_stored_in_8_bits_goes_on(name, route, tmp_path):
    """That release wrote the file, with each state's next update. Never write it again: migrate."""
    saved, expected = pickle.loads(STORED.read_bytes())[name]
    plain = getattr(optax, name, None) or getattr(optax.contrib, name)
    tx, params = mpjax.with_loss_scaling(mpjax.with_compact_state(plain(1e-2))), drawn(0, 64, 64)
    fresh = tx.init(params)
    state = fresh._replace(inner_state=ROUTES[route](saved, fresh.inner_state, tmp_path))
    if name == "adopt":  # whose state's type does not show that it should be wide
        state = state._replace(
            inner_state=fresh.inner_state.with_inner_state(state.inner_state.expanded())
        )
    _, state = jax.jit(tx.update)(params * jnp.nan, state, params)
    updates, state = jax.jit(tx.update)(drawn(9, 64, 64), state, params)
    assert relative_error(updates, expected) < 1e-4
    assert [x.dtype for x in jax.tree.leaves(state)] == [x.dtype for x in jax.tree.leaves(fresh)]


@pytest.mark.parametrize("route", ROUTES)
def test_an_nnx_optimizer_that_0_2_stored_goes_on(route, tmp_path):
    saved, expected = pickle.loads(STORED.read_bytes())["nnx"]
    linear = nnx.Linear(64, 64, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model = nnx.Sequential(linear, nnx.LayerNorm(64, rngs=nnx.Rngs(0)))
    tx = mpjax.optimizer(optax.adam(1e-3), moments="int8")
    run = model, nnx.Optimizer(model, tx, wrt=nnx.Param)
    restored = ROUTES[route](saved, nnx.to_pure_dict(nnx.state(run)), tmp_path)
    nnx.update(run, jax.tree.map(jnp.asarray, restored))
    grads = nnx.grad(lambda m: (m(drawn(1, 8, 64)) * drawn(2, 8, 64)).sum())(model)
    nnx.jit(lambda model, optimizer: optimizer.update(model, grads))(*run)
    found = jax.tree.leaves(mpjax.master_weights(run[1], model))
    assert max(abs(a - b).max() for a, b in zip(found, expected, strict=True)) < 1e-5
