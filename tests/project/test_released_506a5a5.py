"""A program written for what release 506a5a5 added, and files that it stored."""

import json
import pickle
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import mpjax

STORED = Path(__file__).parents[1] / "data"
X = jnp.asarray(np.random.RandomState(0).randn(16, 64), jnp.float32)
SPELLINGS = [
    "mixed_bfloat16,activations=half,attention=fused,loss=fused,params=bfloat16",
    "mixed_float16,gradients=scaled",
    "mixed_bfloat16,passes=minimal",
    "mixed_float8,attention=fused",
]
TX = mpjax.with_loss_scaling(mpjax.with_master_weights(mpjax.with_compact_state(optax.adamw(1e-3))))


def trained(steps, start=None):
    """Its gradients are given, so that the result depends on the optimizer alone."""

    def draw(seed, shape):
        return jnp.asarray(np.random.RandomState(seed).randn(*shape), jnp.float32)

    params = {
        "wide": draw(0, (64, 96)).astype(jnp.bfloat16),
        "narrow": draw(1, (8,)).astype(jnp.float16),
        "full": draw(2, (48, 128)),
    }
    params, state = start or (params, TX.init(params))
    for step in steps:
        updates, state = jax.jit(TX.update)(
            {k: draw(10 + step, v.shape) for k, v in params.items()}, state, params
        )
        params = optax.apply_updates(params, updates)
    return params, state


def meaning(params, state):
    """The weights and the moments in fp32."""
    adam = state.inner_state.inner_state.expanded()[0]
    return jax.tree.map(
        np.asarray, {"weights": mpjax.master_weights(state, params), "mu": adam.mu, "nu": adam.nu}
    )


def equinox_model():
    model = eqx.nn.Sequential([eqx.nn.Linear(64, n, key=jax.random.key(n)) for n in (64, 4)])
    return mpjax.with_policy(model, "mixed_float16", rules={"layers/1": "float32"})


@pytest.mark.parametrize("name", ["small_state_506a5a5.msgpack", "small_state_506a5a5.pickle"])
def test_stored_small_state(name):
    data = (STORED / name).read_bytes()
    restored = (
        pickle.loads(data)
        if name.endswith("pickle")
        else serialization.from_bytes(trained([]), data)
    )
    restored = jax.tree.map(jnp.asarray, restored)
    expected = serialization.msgpack_restore(
        (STORED / "small_state_meaning_506a5a5.msgpack").read_bytes()
    )
    jax.tree.map(np.testing.assert_array_equal, meaning(*restored), expected)
    resumed, direct = trained(range(5, 8), restored), trained(range(8))
    assert mpjax.scaling_metrics(resumed[1]).applied_steps == 8
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3),
        meaning(*resumed)["weights"],
        meaning(*direct)["weights"],
    )


def test_stored_policies():
    policies = pickle.loads((STORED / "policies_506a5a5.pickle").read_bytes())
    assert policies == [mpjax.get_policy(s) for s in SPELLINGS]
    assert policies == [
        mpjax.get_policy(s) for s in json.loads((STORED / "spellings_506a5a5.json").read_text())
    ]


def test_stored_equinox_model():
    stored, island = pickle.loads((STORED / "equinox_506a5a5.pickle").read_bytes())
    assert mpjax.policy_of(stored) == mpjax.get_policy("mixed_float16")
    np.testing.assert_allclose(jax.vmap(stored)(X), jax.vmap(equinox_model())(X), atol=1e-5)
    np.testing.assert_allclose(island(X[0]), island.weight @ X[0] + island.bias, atol=1e-5)
    assert [row.dtype for row in mpjax.audit(stored, X[0]).rows] == ["float16", "float32"]


def test_moving_a_running_job():
    weights, adamw = {"w": X.T @ X}, optax.adamw(1e-3)
    fresh = mpjax.with_master_weights(mpjax.with_compact_state(adamw)).init(
        optax.tree.cast(weights, jnp.bfloat16)
    )
    params, state = fresh.with_weights(weights)
    state = state._replace(inner_state=fresh.inner_state.with_inner_state(adamw.init(weights)))
    assert isinstance(state, mpjax.MasterWeightsState) and isinstance(
        state.inner_state, mpjax.CompactState
    )
    assert (mpjax.master_weights(state, params)["w"] == weights["w"]).all()


def test_haiku():
    net = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([64, 1])(x)))
    net = mpjax.with_policy(
        net, "mixed_float16,gradients=scaled", rules={"mlp/~/linear_1": "float32"}
    )
    rows = mpjax.audit(net.apply, net.init(jax.random.key(0), X), X).rows
    assert [(row.name, row.dtype) for row in rows] == [
        ("mlp/~/linear_0", "float16"),
        ("mlp/~/linear_1", "float32"),
    ]


def test_fused_loss_and_forms():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.MultiHeadAttention(2, name="attention")(
                nn.Embed(32_000, 128)(tokens), mask=nn.make_causal_mask(tokens)
            )
            return nn.Dense(32_000)(x)

    model, tokens = (
        mpjax.with_policy(Model(), SPELLINGS[0]),
        jax.ShapeDtypeStruct((8, 128), jnp.int32),
    )
    loss = mpjax.autocast(
        lambda v, t: optax.softmax_cross_entropy_with_integer_labels(model.apply(v, t), t).mean(),
        SPELLINGS[0],
    )
    report = mpjax.audit(loss, jax.eval_shape(model.init, jax.random.key(0), tokens), tokens)
    assert [(each.name, each.form) for each in report.attention] == [
        ("attention", "causal")
    ] and "is fused" in str(report)
