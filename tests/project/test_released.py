"""Programs written for earlier releases, and files that those stored. Every release must run both.

Never write the files again: migrate.
"""

import json
import pathlib
import pickle

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from support.helpers import normal

import mpjax

DATA = pathlib.Path(__file__).parents[1] / "data"
X = normal(0, 16, 8)
SETTINGS = {
    "initial_scale": 256.0,
    "dynamic": True,
    "growth_interval": 4,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "min_scale": 1.0,
    "max_scale": 2.0**24,
    "axis_name": None,
}


def drawn(key, shape, dtype):
    return 0.3 * jax.random.normal(key, shape, dtype)


class Unpickler(pickle.Unpickler):
    """The pickle names `drawn` by the test module that wrote it."""

    def find_class(self, module, name):
        return drawn if name == "drawn" else super().find_class(module, name)


def linen_model():
    first, last = (nn.Dense(size, kernel_init=drawn) for size in (16, 8))
    model = nn.Sequential([first, nn.BatchNorm(use_running_average=True), last])
    return mpjax.with_policy(model, "mixed_float16", rules={"layers_2": "float32"})


def nnx_model():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(8, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)
    )
    return mpjax.with_policy(model, "mixed_bfloat16", rules={"layers/2": "float32"})


def test_a_stored_train_state():
    model, tx = linen_model(), mpjax.with_loss_scaling(optax.adam(1e-2), **SETTINGS)
    variables = model.init(jax.random.key(0), X)
    fresh = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=tx)

    @jax.jit
    def step(state, x):
        def loss(params):
            return jnp.mean(model.apply({**variables, "params": params}, x) ** 2), None

        _, grads = mpjax.value_and_grad(loss, state, argnums=0, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads)

    stored = serialization.from_bytes(fresh, (DATA / "train_state_0_1.msgpack").read_bytes())
    assert mpjax.scaling_metrics(stored)._asdict() == {
        "scale": 256,
        "grads_finite": True,
        "applied_steps": 5,
        "skipped_steps": 1,
        "consecutive_skips": 0,
        "skips_at_floor": 0,
    }
    for x in [X] * 4 + [X * jnp.inf, X]:
        fresh = step(fresh, x)
    for old, new in zip(jax.tree.leaves(stored), jax.tree.leaves(fresh), strict=True):
        np.testing.assert_allclose(old, new, atol=0.03)


@pytest.mark.skipif(flax.__version__ != "0.12.12", reason="it holds objects of flax 0.12.12")
def test_pickles():
    with (DATA / "objects_0_1.pickle").open("rb") as file:
        linen, variables, model, opt_state = Unpickler(file).load()
    assert linen == linen_model()
    assert mpjax.policy_of(model) == mpjax.get_policy("mixed_bfloat16")
    rows = sorted(mpjax.audit(lambda m: m(X), model).rows, key=lambda row: row.name)
    assert [row.dtype for row in rows] == ["bfloat16", "float32"]
    np.testing.assert_allclose(model(X), nnx_model()(X), atol=1e-5)
    expected = linen_model().apply(variables, X)
    np.testing.assert_allclose(linen.apply(variables, X), expected, atol=1e-5)
    assert mpjax.scaling_metrics(opt_state).skipped_steps == 1


def test_policies_are_plain_jmp_policies():
    policy = jmp.Policy(jnp.float32, jnp.bfloat16, jnp.float32)
    assert mpjax.get_policy(spec="mixed_bfloat16") == policy
    assert mpjax.get_policy("P=fp32, c=bf16, o=f32,") in {policy}
    module = mpjax.with_policy(module=nn.Dense(2), policy=policy, rules=None)
    assert mpjax.policy_of(module=module) == policy
    assert mpjax.autocast(fn=jnp.matmul, policy="c=f16")(X, X.T).dtype == jnp.float16
    assert mpjax.full_precision(fn=jnp.matmul)(X.astype(jnp.float16), X.T).dtype == jnp.float32


def test_audit_and_inference():
    model = linen_model()
    variables = model.init(jax.random.key(0), X)
    report = mpjax.audit(lambda v, *, x: jnp.mean(model.apply(v, x) ** 2), variables, x=1e5 * X)
    assert list(report.overflows) == ["layers_0"]
    assert report.suggested_rules == {"layers_0": "float32"}
    assert (report.half_share, len(report.loss_scales)) == (0.5, 2)
    assert all(isinstance(line, str) for line in report.advice)
    assert "layers_0" in report.table(max_rows=None)
    assert json.dumps(report.to_dict())
    fields = ["name", "dtype", "half_share", "reasons", "flops", "largest", "smallest", "typical"]
    fields += ["headroom", "underflow_share", "rounding_error", "largest_gradient"]
    assert [field for field in fields if not hasattr(report.rows[0], field)] == []
    frozen = mpjax.for_inference(model.apply, variables, X, policy="mixed_float16")
    assert [(norm.path, norm.folded) for norm in frozen.batch_norms] == [("layers_1", True)]
    np.testing.assert_allclose(frozen(X[:3]), model.apply(variables, X[:3]), atol=0.01)


# What release c86c4e8 added: options, `params=keep`, fp8, and the fuller report.

TOKENS = normal(0, 2, 8, 16)
SPELLINGS = [
    "mixed_bfloat16,attention=fused,activations=half",
    "mixed_float8",
    "params=keep,compute=bfloat16",
    "mixed_float16,output=keep",
]


def unpickled(name):
    with (DATA / name).open("rb") as file:
        return Unpickler(file).load()


def attention_model():
    layers = [nn.MultiHeadAttention(2, kernel_init=drawn)]
    layers += [nn.Dense(size, kernel_init=drawn) for size in (16, 4)]
    rules = {"layers_1": "mixed_float16,activations=half"}
    return mpjax.with_policy(nn.Sequential(layers), SPELLINGS[0], rules=rules)


def adapted_model():
    model = nnx.LoRALinear(16, 4, lora_rank=2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    return mpjax.with_policy(model, SPELLINGS[2])


def test_stored_policies_and_report():
    policies, report = unpickled("policies_and_report_c86c4e8.pickle")
    assert policies == list(map(mpjax.get_policy, SPELLINGS))
    assert set(policies) == set(map(mpjax.get_policy, SPELLINGS))
    spellings = json.loads((DATA / "spellings_c86c4e8.json").read_text())
    assert list(map(mpjax.get_policy, spellings)) == policies
    assert all(isinstance(p, jmp.Policy) and mpjax.get_policy(str(p)) == p for p in policies)
    assert report.half_share == 1 and 0 < report.gradient_error < 0.1
    assert "layers_1" in report.table(max_rows=None)


@pytest.mark.slow
@pytest.mark.skipif(flax.__version__ != "0.12.12", reason="it holds objects of flax 0.12.12")
def test_stored_modules_with_options():
    linen, variables, model = unpickled("modules_c86c4e8.pickle")
    assert linen == attention_model()
    assert mpjax.policy_of(model) == mpjax.get_policy(SPELLINGS[2])
    expected = attention_model().apply(variables, TOKENS)
    np.testing.assert_allclose(linen.apply(variables, TOKENS), expected, atol=1e-5)
    np.testing.assert_allclose(model(TOKENS), adapted_model()(TOKENS), atol=1e-5)


@pytest.mark.slow
def test_the_report():
    model = attention_model()
    variables = model.init(jax.random.key(0), TOKENS)
    found = mpjax.audit(lambda v: jnp.mean(model.apply(v, TOKENS) ** 2), variables)
    assert isinstance(found, mpjax.Report)
    assert all(isinstance(row, mpjax.Row) and row.error_share >= 0 for row in found.rows)
    assert found.verdict and found.output_error < 0.05 and found.gradient_error < 0.1
    assert found.first_non_finite is None
    assert [(each.name, each.reason) for each in found.attention] == [("layers_0", None)]
    assert (found.loops, found.choices, found.float8_share, found.has_values) == ([], [], 0, True)
    assert found.passes and found.blamed and found.differentiated
    assert found.saved_bytes.with_policy < found.saved_bytes.without_policy
    assert isinstance(found.rules_for(tolerance=1.0), dict) and json.dumps(found.to_dict())
    norm = mpjax.autocast(lambda w: jnp.linalg.norm(0 * TOKENS @ w), "mixed_float16")
    first = mpjax.audit(norm, TOKENS[0].T).first_non_finite
    assert isinstance(first, mpjax.NonFinite)
    assert (first.direction, first.in_float32) == ("backward", True)


def test_half_parameters_get_fp32_gradients():
    model = adapted_model()
    optimizer = nnx.Optimizer(model, mpjax.with_loss_scaling(optax.sgd(0.1)), wrt=nnx.LoRAParam)
    grads = mpjax.grad(lambda m: m(TOKENS).var(), optimizer)(model)
    assert {g.dtype.name for g in jax.tree.leaves(grads)} == {"float32"}
    assert model.kernel.dtype == jnp.bfloat16


@pytest.mark.filterwarnings("ignore:This device")
def test_float8_and_the_types():
    model = mpjax.with_policy(nn.Sequential([nn.Dense(2048), nn.Dense(4)]), "mixed_float8")
    x = jax.ShapeDtypeStruct((32, 2048), jnp.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    assert mpjax.audit(model.apply, variables, x).float8_share > 0.99
    state = mpjax.with_loss_scaling(optax.sgd(0.1)).init(TOKENS)
    assert isinstance(state, mpjax.LossScalingState)
    assert isinstance(mpjax.scaling_metrics(state), mpjax.ScalingMetrics)
    frozen = mpjax.for_inference(lambda w, x: x @ w, TOKENS[0].T, TOKENS, policy="mixed_float16")
    assert isinstance(frozen, mpjax.Frozen)
    assert isinstance("float32", mpjax.PolicyLike)
