"""Identities such as `checkpoint_name` get half values, where that rounds nothing more."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Format, Layout
from support.engine import BF16, W, X, gradients, without
from support.helpers import assert_identical, make_mesh, relative_error, residuals

import mpjax

MESH = make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
ANNOTATIONS = {
    "name": lambda x: checkpoint_name(x, "kept"),
    "optimization_barrier": lax.optimization_barrier,
    "sharding_constraint": lambda x: lax.with_sharding_constraint(x, jax.NamedSharding(MESH, P())),
}
# Each with the dtype that the annotation should get.
MODELS = {
    "a matmul's result": (lambda mark, w, x: jnp.tanh(mark((x @ w).T)).T @ w, "bfloat16"),
    "with a bias": (lambda mark, w, x: jnp.tanh(mark(x @ w + w[0])) @ w, "float32"),
    "with another reader": (lambda mark, w, x: (jnp.tanh(mark(h := x @ w)) * h) @ w, "float32"),
    "two layers' operand": (
        lambda mark, w, x: ((h := mark(jnp.tanh(x @ w))) @ w * (h @ w.T)) @ w,
        "float32",
    ),
    "a head's result": (lambda mark, w, x: jnp.tanh(mark(x @ w)), "float32"),
    "an input": (lambda mark, w, x: jnp.tanh(mark(x)) @ w, "float32"),
}


def dtypes_of(name, fn, *args):
    def eqns(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from eqns(inner)

    found = eqns(jax.make_jaxpr(fn)(*args).jaxpr)
    return [str(eqn.outvars[0].aval.dtype) for eqn in found if eqn.primitive.name == name]


@pytest.mark.parametrize("name", ANNOTATIONS)
@pytest.mark.parametrize("model", MODELS)
def test_an_annotation_is_half_only_if_its_value_is(model, name):
    def converted():
        return mpjax.autocast(lambda *args: MODELS[model][0](ANNOTATIONS[name], *args), BF16)

    assert dtypes_of(name, converted(), W, X) == [MODELS[model][1]]
    actual = gradients(converted(), W, X)
    with without("selections"):
        assert_identical(actual, gradients(converted(), W, X))


@pytest.mark.parametrize("value", ["result", "operand", "stream"])
def test_a_checkpoint_saves_a_named_value_in_half(value):
    def named(kind, x):
        return checkpoint_name(x, "kept") if kind == value else x

    def block(w, x):
        x = named("stream", x @ w + jnp.tanh(x @ w.T) @ w)
        return (x + named("operand", jnp.tanh(named("result", jnp.tanh(x) @ w))) @ w) @ w

    saving = jax.checkpoint(block, policy=jax.checkpoint_policies.save_only_these_names("kept"))
    kept = residuals(mpjax.autocast(saving, BF16 + ",activations=half"), W, X)
    assert {str(x.dtype) for x in kept if x.shape == X.shape} == {"bfloat16"}


@pytest.mark.parametrize("policy", ["mixed_float16", "fast_float16"])
def test_a_constraint_may_have_a_layout(policy):
    def mark(x):
        return lax.with_sharding_constraint(x, Format(Layout((1, 0)), jax.NamedSharding(MESH, P())))

    def model(w, x):
        x = mark(x @ w + mark(jnp.tanh(mark(x @ w))) @ w)
        return (x + jnp.tanh(x) @ w) @ w

    actual, expected = (gradients(f, W, X)[0] for f in (mpjax.autocast(model, policy), model))
    assert max(map(relative_error, actual, expected)) < 0.005
