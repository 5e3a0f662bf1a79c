"""Linen and Haiku need no NNX, which some versions of JAX cannot import. It may come later."""

import os
import pathlib
import subprocess
import sys

import pytest

import mpjax

PRELUDE = """
import pickle, sys
import flax.linen as nn, jax, jax.numpy as jnp, optax, mpjax
x, key = jnp.ones((16, 16)), jax.random.key(0)
def dtypes(fn, *args):
    return [row.dtype for row in mpjax.audit(fn, *args).rows]
"""
FORBID = 'import sys; sys.modules["flax.nnx"] = None'


def run(*parts):
    environment = {**os.environ, "PYTHONPATH": str(pathlib.Path(mpjax.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", "\n".join(parts)], env=environment, check=True)


def test_linen_where_nnx_cannot_be_imported():
    code = """
class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(nn.Dense(16)(x))
        return nn.Dense(16)(nn.Dense(16, dot_general_cls=nn.Fp8DirectDotGeneralOp)(x))

model = mpjax.with_policy(Model(), "mixed_float16", rules={"Dense_1": "float32"})
model = pickle.loads(pickle.dumps(model))
variables = model.init(key, x)
assert dtypes(model.apply, variables, x)[0] == "float16"
state = mpjax.with_loss_scaling(optax.sgd(1)).init(variables["params"])
grads = jax.jit(mpjax.grad(lambda v, x: model.apply(v, x).var(), state))
name = "_overwrite_with_gradient"
def keeps_float8_state(x):
    same = jax.tree.map(jnp.array_equal, grads(variables, x)[name], variables[name])
    return jax.tree.all(same)
assert keeps_float8_state(x * jnp.nan) and not keeps_float8_state(x)
plain = nn.Dense(4)
assert mpjax.for_inference(plain.apply, plain.init(key, x), x, policy="c=f16")(x).shape == (16, 4)
"""
    run(FORBID, PRELUDE, code)


@pytest.mark.slow
def test_haiku_where_nnx_cannot_be_imported():
    code = """
import haiku as hk
model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([16, 16])(x)))
model = mpjax.with_policy(model, "mixed_float16", rules={"*/linear_1": "float32"})
params = model.init(key, x)
assert dtypes(model.apply, params, x) == ["float16", "float32"]
state = mpjax.with_loss_scaling(optax.sgd(1)).init(params)
assert jax.tree.leaves(mpjax.grad(lambda p: model.apply(p, x).var(), state)(params))
"""
    run(FORBID, PRELUDE, code)


@pytest.mark.slow
def test_a_wrapped_linen_model_may_import_nnx_and_bridge_to_it_as_it_runs():
    code = """
class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        from flax import nnx
        return nnx.bridge.to_linen(nnx.Linear, 16, 16, name="inner")(x)

model = mpjax.with_policy(Model(), "mixed_bfloat16,params=bfloat16")
assert "flax.nnx" not in sys.modules
variables = model.init(key, x)
assert {leaf.dtype.name for leaf in jax.tree.leaves(variables["params"])} == {"bfloat16"}
assert dtypes(model.apply, variables, x) == ["bfloat16"]
"""
    run(PRELUDE, code)


@pytest.mark.slow
def test_nnx_may_be_imported_inside_a_trace_and_its_objects_leave_it():
    code = """
def make(x):
    from flax import nnx
    return nnx.Variable(x @ x)

assert "flax.nnx" not in sys.modules
variable = mpjax.autocast(make, "mixed_bfloat16")(x)
variable[...] += 1
assert (variable[...] == 17).all()
"""
    run(PRELUDE, code)


@pytest.mark.slow
def test_an_nnx_module_takes_a_pytree_that_was_wrapped_before_nnx_was_imported():
    code = """
layer = mpjax.full_precision(jax.tree_util.Partial(jnp.matmul, x))
assert "flax.nnx" not in sys.modules
from flax import nnx

class Model(nnx.Module):
    def __init__(self):
        self.layer = layer

assert (nnx.jit(lambda model: model.layer(x))(Model()) == 16).all()
"""
    run(PRELUDE, code)
