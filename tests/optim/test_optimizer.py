"""`mpjax.optimizer`: stochastic weights, accumulation, and the orders that are refused."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax
from jax.sharding import AxisType
from support.helpers import assert_identical, leaf_dtypes, make_mesh, normal, relative_error

import mpjax

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ADAM, SGD, BF16 = optax.adam(1e-3), optax.sgd(1.0), jnp.bfloat16
SPACING = 2.0**-7  # of bf16 just above 1
ONES = jnp.ones((128, 256), BF16)
SETTINGS = [
    {"weights": weights, "moments": moments, "accumulate": accumulate}
    for weights, moments, accumulate in itertools.product(
        ["exact", "stochastic"], ["float32", "int8"], [1, 2]
    )
]
each_setting = pytest.mark.parametrize("settings", SETTINGS, ids=lambda x: str([*x.values()]))


def train(tx, params, gradients, state=None):
    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    start = params, tx.init(params) if state is None else state
    return jax.jit(lambda *x: lax.scan(step, *x)[0])(start, gradients)


def went_up(params, share, state=None):
    """Which weights a step of `share` of the spacing moves up, and the new state."""
    tx = mpjax.optimizer(SGD, weights="stochastic")
    grads = jax.tree.map(lambda x: jnp.full((1, *x.shape), -share * SPACING), params)
    new, state = train(tx, params, grads, state)
    return jax.tree.map(lambda a, b: np.float64(a - b) / SPACING, new, params), state


def test_by_default_it_is_the_wrappers_nested():
    params = {"half": ONES, "full": normal(0, 3)}
    grads = jax.tree.map(lambda x: normal(1, 3, *x.shape), params)
    nested = mpjax.with_master_weights(mpjax.with_compact_state(ADAM))
    ours = mpjax.optimizer(ADAM, moments="int8", initial_scale=8)
    expected = train(mpjax.with_loss_scaling(nested, initial_scale=8), params, grads)
    assert_identical(train(ours, params, grads), expected)


def test_float32_parameters_need_not_be_passed():
    tx, grads = mpjax.optimizer(ADAM), normal(0, 4)
    assert_identical(tx.update(grads, tx.init(grads))[0], ADAM.update(grads, ADAM.init(grads))[0])


@pytest.mark.parametrize("share", [0.002, 0.25, 0.5, 0.9])
def test_stochastic_rounding_is_unbiased(share):
    moved, _ = went_up(ONES, share)
    assert set(moved.ravel()) == {0, 1}
    assert abs(moved.mean() - share) < 4 * np.sqrt(share * (1 - share) / moved.size)


def test_stochastic_rounding_is_independent():
    first, state = went_up([ONES, ONES], 0.5)
    second, _ = went_up([ONES, ONES], 0.5, state)
    shifted = [np.roll(first[0], n, axis) for axis in (0, 1) for n in (1, 2, 3, 32, 64)]
    rows = np.reshape([*first, *second, *shifted], (-1, ONES.size))
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / np.sqrt(ONES.size)
    for axis, count in enumerate(ONES.shape):  # no row or column errs as one
        assert 0.75 < first[0].sum(axis).std() / np.sqrt(count / 4) < 1.25


def test_small_steps_add_up_as_a_random_walk():
    tx, steps, share = mpjax.optimizer(SGD, weights="stochastic"), 1000, 0.01
    params, state = train(tx, ONES[:16], jnp.full((steps, 16, 256), -share * SPACING))
    moved = (np.float64(mpjax.master_weights(state, params)) - 1) / SPACING
    assert moved.mean() == pytest.approx(steps * share, rel=0.02)
    assert moved.var() == pytest.approx(steps * share * (1 - share), rel=0.1)


def test_a_weight_without_an_update_keeps_its_bits():
    params = jnp.array([0.0, -0.0, 1.0, -3e38, jnp.inf, 1e-30], BF16)
    new, _ = train(mpjax.optimizer(SGD, weights="stochastic"), params, jnp.zeros((9, 6)))
    assert_identical(new.view(jnp.uint16), params.view(jnp.uint16))


def test_adam_takes_4_1_bytes_beside_its_gradient():
    state = mpjax.optimizer(ADAM, weights="stochastic", moments="int8").init(ONES)
    assert 4.1 < sum(x.nbytes for x in jax.tree.leaves((ONES, state))) / ONES.size < 4.15


def test_accumulation_is_multi_steps_without_the_bad_batches():
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(lambda n: 0.1 / (n + 1)))
    params, good = normal(0, 8), normal(1, 10, 8)
    mixed = jnp.insert(good, np.array([0, 2, 2, 5]), jnp.array([[jnp.nan], [jnp.inf]] * 2), 0)
    found, state = train(mpjax.optimizer(inner, accumulate=3), params, mixed)
    expected, theirs = train(optax.MultiSteps(inner, 3), params, good)
    assert relative_error(found - params, expected - params) < 1e-5
    assert_identical(state.inner_state.sums, theirs.acc_grads)
    assert (state.inner_state.batches, mpjax.scaling_metrics(state).skipped_steps) == (1, 4)


@pytest.mark.parametrize(("moments", "dtype"), [("float32", "float32"), ("int8", "bfloat16")])
def test_a_long_sum_loses_no_terms(moments, dtype):
    """Rounded to nearest, a bf16 sum of ones stops at 256."""
    tx = mpjax.optimizer(optax.sgd(1.0, momentum=0.5), moments=moments, accumulate=1024)
    params, state = train(tx, jnp.zeros(4096), jnp.ones((1024, 4096), BF16))
    assert leaf_dtypes(state.inner_state.sums) == {dtype}
    assert float(params.mean()) == pytest.approx(-1, abs=0.005)


@each_setting
@pytest.mark.sampled(3)
def test_it_follows_float32_and_a_bad_batch_leaves_no_trace(settings):
    start = {"half": (normal(0, 64, 64) / 50).astype(BF16), "full": normal(1, 5)}
    grads = jax.tree.map(lambda x: 1 + normal(2, 20, *x.shape), start)
    tx, wide = mpjax.optimizer(ADAM, **settings), optax.tree.cast(start, jnp.float32)
    params, state = train(tx, start, grads)
    expected, _ = train(optax.MultiSteps(ADAM, settings["accumulate"]), wide, grads)
    moved = (optax.tree.sub(x, wide) for x in (mpjax.master_weights(state, params), expected))
    assert relative_error(*moved) < 0.03
    for done in (19, 20):  # so that the bad batch would complete a sum, or begin one
        before = train(tx, start, jax.tree.map(lambda x, done=done: x[:done], grads))
        after = train(tx, before[0], jax.tree.map(lambda x: x[:1] / 0, grads), before[1])
        assert_identical((after[0], after[1].inner_state), (before[0], before[1].inner_state))


@each_setting
@pytest.mark.sampled(2)
def test_init_takes_shapes(settings):
    tx = mpjax.optimizer(ADAM, **settings)
    assert_identical(tx.init(jax.eval_shape(lambda: ONES)), tx.init(ONES))


@each_setting
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_apart", [False, True], ids=["with its parameter", "apart"])
@pytest.mark.cpu_only("it needs four devices")
@pytest.mark.sampled(4)
def test_a_sharded_state_gives_the_results_of_one_device(settings, kind, is_apart):
    tx, start = mpjax.optimizer(ADAM, **settings), normal(0, 64, 256).astype(BF16)

    def run(params, state):
        for n in range(4):
            grads = jnp.sin((n + 1) * params)
            updates, state = jax.jit(tx.update)(grads, state, params)
            params = optax.apply_updates(params, updates)
        return mpjax.master_weights(state, params) - start, state

    expected, _ = run(start, tx.init(start))
    with jax.set_mesh(make_mesh((4,), ("a",), (kind,))):
        sharded = jax.device_put(start, P("a"))
        fresh = tx.init(sharded)
        found, state = run(jax.device_put(start, P()) if is_apart else sharded, fresh)
    assert relative_error(found, expected) < 0.01
    for x in (x for x in jax.tree.leaves((fresh, state)) if x.ndim):
        assert x.sharding.is_equivalent_to(sharded.sharding, 2)


@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.cpu_only("it needs four devices")
def test_under_shard_map_replicas_round_alike(is_checked):
    tx, spec = mpjax.optimizer(ADAM, **SETTINGS[-1], axis_name="model"), P(None, "model")
    params = normal(0, 16, 512).astype(BF16)
    specs = jax.tree.map(lambda x: spec if x.ndim else P(), state := tx.init(params))

    @jax.jit
    @jax.shard_map(
        mesh=make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2),
        in_specs=(spec, specs),
        out_specs=(spec, specs),
        check_vma=is_checked,
    )
    def step(params, state):
        updates, state = tx.update(jnp.sin(params), state, params)
        return optax.apply_updates(params, updates), state

    new, state = step(*step(*step(params, state)))
    assert (new != params).any()
    for x in jax.tree.leaves((new, state)):
        shards = {(str(s.index), np.asarray(s.data).tobytes()) for s in x.addressable_shards}
        assert len(shards) == (2 if x.ndim else 1)


@pytest.mark.parametrize("weights", ["exact", "stochastic"])
@pytest.mark.cpu_only("it runs a GPU's program beside the CPU's own")
def test_the_program_for_a_gpu_computes_the_same(weights):
    tx = mpjax.optimizer(ADAM, weights=weights, moments="int8", accumulate=2)
    run = jax.jit(lambda *inputs: jax.tree.leaves(train(tx, *inputs)))
    inputs = normal(0, 64, 128).astype(BF16), normal(1, 6, 64, 128)
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    for_gpu = jax.export.export(run, platforms=["cuda"], disabled_checks=anywhere)(*inputs)
    assert "stablehlo.map" in for_gpu.mlir_module()
    assert_identical(for_gpu.call(*inputs), run(*inputs))


@each_setting
def test_each_variable_of_an_nnx_optimizer_holds_an_array(settings):
    linear = nnx.Linear(64, 64, param_dtype=BF16, rngs=nnx.Rngs(0))
    model = nnx.Sequential(linear, nnx.LayerNorm(64, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, mpjax.optimizer(ADAM, **settings), wrt=nnx.Param)
    for _, variable in nnx.to_flat_state(nnx.state(optimizer)):
        assert isinstance(variable.get_value(), jax.Array)


def by_hand(*steps):
    """A chain that is not optax's, with a state of its own type."""
    state_type = collections.namedtuple("State", [f"step{n}" for n in range(len(steps))])

    def update(updates, state, params=None):
        new = []
        for tx, own in zip(steps, state, strict=True):
            updates, own = tx.update(updates, own, params)
            new.append(own)
        return updates, state_type(*new)

    return optax.GradientTransformation(lambda p: state_type(*(x.init(p) for x in steps)), update)


CHAINS = {
    "chain": optax.chain,
    "named": lambda a, b: optax.named_chain(("z", a), ("a", b)),
    "nested": lambda a, b: optax.chain(optax.chain(a), optax.named_chain(("b", b))),
    "injected": lambda a, b: optax.inject_hyperparams(lambda x: optax.chain(a, b))(1.0),
    "masked": lambda a, b: optax.chain(optax.masked(a, True), optax.masked(b, True)),
}
CLIP = optax.clip(1.0)


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("wrap", [mpjax.with_master_weights, mpjax.optimizer])
def test_a_step_after_master_weights_is_refused(name, wrap):
    tx = CHAINS[name](wrap(ADAM), optax.scale(0.5))
    with pytest.raises(ValueError, match="Wrap the whole optimizer"):
        tx.init(ONES)
    tx.init(jnp.ones(2))  # fp32 parameters have no master weights
    mpjax.with_loss_scaling(CHAINS[name](CLIP, mpjax.with_master_weights(ADAM))).init(ONES)


def test_a_transformation_with_weights_of_its_own_is_refused_around_it():
    with pytest.raises(ValueError, match="Wrap the whole optimizer"):
        optax.contrib.schedule_free(mpjax.optimizer(SGD), 1e-3).init(ONES)


def test_lookahead_accumulates():
    inner, grads = optax.lookahead(ADAM, 2, 0.5), normal(1, 4, 8)
    params = optax.LookaheadParams.init_synced(normal(0, 8))
    found, _ = train(mpjax.optimizer(inner, accumulate=2), params, jnp.repeat(grads, 2, 0))
    assert relative_error(found, train(inner, params, grads)[0]) < 1e-6


def test_a_later_step_in_a_chain_of_the_users_own_is_refused():
    master = mpjax.with_master_weights(ADAM)
    with pytest.raises(ValueError, match="Wrap the whole optimizer"):
        mpjax.with_loss_scaling(by_hand(master, optax.scale(0.5))).init(ONES)
    mpjax.with_loss_scaling(by_hand(CLIP, master)).init(ONES)


@pytest.mark.parametrize("name", CHAINS)
def test_a_step_before_loss_scaling_is_refused(name):
    tx, params = CHAINS[name](CLIP, mpjax.optimizer(ADAM)), jnp.ones(2)
    state = jax.jit(tx.init)(params)
    with pytest.raises(ValueError, match="Wrap the whole chain"):
        mpjax.grad(jnp.sum, state)
    with pytest.raises(ValueError, match="Wrap the whole chain"):
        tx.update(params, state, params)
    tx = CHAINS[name](mpjax.optimizer(ADAM), CLIP)
    state = tx.init(params)
    tx.update(mpjax.grad(jnp.sum, (params, state))(params), state, params)


def test_mistakes_name_their_repair():
    for name, value in [
        ("weights", "fp32"),
        ("moments", jnp.int8),
        ("accumulate", 0),
        ("accumulate", 1.5),
        ("min_scale", -1),
    ]:
        with pytest.raises(ValueError, match=f"^{name} must be"):
            mpjax.optimizer(ADAM, **{name: value})
    with pytest.raises(TypeError, match=r"such as optax\.adam"):
        mpjax.optimizer(optax.adam)
    tx = mpjax.optimizer(ADAM, weights="stochastic")
    with pytest.raises(ValueError, match=r"is float16\. Use params=bfloat16"):
        tx.init({"w": jnp.ones(2, jnp.float16)})
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(ONES, tx.init(ONES))
    with pytest.warns(UserWarning, match="no parameter is bfloat16"):
        tx.update(jnp.ones(2), tx.init(jnp.ones(2)), jnp.ones(2))


def test_accumulation_under_strict_dtype_promotion():
    tx, params = mpjax.optimizer(optax.sgd(1.0), accumulate=2), jnp.ones(3)
    with jax.numpy_dtype_promotion("strict"):
        _, state = tx.update(params, tx.init(params), params)
        assert tx.update(3 * params, state, params)[0].tolist() == [-2] * 3


def test_accumulation_passes_on_any_keyword():
    def update(updates, state, params=None, *, is_good):
        return updates * is_good, state

    tx = mpjax.optimizer(optax.GradientTransformationExtraArgs(SGD.init, update), accumulate=2)
    state = tx.init(x := jnp.ones(()))
    for _ in range(2):
        updates, state = tx.update(x, state, x, is_good=3.0)
    assert updates == 3


def test_a_bad_step_is_skipped_even_with_the_state_of_another_optimizer():
    state = mpjax.optimizer(SGD, accumulate=2).init(x := jnp.ones(()))
    assert mpjax.with_loss_scaling(optax.scale(1.0)).update(x * jnp.nan, state, x)[0] == 0
