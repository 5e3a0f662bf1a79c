"""The usual mistakes get a message that names the repair."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import mpjax

MODEL, POLICY, X = nn.Dense(2), "mixed_float16", jnp.ones((1, 2))
TX = mpjax.with_loss_scaling(optax.sgd(0.1))
STATE = TX.init(X)

MISTAKES = [
    (lambda: mpjax.with_policy(POLICY, MODEL), "takes the module first"),
    (lambda: mpjax.with_policy(POLICY), r"@with_policy\(policy="),
    (lambda: mpjax.with_policy(MODEL), "needs a policy"),
    (lambda: mpjax.with_policy(MODEL, jnp.float16), "'mixed_float16'"),
    (lambda: mpjax.with_policy(jnp.sin, POLICY), "use mpjax.autocast"),
    (lambda: mpjax.with_policy({"params": X}, POLICY), "not its variables"),
    (lambda: mpjax.with_policy(MODEL, POLICY, rules=[("head", "f32")]), "must be a dict"),
    (lambda: mpjax.with_policy(MODEL, POLICY, rules={MODEL: "f32"}), "path pattern or a subclass"),
    (lambda: mpjax.with_policy(MODEL, POLICY, rules={nnx.Linear: "f32"}), "flax.linen"),
    (lambda: mpjax.with_policy(MODEL, POLICY, rules={"head": "f23"}), "rule for 'head'.*'f23'"),
    (lambda: mpjax.policy_of(POLICY), "takes a Flax Linen or NNX module"),
    (lambda: mpjax.autocast(POLICY, jnp.sin), "takes the function first"),
    (lambda: mpjax.autocast(MODEL, POLICY), "mpjax.with_policy"),
    (lambda: mpjax.full_precision(X), r"full_precision\(fn\)\(x\)"),
    (lambda: mpjax.with_loss_scaling(optax.adam), r"optax.adam\(1e-3\)"),
    (lambda: mpjax.grad(STATE, jnp.sum), "loss function comes first"),
    (lambda: mpjax.grad(jnp.sum, TX), r"tx.init\(params\)"),
    (lambda: mpjax.grad(jnp.sum, X), "Wrap the optimizer"),
    (lambda: mpjax.grad(jnp.sum, STATE, has_aux=True)(X), r"must return a pair"),
    (lambda: mpjax.audit(MODEL, X), "Pass `model.apply`"),
    (lambda: mpjax.for_inference({}, MODEL.apply, X, policy=POLICY), "takes a function first"),
    (
        lambda: jax.jit(lambda w: mpjax.for_inference(jnp.dot, w, X.T, policy=POLICY))(X),
        "outside jax.jit",
    ),
]


@pytest.mark.parametrize(("mistake", "repair"), MISTAKES)
def test_message(mistake, repair):
    with pytest.raises((TypeError, ValueError), match=repair):
        mistake()
