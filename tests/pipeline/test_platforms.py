"""The TPU and GPU branches of mpjax's primitives, executed on the CPU."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.generated.programs import Program
from support.helpers import dense, normal, relative_error
from support.oracle import interpreter

import mpjax

pytestmark = pytest.mark.cpu_only("a device runs its own branch in every other test")


@pytest.fixture(params=["tpu", "gpu"])
def platform(request, monkeypatch):
    """Outside `jit`, each primitive takes the branch of the default back end."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    interpreter._expanded.cache_clear()
    yield request.param
    interpreter._expanded.cache_clear()


@pytest.mark.parametrize("seed", range(100, 112))
def test_generated_programs(platform, seed):
    program, reference = Program.valid(seed)
    program.check(reference, lower=False)


def model(w, x):
    """Has every primitive with a branch: a convolution, a stored sum, and two kinds of softmax."""
    x = lax.conv(x[None].mT, w[:, :, None], (1,), "SAME")[0].T
    for shift in (lambda s: s, lambda s: s + w[:1, :1]):
        hidden = jnp.tanh(x)
        scores = jnp.where(jnp.tri(len(x), dtype=bool), hidden @ hidden.T / 3, -jnp.inf)
        x = x + (jax.nn.softmax(shift(scores)) @ hidden + w[0])
    return x @ w


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.sampled(3)
def test_xla_runs_the_branches(platform, dtype, monkeypatch):
    def run(fn):
        return jax.value_and_grad(lambda *a: jnp.sum(fn(*a) ** 2), (0, 1))(*args)[1]

    args = dense(0, 8, 8), normal(1, 12, 8)
    converted = mpjax.autocast(model, f"mixed_{dtype},activations=half")
    actual = run(converted)
    assert relative_error(actual, run(model)) < 2 * float(jnp.finfo(dtype).eps)
    monkeypatch.undo()
    assert relative_error(actual, run(converted)) > 0  # so it was another branch


@pytest.mark.parametrize("fill", [jnp.finfo(jnp.float32).min, -1e9])
def test_a_row_that_is_masked_whole_stays_uniform(platform, fill):
    def fn(x):
        return jax.nn.softmax(jnp.where(jnp.tri(32, k=-1, dtype=bool), x @ x.T / 3, fill)) @ x

    x = normal(0, 32, 8)
    assert relative_error(mpjax.autocast(fn, "mixed_bfloat16")(x)[0], x.mean(0)) < 0.02


def test_a_large_bias_on_the_scores_costs_no_digits(platform):
    def fn(x, bias):
        return jax.nn.softmax(x @ x.T / 8 + bias) @ x

    args = normal(0, 32, 8), 3000 + normal(1, 32, 32)
    assert relative_error(mpjax.autocast(fn, "mixed_bfloat16")(*args), fn(*args)) < 0.02
