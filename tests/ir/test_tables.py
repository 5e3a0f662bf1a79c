"""The warning for a fixed table that a half param dtype has rounded."""

import re
from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax
from jax.lax import stop_gradient
from support.helpers import normal, relative_error

import mpjax

BF16, FP16 = (f"params={half},compute={half},output=float32" for half in ("bfloat16", "float16"))
TABLE = "mpjax found what looks like a fixed table"
X, STEPS = normal(0, 16, 8), 100 * jnp.arange(16.0)
FREQUENCIES = 1e4 ** -jnp.linspace(0.01, 1, 8)


class Model(eqx.Module):
    layer: eqx.nn.Linear
    table: jax.Array
    body: Callable = eqx.field(static=True)

    def __call__(self, x):
        return self.body(self, x)

    def project(self, x):
        return jax.vmap(self.layer)(x)


def build(body, table=FREQUENCIES):
    return Model(eqx.nn.Linear(8, 8, key=jax.random.key(0)), table, body)


def rotary(m, x):
    return m.project(x) * jnp.cos(STEPS[:, None] * m.table)


def schedule(m, x):
    share = stop_gradient(m.table)[jnp.argmax(x, -1)]
    return m.project(x) * jnp.log(1 - share)[:, None]


def carried_angle(m, x):
    def step(angle, row):
        return angle + m.table, m.layer(row) * jnp.sin(angle)

    return lax.scan(step, jnp.zeros(8), x)[1]


def frozen(m):
    return jax.tree.map(stop_gradient, m.layer)


TABLES = {
    "rotary": rotary,
    "schedule": schedule,
    "carried angle": carried_angle,
    "outer product": lambda m, x: m.project(x) * jnp.sin(STEPS[:, None] @ m.table[None]),
    "complex": lambda m, x: m.project(x) * jnp.exp(1j * jnp.outer(STEPS, m.table)).real,
    "looked up": lambda m, x: m.project(x) * jnp.sin(STEPS[x.argmax(-1), None] * m.table),
    "angles into a layer": lambda m, x: m.project(jnp.sin(x * m.table)),
    "input mean": lambda m, x: m.project(x - stop_gradient(m.table)),
    "output mean": lambda m, x: m.project(x) + stop_gradient(m.table),
    "stopped later": lambda m, x: m.project(x) * stop_gradient(jnp.log(1 - m.table)),
    "bin edges": lambda m, x: m.project(x) * jnp.searchsorted(stop_gradient(m.table), x),
    "returned": lambda m, x: (m.project(x), stop_gradient(m.table)),
    "island": lambda m, x: m.project(x) * mpjax.full_precision(jnp.cos)(x * m.table),
    "branch": lambda m, x: lax.cond(x[0, 0] > 0, lambda: rotary(m, x), lambda: x),
}
WEIGHTS = {
    "scale": lambda m, x: m.project(x) * m.table,
    "siren": lambda m, x: jnp.sin(30 * m.project(x)),
    "snake": lambda m, x: jnp.sin(m.table * m.project(x)),
    "computed angles": lambda m, x: m.project(x) * jnp.cos(STEPS[:, None] * FREQUENCIES),
    "softmax": lambda m, x: m.project(x) * jax.nn.softmax(m.table),
    "straight through": lambda m, x: m.project(x) * (m.table + stop_gradient(m.table.round(1))),
    "teacher": lambda m, x: stop_gradient(m.project(x) * m.table),
    "frozen layer": lambda m, x: jax.vmap(frozen(m))(x),
    "frozen layer of one example": lambda m, x: frozen(m)(x[0]),
    "merged lora": lambda m, x: x @ (frozen(m).weight + 2 * m.table[:, :2] @ m.table[:2]),
    "first state": lambda m, x: lax.scan(lambda h, r: (m.layer(jnp.sin(h) + r), h), m.table, x)[1],
}


@pytest.mark.parametrize("name", TABLES)
def test_a_rounded_table_is_named_and_one_in_float32_is_not(name):
    plain = build(TABLES[name])
    model = mpjax.with_policy(plain, BF16)
    with pytest.warns(UserWarning, match=rf"{TABLE}.*shape \(8,\) .* at \S*test_tables.py:\d+\. "):
        jax.eval_shape(model.__call__, X)
    jax.eval_shape(eqx.tree_at(lambda m: m.table, model, plain.table).__call__, X)


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_are_not_taken_for_tables(name):
    table = normal(1, 8, 8) if name == "merged lora" else FREQUENCIES
    jax.eval_shape(mpjax.with_policy(build(WEIGHTS[name], table), BF16).__call__, X)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "params=keep,compute=bfloat16"])
def test_other_param_dtypes_are_silent(policy):
    mpjax.with_policy(build(rotary, FREQUENCIES.astype(jnp.bfloat16)), policy)(X)


def scanned(m, x):
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), m)
    return lax.scan(lambda h, layer: (jax.checkpoint(layer.__call__)(h), None), x, stack)[0]


def gradient(m, x):
    state = mpjax.with_loss_scaling(mpjax.with_master_weights(optax.sgd(1))).init(m)
    return mpjax.grad(lambda m: m(x).sum(), state)(m)


CALLERS = {
    "jit": eqx.filter_jit(lambda m, x: m(x)),
    "vmap": lambda m, x: jax.vmap(m)(x[None]),
    "scan": scanned,
    "autocast": mpjax.autocast(scanned, "mixed_bfloat16"),
    "jax.grad": eqx.filter_grad(lambda m, x: m(x).sum()),
    "mpjax.grad": gradient,
}


@pytest.mark.parametrize("policy", [BF16, FP16])
@pytest.mark.parametrize("caller", CALLERS)
def test_it_is_found_under_transformations(caller, policy):
    with pytest.warns(UserWarning, match=TABLE):
        jax.eval_shape(CALLERS[caller], mpjax.with_policy(build(rotary), policy), X)


class Stack(eqx.Module):
    layers: Model

    def __call__(self, x):
        def step(h, layer):
            return eqx.filter_checkpoint(eqx.filter_jit(layer))(h), None

        return lax.scan(step, x, self.layers)[0]


@pytest.mark.parametrize("body", [rotary, schedule])
def test_it_is_found_in_stacked_layers_and_a_rule_repairs_it(body):
    plain = Stack(jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), build(body)))
    with pytest.warns(UserWarning, match=rf"{TABLE}.*shape \(2, 8\)"):
        mpjax.with_policy(plain, BF16)(X)
    repaired = mpjax.with_policy(plain, BF16, rules={"layers": "float32"})
    assert relative_error(repaired(X), plain(X)) < 1e-5


@pytest.mark.parametrize("policy", [BF16, FP16])
def test_the_repaired_model_is_right_and_trains(policy):
    plain = build(lambda m, x: m.project(x) * jnp.cos(STEPS[:, None] * stop_gradient(m.table)))
    model = eqx.tree_at(lambda m: m.table, mpjax.with_policy(plain, policy), plain.table)
    assert relative_error(model(X), plain(X)) < 0.01
    tx = mpjax.with_loss_scaling(mpjax.with_master_weights(optax.adam(0.02)), initial_scale=1)

    @jax.jit
    def step(model, state):
        loss, grads = mpjax.value_and_grad(lambda m: jnp.mean(m(X) ** 2), state)(model)
        updates, state = tx.update(grads, state, model)
        return optax.apply_updates(model, updates), state, loss

    model, state, first = step(model, tx.init(model))
    for _ in range(50):
        model, state, loss = step(model, state)
    assert loss < first / 20 and model.layer.weight.dtype.itemsize == 2
    assert model.table.dtype == jnp.float32 and (model.table == plain.table).all()


class LinenFeatures(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(8)(jnp.sin(x * self.param("table", lambda _: FREQUENCIES)))


class NNXFeatures(nnx.Module):
    def __init__(self):
        self.table, self.layer = nnx.Param(FREQUENCIES), nnx.Linear(8, 8, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.layer(jnp.sin(x * self.table[...]))


def test_a_flax_parameter_is_named_too():
    linen = mpjax.with_policy(LinenFeatures(), BF16)
    with pytest.warns(UserWarning, match=TABLE):
        linen.apply(linen.init(jax.random.key(0), X), X)
    with pytest.warns(UserWarning, match=TABLE):
        mpjax.with_policy(NNXFeatures(), BF16)(X)


def test_audit_names_the_table_from_values_and_from_shapes():
    model = mpjax.with_policy(build(rotary), BF16)
    line = re.compile(rf"{TABLE}.* at ir/test_tables.py:{rotary.__code__.co_firstlineno + 1}\. ")
    report = mpjax.audit(model, X)
    assert report.verdict.startswith("Check this conversion.") and line.match(report.advice[0])
    assert line.match(mpjax.audit(model, jax.ShapeDtypeStruct(X.shape, X.dtype)).advice[0])


@pytest.mark.parametrize("is_jitted", [False, True])
def test_audit_does_not_clear_precision_if_its_reference_read_half_parameters(is_jitted):
    def verdict(weights):
        fn = mpjax.autocast(lambda x: x @ jnp.log(1 - weights), "mixed_bfloat16")
        return mpjax.audit(jax.jit(fn) if is_jitted else fn, X).verdict

    ones, doubt = jnp.ones((8, 8)), "cannot show the effect of rounding them"
    assert "precision is not the cause" in verdict(ones) and doubt not in verdict(ones / 2)
    rounded = verdict((0.9999 * ones).astype(jnp.bfloat16))
    assert doubt in rounded and "not the cause" not in rounded
    assert doubt in verdict((ones / 2).astype(jnp.bfloat16))


def test_for_inference_names_the_table():
    with pytest.warns(UserWarning, match=TABLE):
        mpjax.for_inference(
            lambda m, x: m(x), mpjax.with_policy(build(rotary), BF16), X, policy=BF16
        )
    mpjax.for_inference(lambda m, x: m(x), build(rotary), X, policy=BF16)
