import jax
import jax.numpy as jnp
import optax
import pytest
from support.hazards import CASES, HALF_MATMUL_UNSAFE
from support.helpers import HALF_POLICIES, SHORT, TOLERANCE, normal, operand_dtypes, relative_error

import mpjax


def output_and_gradient(fn, args, state=None):
    def loss(weights):
        out = fn(weights, *args[1:])
        return jnp.mean(out * (1 + normal(0, *out.shape))), out

    if state is None:
        return jax.jit(jax.grad(loss, has_aux=True))(args[0])[::-1]
    return jax.jit(mpjax.grad(loss, state, has_aux=True))(args[0])[::-1]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_output_and_gradients_follow_float32(name):
    fn, args = CASES[name]()
    expected = jax.tree.leaves(output_and_gradient(fn, args))
    state = mpjax.with_loss_scaling(optax.identity(), initial_scale=2.0**8).init(args[0])
    for policy in HALF_POLICIES:
        converted = mpjax.autocast(fn, policy)
        actual = jax.tree.leaves(output_and_gradient(converted, args, state))
        errors = [relative_error(a, b) for a, b in zip(actual, expected, strict=True)]
        assert all(error < TOLERANCE[policy] for error in errors), (policy, errors)
        others = [d for d in operand_dtypes(converted, *args) if d != SHORT[policy]]
        assert others == (["f32"] if name == "rope_phase_einsum" else [])


@pytest.mark.parametrize("name", HALF_MATMUL_UNSAFE)
def test_full_precision_cures_an_unsafe_matmul(name):
    fn, args = HALF_MATMUL_UNSAFE[name]()
    assert not relative_error(mpjax.autocast(fn, "mixed_float16")(*args), fn(*args)) < 1e-2
    cured = mpjax.autocast(mpjax.full_precision(fn), "mixed_float16")
    assert relative_error(cured(*args), fn(*args)) < 1e-6


def asymmetric_loss(logits, labels):
    p = jax.nn.sigmoid(logits)
    positive = labels * jnp.log(jnp.maximum(p, 1e-8))
    negative = (1 - labels) * p**4 * jnp.log(jnp.maximum(1 - p, 1e-8))
    return -(positive + negative).sum()


@pytest.mark.parametrize(
    "cure",
    [mpjax.full_precision, mpjax.autocast(policy="mixed_float16")],
    ids=["island", "autocast"],
)
def test_asymmetric_loss_on_half_logits(cure):
    logits, labels = jnp.array([73.9, -20.7, 0.5, -2.0], jnp.float16), jnp.array([0, 1, 1, 0])
    assert not jnp.isfinite(asymmetric_loss(logits, labels))
    value, gradient = jax.value_and_grad(cure(asymmetric_loss))(logits, labels)
    expected = jax.value_and_grad(asymmetric_loss)(logits.astype(jnp.float32), labels)
    assert value.dtype == jnp.float32
    assert value == expected[0]
    assert (gradient == expected[1].astype(jnp.float16)).all()
