"""A skipped step leaves no mark on statistics, parameters or fp8 state."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT as FP8
from jax import P, lax
from support import training
from support.helpers import assert_identical, make_mesh, normal, require_devices

import mpjax

X = normal(0, 16, 8)
SGD = optax.sgd(0.1)


def scaled(tx=SGD, **settings):
    return mpjax.with_loss_scaling(tx, initial_scale=8, **settings)


def values(tree, *filters):
    """A snapshot: `nnx.state` shares the live Variables."""
    return [np.array(leaf[...]) for leaf in jax.tree.leaves(nnx.state(tree, *filters))]


def differ(a, b):
    return all((x != y).any() for x, y in zip(a, b, strict=True))


def test_an_outlier_leaves_nnx_statistics_alone():
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(8, 32, rngs=rngs),
        nnx.BatchNorm(32, rngs=rngs),
        nnx.Linear(32, 1, rngs=rngs),
    )
    model = mpjax.with_policy(nnx.Sequential(*layers), "mixed_float16")
    optimizer = nnx.Optimizer(model, scaled(optax.adam(1e-2)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, mpjax.grad(lambda m: (m(x) ** 2).mean(), optimizer)(model))

    start = values(model, nnx.BatchStat)
    step(model, optimizer, X)
    before = values(model)
    assert differ(values(model, nnx.BatchStat), start)
    step(model, optimizer, X.at[0].set(60000))
    assert mpjax.scaling_metrics(optimizer).skipped_steps == 1
    assert_identical(values(model), before)


def test_a_skipped_linen_step_keeps_the_old_statistics():
    step, start = jax.jit(training.train_step), training.new_state()
    state, _, _ = step(start, training.X, 1e9 * training.Y)  # the forward pass is finite
    assert mpjax.scaling_metrics(state).skipped_steps == 1
    assert_identical(state.batch_stats, start.batch_stats)
    state, _, _ = step(start, training.X, training.Y)
    assert differ(*map(jax.tree.leaves, (state.batch_stats, start.batch_stats)))


class Centre(nnx.BatchStat):
    pass


class Tracker(nnx.Module):
    """Its gradient is the mean of its input, so the input decides whether a step is good."""

    def __init__(self, ref=False, replaces=False):
        self.w = nnx.Param(jnp.ones(8))
        self.centre = Centre(jnp.zeros(8), ref=ref)
        self.calls = nnx.Variable(jnp.zeros((), jnp.int32), ref=ref)
        self.replaces = replaces

    def __call__(self, x):
        self.calls[...] += 1
        if self.replaces:
            self.centre = Centre(self.centre[...] + 1)
        else:
            self.centre[...] += 1
        return (self.w[...] * x.mean(0)).sum()


class Opaque(Tracker, pytree=False):
    pass


def differentiated(model, x, state, **options):
    return mpjax.grad(lambda m: m(x), state, **options)(model)


def as_keyword(model, x, state):
    return mpjax.grad(lambda s, *, nets: nets["a"][0](s * x), state)(1.0, nets={"a": [model]})


def in_tree_mode(model, x, state):
    with nnx.set_graph_mode(False):
        return mpjax.grad(lambda s, m: m(s * x), state)(1.0, model)


CALLS = {
    "differentiated": (Tracker, differentiated),
    "statistics-differentiated": (
        Tracker,
        lambda *args: differentiated(*args, argnums=nnx.DiffState(0, (nnx.Param, nnx.BatchStat))),
    ),
    "other-argument": (Tracker, lambda m, x, st: mpjax.grad(lambda s, m: m(s * x), st)(1.0, m)),
    "keyword": (Tracker, as_keyword),
    "tree-mode": (Tracker, in_tree_mode),
    "ref": (lambda: Tracker(ref=True), differentiated),
    "ref-tree-mode": (lambda: Tracker(ref=True), in_tree_mode),
    "replaced": (lambda: Tracker(replaces=True), differentiated),
    "no-pytree": (Opaque, differentiated),
    "half": (lambda: mpjax.with_policy(Tracker(), "p=bf16,c=bf16,o=f32"), differentiated),
}


@pytest.mark.parametrize("transform", [lambda fn: fn, nnx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", CALLS)
def test_statistics_wherever_they_are(name, transform):
    make, call = CALLS[name]
    model, state = make(), scaled().init(())
    step = transform(lambda model, x: call(model, x, state))
    for x, centre in ((X, 1), (X * jnp.nan, 1), (X + 1e19, 1), (X, 2)):
        step(model, x)
        assert (model.centre[...] == centre).all()
    assert model.calls[...] == 4


def test_only_the_gradients_that_the_optimizer_takes_decide():
    class Frozen(nnx.Param):
        pass

    def loss(model, y):
        return model(X) + jnp.sqrt(model.frozen[...]) + jnp.sqrt(y)  # two infinite slopes

    for wrt in (nnx.All(nnx.Param, nnx.Not(Frozen)), nnx.PathContains("w"), nnx.Param):
        model = Tracker()
        model.frozen = Frozen(jnp.zeros(()))
        optimizer = nnx.Optimizer(model, scaled(), wrt=wrt)
        optimizer.update(model, mpjax.grad(loss, optimizer, argnums=(0, 1))(model, 0.0)[0])
        applied = mpjax.scaling_metrics(optimizer).applied_steps
        assert model.centre[0] == applied == (wrt is not nnx.Param)


def test_spectral_norm_is_undone_but_random_streams_move_on():
    rngs = nnx.Rngs(0)
    layer = nnx.SpectralNorm(nnx.Linear(8, 4, rngs=rngs), rngs=rngs)
    model = nnx.Sequential(layer, nnx.Dropout(0.5, rngs=rngs))
    kept = nnx.Any(nnx.Param, nnx.BatchStat)
    before, counts = values(model, kept), values(model, nnx.RngCount)
    mpjax.grad(lambda m: jnp.inf * m(X).sum(), scaled().init(()))(model)
    assert_identical(values(model, kept), before)
    assert differ(values(model, nnx.RngCount), counts)


def test_a_model_that_changes_nothing_is_not_judged():
    model, state = nnx.BatchNorm(8, use_running_average=True, rngs=nnx.Rngs(0)), scaled().init(())
    jaxpr = jax.make_jaxpr(mpjax.grad(lambda m: m(X).sum(), state))(model)
    assert "select_n" not in str(jaxpr)


@pytest.mark.parametrize(
    ("layout", "axis_name", "is_bare"),
    [
        ("checked", None, False),
        ("checked", None, True),
        ("unchecked", "data", False),
        ("unchecked", "data", True),
        ("pmap", "data", False),
        ("pmap", "data", True),
        ("pmap", None, False),  # four runs of their own
        ("vmap", "data", False),
        ("vmap", None, True),
    ],
)
def test_devices_undo_exactly_where_they_skip(layout, axis_name, is_bare):
    def step(x):
        model = Tracker()
        if layout == "checked":
            model.w.set_value(lax.pcast(model.w[...], "data", to="varying"))
        optimizer = nnx.Optimizer(model, scaled(axis_name=axis_name), wrt=nnx.Param)
        grads = differentiated(model, x, optimizer.opt_state if is_bare else optimizer)
        optimizer.update(model, grads)
        return model.centre[:1], mpjax.scaling_metrics(optimizer).applied_steps[None]

    x = X.at[-1].set(jnp.inf)
    if layout in ("pmap", "vmap"):
        require_devices(4 if layout == "pmap" else 1)
        centres, applied = getattr(jax, layout)(step, axis_name="data")(x.reshape(4, 4, 8))
    else:
        mesh = make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
        specs = {"in_specs": P("data"), "out_specs": P("data"), "check_vma": layout == "checked"}
        centres, applied = jax.jit(jax.shard_map(step, mesh=mesh, **specs))(x)
    is_together = axis_name is not None or layout == "checked"
    expected = [0, 0, 0, 0] if is_together else [1, 1, 1, 0]
    assert np.ravel(centres).tolist() == np.ravel(applied).tolist() == expected


def test_gradients_may_be_taken_outside_the_wrappers_axis():
    model = Tracker()
    differentiated(model, X, nnx.Optimizer(model, scaled(axis_name="data"), wrt=nnx.Param))
    assert model.centre[0] == 1


@pytest.mark.parametrize("inner", [optax.adafactor, optax.novograd])
def test_a_gradient_whose_norm_overflows_is_bad(inner):
    tx, params = mpjax.with_loss_scaling(inner(0.1)), jnp.ones((256, 256))
    update, state = jax.jit(tx.update), tx.init(params)
    for size in (1.0, 2e18, 1.0):
        updates, state = update(jnp.full_like(params, size), state, params)
        params = params + updates
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((params, state)))
    assert state.skipped_steps == 1


def test_the_norm_is_that_of_all_gradients_together():
    tx = mpjax.with_loss_scaling(SGD)
    for leaves, is_good in ((1, True), (400, False)):
        grads = [np.float32(1e18)] * leaves
        assert np.isfinite(optax.tree.norm(grads)) == is_good
        assert tx.update(grads, tx.init(grads))[1].grads_finite == is_good


DENSE = nn.Dense(8, dot_general_cls=nn.Fp8DirectDotGeneralOp)
OP = "Fp8DirectDotGeneralOp_0"
EVERY = nnx.DiffState(0, nnx.Not(nnx.RngState))


def bridged(variables):
    model = nnx.bridge.ToNNX(DENSE, rngs=nnx.Rngs(0)).lazy_init(X)
    nnx.update(model, variables["params"])
    return model


def fp8_in_linen(variables, loss, state):
    return mpjax.grad(lambda v: loss(DENSE.apply(v, X)), state)(variables)[FP8][OP]


def fp8_as_an_argument(variables, loss, state):
    def fn(params, fp8):
        return loss(DENSE.apply({"params": params, FP8: fp8}, X))

    return mpjax.grad(fn, state, argnums=(0, 1))(variables["params"], variables[FP8])[1][OP]


def fp8_in_nnx(variables, loss, state):
    model = nnx.Sequential(bridged(variables))
    grads = mpjax.grad(lambda m: loss(m(X)), state, argnums=EVERY)(model)
    return nnx.to_pure_dict(grads)["layers"][0][OP]


def fp8_in_split_nnx(variables, loss, state):
    graphdef, rngs, rest = nnx.split(bridged(variables), nnx.RngState, ...)
    grads = mpjax.grad(lambda r: loss(nnx.merge(graphdef, rngs, r, copy=True)(X)), state)(rest)
    return nnx.to_pure_dict(grads)[OP]


def fp8_there_and_back(variables, loss, state):
    model = nnx.bridge.ToLinen(lambda: bridged(variables), skip_rng=True)
    both = {name: model.init(jax.random.key(0), X)[name] for name in ("params", FP8)}
    return mpjax.grad(lambda v: loss(model.apply(v, X)), state)(both)[FP8][OP]


@pytest.mark.parametrize(
    "next_state",
    [fp8_in_linen, fp8_as_an_argument, fp8_in_nnx, fp8_in_split_nnx, fp8_there_and_back],
)
def test_fp8_state_is_not_unscaled_and_stands_still_in_a_bad_step(next_state):
    variables, state = DENSE.init(jax.random.key(0), X), scaled().init(())
    expected = jax.grad(lambda v: DENSE.apply(v, X).sum())(variables)[FP8][OP]
    assert_identical(next_state(variables, jnp.sum, state), expected)
    assert_identical(next_state(variables, lambda y: 1e30 * y.sum(), state), variables[FP8][OP])


@pytest.mark.parametrize("is_graph", [True, False])
def test_a_variable_of_the_fp8_collections_type_under_any_name(is_graph):
    kind = nnx.variable_type_from_name(FP8, allow_register=True)
    model = nnx.List([nnx.Dict(w=nnx.Param(jnp.ones(())), history=kind(jnp.full((), 3.0)))])
    argnums = nnx.DiffState(0, ...) if is_graph else 0
    with nnx.set_graph_mode(is_graph):
        for factor, expected in ((1.0, 1), (jnp.inf, 3)):
            grads = mpjax.grad(
                lambda m, k: k * m[0]["w"] + m[0]["history"], scaled().init(()), argnums=argnums
            )(model, factor)
            assert grads[0]["history"][...] == expected


def test_a_parameter_that_only_shares_a_name_with_fp8_state_is_unscaled():
    grads = mpjax.grad(lambda p: p["input_scale"], scaled().init(()))({"input_scale": 1.0})
    assert grads == {"input_scale": 1}
