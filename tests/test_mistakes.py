"""The usual mistakes get a message that names the repair."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx, serialization
from support.helpers import leaf_dtypes

import mpjax

MODEL, POLICY, X = nn.Dense(2), "mixed_float16", jnp.ones((1, 2))
TX = mpjax.with_loss_scaling(optax.sgd(0.1))
STATE = TX.init(X)
RESTORED = serialization.to_state_dict(STATE)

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
    (lambda: mpjax.optimizer(TX, accumulation_steps=4), "'accumulation_steps'.*accumulate, init"),
    (lambda: mpjax.grad(STATE, jnp.sum), "loss function comes first"),
    (lambda: mpjax.grad(jnp.sum, TX), r"tx.init\(params\)"),
    (lambda: mpjax.grad(jnp.sum, X), "Wrap the optimizer"),
    (lambda: mpjax.grad(jnp.sum, STATE, has_aux=True)(X), r"must return a pair"),
    (lambda: mpjax.grad(jnp.sum, STATE, argnums="a"), "pass it by position"),
    (lambda: mpjax.grad(jnp.sum, STATE, argnums=(0, 1.0)), "pass it by position"),
    (lambda: mpjax.grad(jnp.sum, {"opt_state": RESTORED}), r"restore\(path, target\)"),
    (lambda: TX.update(X, RESTORED), r"restore\(path, target\)"),
    (lambda: TX.init({"seed": jax.random.key(0)}), r"params\['seed'\] is a PRNG key"),
    (lambda: mpjax.audit(MODEL, X), "Pass `model.apply`"),
    (lambda: mpjax.for_inference({}, MODEL.apply, X, policy=POLICY), "takes a function first"),
    (
        lambda: mpjax.for_inference(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), X, policy=POLICY),
        r"lambda model, x: model\(x\), model, x",
    ),
    (
        lambda: jax.jit(lambda w: mpjax.for_inference(jnp.dot, w, X.T, policy=POLICY))(X),
        "outside jax.jit",
    ),
]


@pytest.mark.parametrize(("mistake", "repair"), MISTAKES)
def test_message(mistake, repair):
    with pytest.raises((TypeError, ValueError), match=repair):
        mistake()


def test_the_repair_for_a_half_checkpoint_works():
    params = optax.tree.cast(MODEL.init(jax.random.key(0), X), jnp.bfloat16)
    with pytest.warns(UserWarning, match="half-precision parameters") as caught:
        TX.init(params)
    repair = re.search(r"params = (.*?);", str(caught[0].message))[1]
    assert leaf_dtypes(eval(repair)) == {"float32"}


def test_the_repair_for_an_object_that_holds_a_module_works():
    class Pretrained:
        def __init__(self):
            self._module = MODEL

        module = property(lambda self: self._module)

    with pytest.raises(TypeError) as error:
        mpjax.with_policy(model := Pretrained(), POLICY)
    repair = re.search(r"model\.\w+ = .*\)", str(error.value))[0]
    exec(repair, {"mpjax": mpjax, "model": model, "policy": POLICY})
    assert mpjax.policy_of(model.module) == mpjax.get_policy(POLICY)
