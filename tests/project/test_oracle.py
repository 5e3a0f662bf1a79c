"""The judge of the stock layers and the generated programs is itself right, and can say no."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.generated import transformations
from support.generated.programs import Program
from support.helpers import HALF_POLICIES, dense, normal
from support.oracle.comparison import DEFAULT_FLAGS, Reference, check
from support.oracle.interpreter import evaluate
from support.oracle.ties import Ties

import mpjax

ARGS = normal(0, 6, 6, std=0.4), normal(1, 6, 6, 6)


def test_the_interpreter_agrees_with_xla():
    def fn(w, x):
        x = lax.conv_general_dilated(x, w.reshape(6, 3, 2), (2,), [(2, -1)], (2,), (3,), None, 2)
        x = lax.scan(lambda h, x: (jnp.tanh(w @ h + x),) * 2, x[0], x, reverse=True)[1]
        x = lax.cond(x[0, 0, 0] > 0, jax.nn.gelu, jax.nn.softmax, x[::2, ::-1])
        return jnp.sum(jnp.einsum("abc,dba->cda", x, x.T) ** 2)

    def program(w, x):
        edges = x * 10.0 ** np.arange(-7, 11, 3, dtype=np.float32)
        rounded = [lax.reduce_precision(edges, *bits) for bits in [(5, 10), (8, 7)]]
        return jax.value_and_grad(fn, (0, 1))(w, x), rounded

    results = evaluate(jax.make_jaxpr(program)(*ARGS), ARGS)
    for actual, expected in zip(results, jax.tree.leaves(jax.jit(program)(*ARGS)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6, strict=True)


def attention(softmax=jax.nn.softmax, precision=None):
    return lambda w, x: (jnp.matmul(softmax(x @ w), x, precision=precision), ())


def softmax_with_half_a_derivative(x):
    return jnp.exp(x) / lax.stop_gradient(jnp.exp(x).sum(-1, keepdims=True))


@pytest.mark.parametrize("policy", HALF_POLICIES)
@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (attention(lambda x: jax.nn.softmax(x, 1)), "off by"),
        (attention(lambda x: 1.05 * jax.nn.softmax(x)), "off by"),
        (attention(lambda x: jax.nn.softmax(x) * np.nan), "off by nan"),
        (attention(softmax_with_half_a_derivative), "gradient.*off by"),
        (attention(precision="highest"), "operands in.*f32"),
    ],
    ids=["axis", "factor", "nan", "derivative", "dtype"],
)
def test_a_wrong_conversion_is_refused(wrong, complaint, policy):
    check(attention(), mpjax.autocast(attention(), policy), ARGS, policy)
    with pytest.raises(AssertionError, match=complaint):
        check(attention(), mpjax.autocast(wrong, policy), ARGS, policy)


def rounded(x, policy):
    bits = jnp.finfo(mpjax.get_policy(policy).compute_dtype)
    return lax.reduce_precision(x, bits.nexp, bits.nmant)


def network(change=lambda x: x):
    def fn(w, x):
        for _ in range(4):
            x = change(x + jnp.tanh(x @ w) / 16)
            x = x - x.mean(0)  # so that one flipped rounding reaches every element
        return x @ w

    return fn


def judge(change, policy, *, against_minimal):
    def converted(fn):
        return transformations.grad(mpjax.autocast(fn, f"{policy},passes=minimal"))

    args = dense(0, 16, 16), normal(1, 512, 16)
    minimal = converted(network()) if against_minimal else None
    reference = Reference(transformations.grad(network()), args)
    reference.judge(converted(network(change)), policy, lower=False, minimal=minimal)


@pytest.mark.parametrize("policy", HALF_POLICIES)
def test_one_rounding_more_than_minimal_is_refused(policy):
    judge(lambda x: rounded(x, policy), policy, against_minimal=False)
    with pytest.raises(AssertionError, match=r"value.*against minimal"):
        judge(lambda x: x + lax.stop_gradient(rounded(x, policy) - x), policy, against_minimal=True)


@pytest.mark.parametrize("policy", HALF_POLICIES)
def test_a_gradient_that_is_worse_than_minimals_is_refused(policy):
    spacing = float(jnp.finfo(mpjax.get_policy(policy).compute_dtype).eps)

    def biased(x):
        return x + spacing / 2 * (x - lax.stop_gradient(x))

    judge(biased, policy, against_minimal=False)
    with pytest.raises(AssertionError, match=r"gradient.*against minimal"):
        judge(biased, policy, against_minimal=True)


@pytest.mark.parametrize("policy", HALF_POLICIES)
def test_roundings_that_a_last_bit_flips_are_allowed(policy, monkeypatch):
    def nudged(x):
        return x * (1 + 2**-20)

    judge(nudged, policy, against_minimal=True)
    monkeypatch.setattr(Ties, "follow", lambda _, x: x)
    with pytest.raises(AssertionError, match="against minimal"):  # so some did flip
        judge(nudged, policy, against_minimal=True)


def test_an_underflow_in_the_reference_excuses_none():
    def tiny(fn):
        return transformations.grad(fn, outside=2.0**-24)

    def in_half(w, x):
        return (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32)

    reference = Reference(tiny(lambda w, x: x @ w), ARGS, any_size=True)
    with pytest.raises(AssertionError, match=r"gradient.*off by"):
        reference.judge(tiny(in_half), "mixed_float16", lower=False)


@pytest.mark.parametrize("leaf", ["value", "gradient"])
def test_a_halved_float8_result_is_refused(leaf, monkeypatch):
    programs = (Program(seed) for seed in itertools.count())
    seed = next(p.seed for p in programs if "compute=float8" in p.options and p.stack == ["grad"])
    program, reference = Program.valid(seed)
    program.check(reference, lower=False)

    def halved(policy, right=program.converted):
        def fn(*args):
            results = right(policy)(*args)
            return {**results, leaf: transformations.times(results[leaf], 0.5)}

        return fn

    monkeypatch.setattr(program, "converted", halved)
    monkeypatch.setattr(reference, "_allowed", lambda *_: [np.inf] * len(reference._names))
    with pytest.raises(AssertionError, match=f"{leaf}.*against quantised"):
        program.check(reference, lower=False)


@pytest.mark.cpu_only("a device always runs with the default flags")
def test_the_default_flags_reach_xla():
    def square(x):
        return (x * x).astype(jnp.float32) + 1

    x = ARGS[0].astype(jnp.bfloat16)
    strict, default = (
        jax.jit(square, compiler_options=flags)(x) for flags in (None, DEFAULT_FLAGS)
    )
    assert (strict == square(x)).all()
    assert (default != strict).any()  # with excess precision, XLA drops the product's rounding
